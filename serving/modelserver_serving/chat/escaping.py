"""Keeps users' text from turning into control tokens.

Wherever such text spells one, a break goes in after its first character. The rendered prompt is
tokenized in parts, cut at the breaks, so only the template's own control tokens are whole.
"""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

# Half of a surrogate pair: no valid request can hold it.
BREAK = "\udfff"


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        words = sorted({token for token in tokens if len(token) > 1})
        starts = [
            f"{re.escape(first)}(?={_any_of([word[1:] for word in group])})"
            for first, group in groupby(words, lambda word: word[0])
        ]
        self._pattern = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Escape every string in a JSON value."""
        if isinstance(value, str):
            return self._pattern.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value


def _any_of(words: list[str]) -> str:
    """A pattern in the shape of a trie, since some vocabularies have thousands of control tokens.

    The end of the text matches too: a template may join it to another that completes the token.
    """
    if "" in words:
        return ""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(words, lambda word: word[0])
    ]
    return rf"(?:{'|'.join(branches)}|\s*\Z)"
