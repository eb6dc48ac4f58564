"""The interface of an output parser, and the parser for raw completions."""

from typing import Protocol

from modelserver_serving.chat.reply import Piece


class Splitter(Protocol):
    """Splits the text of one choice into pieces, as it arrives."""

    is_done: bool
    """Whether the reply is complete, although the model may go on."""

    @property
    def is_reasoning(self) -> bool:
        """Whether the text that arrives now is reasoning."""

    def push(self, text: str) -> list[Piece]:
        """Take more text, and return the pieces that are now certain."""

    def finish(self) -> list[Piece]:
        """Return the pieces that were held back, now that no more text will come."""


class VerbatimSplitter:
    """Passes all text through as it is."""

    is_done = False
    is_reasoning = False

    def push(self, text: str) -> list[Piece]:
        return [Piece("text", text)] if text else []

    def finish(self) -> list[Piece]:
        return []
