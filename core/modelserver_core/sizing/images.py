"""The limits on a request's images, and the memory that a model needs to read them.

The operator adds this memory to a pod's, and the engine keeps it out of the KV cache.
"""

from typing import Final

from modelserver_core.sizing.kv_cache import FLOAT16_BYTES, FLOAT32_BYTES, MIB
from modelserver_core.sizing.resolution import ImageEncoder
from modelserver_core.spec.resource import Spec

MAX_IMAGES: Final = 100
MAX_IMAGE_BYTES: Final = 10 * MIB
MAX_PIXELS: Final = 25_000_000
MAX_JPEG_PIXELS: Final = 100_000_000
"""JPEG, unlike the other formats, can be decoded at a fraction of its size."""
USUAL_IMAGE_TOKENS: Final = 1024
"""What an image counts as until the model has said."""
EMBEDDING_CACHE_BYTES: Final = 128 * MIB

# Pillow takes four bytes for a pixel, and holds two copies while it converts an image.
_DECODING_BYTES = 8 * MAX_PIXELS
_ACTIVATION_FLOATS = 20
_USUAL_PATCH_SIZE = 14
_USUAL_WIDTH = 1280
# A transformer's layer has about this many square matrices of weights. The projection to the text model counts too.
_MATRICES_PER_LAYER = 14


def buffer_bytes(spec: Spec, backend: str, encoder: ImageEncoder, gpu: bool) -> int:
    """Return the main memory for decoding an image, for keeping embeddings and, on a CPU, for encoding."""
    return _DECODING_BYTES + EMBEDDING_CACHE_BYTES + (0 if gpu else encoding_bytes(spec, backend, encoder))


def encoding_bytes(spec: Spec, backend: str, encoder: ImageEncoder) -> int:
    """Return the memory for the activations of the largest image."""
    pixels = spec.images.max_pixels
    if encoder.tile_size:
        # transformers encodes all tiles at once, and its preprocessing may scale a small image up.
        pixels = encoder.tile_size**2 if backend == "llama-cpp" else max(pixels, 2048 * 2048)
    patches = pixels // (encoder.patch_size or _USUAL_PATCH_SIZE) ** 2
    return patches * (encoder.width or _USUAL_WIDTH) * _ACTIVATION_FLOATS * FLOAT32_BYTES


def projector_bytes(encoder: ImageEncoder) -> int:
    """Return the size of the encoder as a GGUF file, which llama.cpp calls the projector."""
    return encoder.file_bytes or encoder.layers * encoder.width**2 * _MATRICES_PER_LAYER * FLOAT16_BYTES
