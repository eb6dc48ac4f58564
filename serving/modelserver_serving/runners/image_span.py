"""Where an image's embeddings stand in a prompt. The API process reads this too, so it imports no model library."""

from collections.abc import Sequence

import msgspec


class ImageSpan(msgspec.Struct, frozen=True, array_like=True):
    """A run of a prompt's tokens that stand for embeddings: a whole image, or one of its tiles."""

    length: int
    positions: int
    """How far it advances the position. With M-RoPE, which places its tokens on a grid, that is less than `length`."""
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + self.length


ImageLayout = list[str | ImageSpan]
"""What takes an image's place in a prompt: its spans, and the model's own text around them."""


def position_at(index: int, spans: Sequence[ImageSpan]) -> int:
    """Return the position of the token at `index`. Inside a span, the tokens are counted as if they were text."""
    return index - sum(span.length - span.positions for span in spans if span.end <= index)


def whole_spans_length(length: int, spans: Sequence[ImageSpan]) -> int:
    """Return `length` or, if that would cut a span in two, the start of that span."""
    return next((span.start for span in spans if span.start < length < span.end), length)
