"""Measures and encodes images, and keeps the results for when an image comes again.

As in the prefix cache, only requests of one cache scope share results, since a quick answer tells what was sent before.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from modelserver_core.sizing.images import EMBEDDING_CACHE_BYTES
from modelserver_serving.engine.cost_model import MAX_DECODE_PAUSE_SECONDS
from modelserver_serving.engine.interleaving import Interleaved
from modelserver_serving.engine.messages import ImageFile
from modelserver_serving.runners.image_span import ImageLayout, ImageSpan
from modelserver_serving.runners.interface import EncodedSpan, InvalidInputError, PreparedImage, Projector

log = logging.getLogger(__name__)

_MAX_LAYOUTS = 4096


class ImageKey(NamedTuple):
    """Identifies an image among those of all callers."""

    scope: str
    digest: bytes


class ImageStore:
    """The images of one model. Any thread may call `measure`, and only the scheduler's the rest."""

    def __init__(self, projector: Projector, max_pixels: int, batch_tokens: int) -> None:
        self.needs_whole_spans = projector.needs_whole_spans
        self.encoded_images = 0
        self._projector = projector
        self._max_pixels = max_pixels
        self._batch_tokens = batch_tokens
        # The memory limit has room for decoding one image at a time.
        self._decoding = threading.Lock()
        self._layouts: dict[ImageKey, ImageLayout] = {}
        self._last_prepared: dict[ImageKey, PreparedImage] = {}
        """The image that was measured last, which is likely to be encoded next."""
        self._embeddings: OrderedDict[ImageKey, list[EncodedSpan]] = OrderedDict()
        self._encoding: tuple[ImageKey, Interleaved[list[EncodedSpan]]] | None = None

    def measure(self, key: ImageKey, file: ImageFile) -> ImageLayout:
        """Return what takes the image's place in a prompt. Raises InvalidInputError."""
        if layout := self._layouts.get(key):
            return layout
        with self._decoding:
            self._last_prepared.clear()
            prepared = self._prepare(file)
            self._check_span_lengths(prepared.layout)
            self._last_prepared[key] = prepared
            self._layouts[key] = prepared.layout
            if len(self._layouts) > _MAX_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]
        return prepared.layout

    def find(self, key: ImageKey) -> list[EncodedSpan] | None:
        """Return the embeddings of the image's spans, if they have been computed."""
        if key in self._embeddings:
            self._embeddings.move_to_end(key)
        return self._embeddings.get(key)

    def encode_some(self, wanted: Mapping[ImageKey, ImageFile]) -> ImageKey | None:
        """Spend a moment on the image under way, or else on the first one. Returns an image's key if it has failed."""
        if self._encoding and self._encoding[0] not in wanted:
            self._encoding[1].cancel()
            self._encoding = None
        if not wanted:
            return None
        if self._encoding is None:
            first, file = next(iter(wanted.items()))
            self._encoding = first, Interleaved(lambda pause: self._take_prepared(first, file).encode(pause))
        key, work = self._encoding
        work.advance(MAX_DECODE_PAUSE_SECONDS)
        if not work.result.done():
            return None
        self._encoding = None
        if error := work.result.exception():
            log.error("An image could not be encoded", exc_info=error)
            return key
        self._remember(key, work.result.result())
        return None

    def _take_prepared(self, key: ImageKey, file: ImageFile) -> PreparedImage:
        with self._decoding:
            return self._last_prepared.pop(key, None) or self._prepare(file)

    def _prepare(self, file: ImageFile) -> PreparedImage:
        from modelserver_serving.engine.image_decoding import decode_image  # Only a model with images loads Pillow.

        return self._projector.prepare(decode_image(file.data, self._max_pixels))

    def _check_span_lengths(self, layout: ImageLayout) -> None:
        longest = max(part.length for part in layout if isinstance(part, ImageSpan))
        if self.needs_whole_spans and longest > self._batch_tokens:
            raise InvalidInputError(
                f"This model must read an image's {longest} tokens in one step, which has room for "
                f"{self._batch_tokens}: raise spec.engine.batchTokens.",
                "image_too_large",
            )

    def _remember(self, key: ImageKey, spans: list[EncodedSpan]) -> None:
        self.encoded_images += 1
        self._embeddings[key] = spans
        size = sum(span.embeddings.nbytes for spans in self._embeddings.values() for span in spans)
        while size > EMBEDDING_CACHE_BYTES and len(self._embeddings) > 1:
            _, oldest = self._embeddings.popitem(last=False)
            size -= sum(span.embeddings.nbytes for span in oldest)
