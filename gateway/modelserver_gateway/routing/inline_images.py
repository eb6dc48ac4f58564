"""Makes a body's size say something about its tokens again: a megabyte of base64 may be a few hundred of them."""

import hashlib
import re

from modelserver_core.sizing.images import USUAL_IMAGE_TOKENS

_STAND_IN_BYTES = 4 * USUAL_IMAGE_TOKENS
# After a data URL's start or Anthropic's field or, as in Ollama's lists, a string that starts as an image's file does.
# Some JSON writers escape slashes, and some base64 has line breaks.
_BASE64 = re.compile(rb'(;base64,|"data":\s*"|"(?=iVBORw0KGgo|\\?/9j\\?/|R0lGOD|UklGR))((?:[^"\\]++|\\[/n])++)')


def with_short_images(body: bytes) -> bytes:
    """Replace each large image by a text that stands for it, and is as long as an image usually is in tokens."""

    def shorten(match: re.Match[bytes]) -> bytes:
        if len(match[2]) <= _STAND_IN_BYTES:
            return match[0]
        return match[1] + hashlib.shake_128(hashlib.sha256(match[2]).digest()).hexdigest(_STAND_IN_BYTES // 2).encode()

    return _BASE64.sub(shorten, body) if b"base64" in body or b'"images"' in body else body


def count_possible_images(body: bytes) -> int:
    """Return no less than the number of images. JSON can spell each of that word's letters as an escape."""
    return body.count(b"image") + body.count(b"\\u006")
