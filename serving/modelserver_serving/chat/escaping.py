"""Keeps users' text from turning into control tokens.

Wherever such text could become one, a break goes in after the token's first character. The rendered prompt
is tokenized in parts, cut at the breaks, so only the template's own control tokens are whole.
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
        tails = {
            re.escape(first): [word[1:] for word in group] for first, group in groupby(words, lambda word: word[0])
        }
        # The end of the text counts as a match, since a template may join it to another that completes the token.
        starts = [rf"{first}(?={_any_of(rests, _OR_THE_END)})" for first, rests in tails.items()]
        # A template may also put brackets around the text. Plain words are spared, since it looks those up as keys.
        insides = sorted({word[1:-1] for word in words if len(word) > 2 and not word[1:-1].isidentifier()})
        starts += [rf"\A(?={_any_of(insides)})"] if insides else []
        self._spelled = re.compile("|".join(starts) or "(?!)")
        self._firsts = {ord(word[0]): word[0] + BREAK for word in words}
        cuts = [f"(?<={first}){BREAK}(?={_any_of(rests, before=f'{BREAK}*')})" for first, rests in tails.items()]
        self._cuts = re.compile("|".join(cuts) or "(?!)")

    def escape(self, value: Any) -> Any:
        """Escape every string in a JSON value."""
        if isinstance(value, str):
            return self._spelled.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def escape_for_editing(self, text: str) -> str:
        """For templates that cut words out of a text, after which any of its characters may meet."""
        return text.translate(self._firsts)

    def parts(self, rendered: str) -> list[str]:
        """Cut at the breaks that have come to lie inside a control token, and drop the others."""
        return [part.replace(BREAK, "") for part in self._cuts.split(rendered)]


_OR_THE_END = r"|\s*\Z"


def _any_of(words: list[str], otherwise: str = "", before: str = "") -> str:
    """A pattern in the shape of a trie, since some vocabularies have thousands of control tokens."""
    if "" in words:
        return ""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group], otherwise, before)
        for first, group in groupby(words, lambda word: word[0])
    ]
    return f"{before}(?:{'|'.join(branches)}{otherwise})"
