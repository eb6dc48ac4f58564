"""Lets a parser be written as if it had the whole text, although that arrives a little at a time.

Such a parser is a generator. It yields each piece of the reply, and None whenever it must wait for more text.
"""

from collections.abc import Generator
from functools import lru_cache
from typing import TypeVar

import regex

from modelserver_serving.chat.reply import Piece

T = TypeVar("T")
Steps = Generator[Piece | None, None, T]
"""A parser, or a part of one, that returns T."""


class UnexpectedTextError(Exception):
    """The text breaks off, or does not go on as its syntax demands."""


@lru_cache(maxsize=256)
def compiled(pattern: str) -> regex.Pattern[str]:
    """Unlike `re`, this library can tell that a text may yet become a match."""
    return regex.compile(pattern, regex.DOTALL, cache_pattern=False)


class Reader:
    """The text that has arrived and has not been consumed."""

    def __init__(self) -> None:
        self.text = ""
        self.has_ended = False

    def take(self, length: int) -> str:
        taken = self.text[:length]
        self.text = self.text[length:]
        return taken

    def wait(self) -> Steps[None]:
        """Wait for more text. Raises UnexpectedTextError if none will come."""
        if self.has_ended:
            raise UnexpectedTextError
        yield None

    def peek(self, pattern: str, longest: bool = False) -> Steps[regex.Match[str] | None]:
        """Return the match at the start of the text, as soon as it is known whether there is one.

        `longest` is for a pattern of which one match may be the start of another.
        """
        expression = compiled(pattern)
        while not self.has_ended and expression.fullmatch(self.text, partial=True):
            if not longest and expression.match(self.text):
                break
            yield None
        return expression.match(self.text)

    def accept(self, pattern: str, longest: bool = False) -> Steps[regex.Match[str] | None]:
        """Like `peek`, but consume the match."""
        match = yield from self.peek(pattern, longest)
        if match:
            self.take(match.end())
        return match

    def expect(self, pattern: str, longest: bool = False) -> Steps[regex.Match[str]]:
        """Like `accept`, but raise UnexpectedTextError if there is no match."""
        match = yield from self.accept(pattern, longest)
        if match is None:
            raise UnexpectedTextError
        return match

    def take_until(self, pattern: str) -> tuple[str, regex.Match[str] | None]:
        """Consume the text that is certain to come before `pattern`. Return it, with the match if that has arrived."""
        match = compiled(pattern).search(self.text, partial=not self.has_ended)
        if match is None:
            return self.take(len(self.text)), None
        return self.take(match.start()), None if match.partial else match
