"""The images in one job's prompt: how far the prompt can be computed, and with which embeddings and positions."""

from collections.abc import Iterator, Sequence

import numpy as np

from modelserver_serving.engine.image_store import ImageKey, ImageStore
from modelserver_serving.engine.messages import ImageFile, PromptImage
from modelserver_serving.runners.image_span import ImageSpan, position_at
from modelserver_serving.runners.interface import EncodedSpan, ImageRows, Positions


class PromptImages:
    """It holds the embeddings of one image at a time, so a long prompt's images need not all fit the memory."""

    def __init__(self, images: Sequence[PromptImage], scope: str) -> None:
        self.spans = [span for image in images for span in image.spans]
        self.awaited: tuple[ImageKey, ImageFile] | None = None
        """The next image, if it has yet to be encoded."""
        self._images = images
        self._scope = scope
        self._next: PromptImage | None = None
        self._encoded: list[EncodedSpan] = []
        self._needs_whole_spans = False
        self._is_shortened = any(span.positions != span.length for span in self.spans)

    def look_ahead(self, computed_length: int, store: ImageStore) -> None:
        """Take the embeddings of the first image that is not wholly in the KV cache."""
        image = next((image for image in self._images if image.spans[-1].end > computed_length), None)
        if image is self._next and self._encoded:
            return
        self.release()
        self._next = image
        self._needs_whole_spans = store.needs_whole_spans
        if image is not None:
            key = ImageKey(self._scope, image.file.digest)
            self._encoded = store.find(key) or []
            self.awaited = None if self._encoded else (key, image.file)

    def release(self) -> None:
        self._encoded = []
        self.awaited = None

    def chunk_end(self, start: int, end: int) -> int:
        """Return where a chunk that would end at `end` must end. Only a span that cannot be cut makes it longer."""
        if self._next is None or end <= start:
            return end
        upcoming = [span for span in self.spans if span.end > start]
        if not self._encoded:
            return min(end, upcoming[0].start)
        if self._needs_whole_spans:
            return upcoming[0].end if upcoming[0].start == start else min(end, upcoming[0].start)
        later_images = [span.start for span in upcoming if span.start >= self._next.spans[-1].end]
        return min([end, *later_images])

    def rows(self, start: int, end: int) -> list[ImageRows]:
        """Return the embeddings that stand in for some of the tokens from `start` to `end`."""
        return [
            ImageRows(span.start + part.start - start, encoded.embeddings[part])
            for span, encoded, part in self._overlaps(start, end)
        ]

    def positions(self, start: int, end: int) -> Positions | None:
        """Return the positions of those tokens, or None if they are the same as their indexes."""
        # A grid of one row takes as many positions as it has tokens.
        if not self._is_shortened and all(encoded.positions is None for encoded in self._encoded):
            return None
        first_position = position_at(start, self.spans)
        positions = np.repeat(np.arange(end - start, dtype=np.int32)[:, None], 3, axis=1) + first_position
        for span, encoded, part in self._overlaps(start, end):
            assert encoded.positions is not None
            first, last = span.start + part.start - start, span.start + part.stop - start
            positions[first:last] = encoded.positions[part] + position_at(span.start, self.spans)
            positions[last:] -= span.length - span.positions
        return positions

    def _overlaps(self, start: int, end: int) -> Iterator[tuple[ImageSpan, EncodedSpan, slice]]:
        """Yield each span that has tokens from `start` to `end`, and which of its tokens those are."""
        if self._next is None or not self._encoded:
            return
        for span, encoded in zip(self._next.spans, self._encoded, strict=True):
            if span.start < end and start < span.end:
                yield span, encoded, slice(max(start, span.start) - span.start, min(end, span.end) - span.start)
