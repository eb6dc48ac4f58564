"""Builds a message's content from the parts that clients send, and takes it apart again for an upstream."""

import base64
import binascii
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple
from urllib.parse import unquote

from modelserver_core.protocol.errors import RequestError
from modelserver_core.sizing.images import MAX_IMAGE_BYTES
from modelserver_serving.chat.request import IMAGE, Image, Message

_MEDIA_TYPES = {
    "image/png": re.compile(rb"\x89PNG"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
# Base64 comes in two alphabets, and tools such as `base64` break its lines.
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", " \t\r\n=")


class Content(NamedTuple):
    """The fields of a `Message` that its parts turn into."""

    text: str
    images: list[Image]

    def as_message(self, role: Any, **fields: Any) -> Message:
        return Message(role, self.text, images=self.images, **fields)


def join_parts(parts: Iterable[str | Image]) -> Content:
    """Join texts with newlines. Nothing is put around an image, since the chat template knows what belongs there."""
    text = []
    images: list[Image] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        members: list[Any] = list(run)
        if is_text:
            text.append("\n".join(members))
        else:
            text.append(IMAGE * len(members))
            images += members
    return Content("".join(text), images)


def split_parts(message: Message) -> Iterator[str | Image]:
    """Yield a message's texts and images in their order."""
    for text, image in zip(message.content.split(IMAGE), [*message.images, None], strict=True):
        if text:
            yield text
        if image:
            yield image


def image_from_url(url: str, detail: str = "") -> Image:
    """Return the image of a data URL, of bare base64, or of an address that has yet to be fetched."""
    url = url.strip()
    start = url[:256].lower()
    if start.startswith(("http://", "https://")):
        return Image(url=url, detail=detail)
    if start.startswith("data:") and ";base64," in start:
        return image_from_base64(unquote(url.partition(",")[2]), detail)
    if not url or ":" in start:
        raise _invalid_image("An image's URL must be an http(s) address, or start like `data:image/png;base64,`.")
    return image_from_base64(url, detail)


def image_from_base64(text: str, detail: str = "") -> Image:
    letters = text.translate(_TO_STANDARD_BASE64) if text.isascii() else "?"
    if len(letters) * 3 // 4 > MAX_IMAGE_BYTES:
        raise image_too_large()
    try:
        data = base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except binascii.Error:
        raise _invalid_image("An image's data is not valid base64.") from None
    media_type(data)
    return Image(data, detail=detail)


def media_type(data: bytes) -> str:
    """Return an image's type by its first bytes, since clients often name a wrong one. Raises RequestError."""
    for name, signature in _MEDIA_TYPES.items():
        if signature.match(data):
            return name
    raise _invalid_image("An image is not a PNG, JPEG, WebP or GIF file.")


def data_url(image: Image) -> str:
    return f"data:{media_type(image.data)};base64,{base64.b64encode(image.data).decode()}"


def image_too_large() -> RequestError:
    return RequestError(f"An image is larger than {MAX_IMAGE_BYTES // 2**20} MiB.", "image_too_large")


def _invalid_image(message: str) -> RequestError:
    return RequestError(message, "invalid_image")
