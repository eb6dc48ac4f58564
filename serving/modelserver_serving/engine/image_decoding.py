"""Decodes an image to the pixels that a person would see in it. Its size is checked before any pixel is read."""

import io
import math

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from modelserver_core.sizing.images import MAX_JPEG_PIXELS, MAX_PIXELS
from modelserver_serving.runners.interface import Bytes, InvalidInputError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Qwen's preprocessing has the same limit.
_MAX_ASPECT_RATIO = 200

# Ours are lower, and have a message.
Image.MAX_IMAGE_PIXELS = None


def decode_image(data: bytes, max_pixels: int) -> Bytes:
    """Return upright RGB pixels as (height, width, 3), at most `max_pixels`. An animation gives its first frame."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as file:
            _check_size(file)
            scale = min(1, math.sqrt(max_pixels / (file.width * file.height)))
            width, height = _scaled(file, scale)
            file.draft("RGB", (width, height))
            ImageOps.exif_transpose(file, in_place=True)
            image = _to_rgb(file)
            if (image.width > image.height) != (width > height):
                width, height = height, width
            return np.array(image.resize((width, height), Image.Resampling.LANCZOS))
    except UnidentifiedImageError:
        raise InvalidInputError("An image is not a PNG, JPEG, WebP or GIF file.", "invalid_image") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InvalidInputError(f"An image is damaged: {error}.", "invalid_image") from None


def _check_size(image: Image.Image) -> None:
    size = f"{image.width}x{image.height} pixels"
    # A phone's JPEG with a second picture in it is an MPO.
    limit = MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else MAX_PIXELS
    if image.width * image.height > limit:
        raise InvalidInputError(f"An image has {size}, and the limit is {limit:,}: scale it down.", "image_too_large")
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        message = f"An image has {size}, so one side is more than {_MAX_ASPECT_RATIO} times the other: cut it up."
        raise InvalidInputError(message, "invalid_image")


def _scaled(image: Image.Image, scale: float) -> tuple[int, int]:
    return max(1, int(image.width * scale)), max(1, int(image.height * scale))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":
        # Pillow's own conversion would clip all but the darkest values to white.
        values = np.asarray(image)
        gray = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            gray[values == image.info["transparency"]] = 255
        image = Image.fromarray(gray)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Dropping the alpha channel would leave black text on a black ground.
    overlay = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(overlay, mask=overlay)
    return page
