"""Closes a model's reasoning once it has used its budget."""

import codecs
import re
from collections.abc import Sequence
from typing import Literal

from modelserver_serving.engine.messages import ReasoningLimit

# More than any marker, or the start of a call, takes.
_RECENT_CHARACTERS = 200


class ReasoningWatch:
    """Follows one generation's text, and counts the tokens of the reasoning with which it starts."""

    def __init__(self, limit: ReasoningLimit, pieces: Sequence[bytes]) -> None:
        self._limit = limit
        self._pieces = pieces
        self._phase: Literal["before", "reasoning", "after"] = "before" if limit.opener else "reasoning"
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._recent_text = ""
        self._count = 0

    @property
    def is_spent(self) -> bool:
        """Whether the closer must come now. It never comes in the middle of a character."""
        budget = self._limit.tokens
        if self._phase != "reasoning" or budget is None or self._count < budget or self._decoder.getstate()[0]:
            return False
        # A model that has begun the closer by itself gets the few tokens that it needs to finish.
        closer = self._limit.closer
        has_begun = self._count > 0 and any(self._recent_text.endswith(closer[:end]) for end in range(1, len(closer)))
        return not has_begun or self._count >= budget + len(closer)

    def accept(self, token: int) -> None:
        if self._phase == "after":
            return
        limit = self._limit
        text = self._recent_text + self._decoder.decode(self._pieces[token])
        if self._phase == "before":
            text = text.lstrip()
            if text.startswith(limit.opener):
                self._phase = "reasoning"
            elif not limit.opener.startswith(text):
                self._phase = "after"
        else:
            self._count += 1
            if limit.closer in text or (limit.call_start and re.search(limit.call_start, text)):
                self._phase = "after"
        self._recent_text = text[-_RECENT_CHARACTERS:]
