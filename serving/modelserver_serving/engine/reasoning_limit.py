"""Closes a model's reasoning once it has used its budget."""

import codecs
from collections.abc import Sequence
from typing import Literal

from modelserver_serving.engine.messages import ReasoningLimit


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
        is_over_budget = self._limit.tokens is not None and self._count >= self._limit.tokens
        return self._phase == "reasoning" and is_over_budget and not self._decoder.getstate()[0]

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
            if limit.closer in text or (limit.call_opener and limit.call_opener in text):
                self._phase = "after"
        self._recent_text = text[-max(map(len, (limit.opener, limit.closer, limit.call_opener))) :]
