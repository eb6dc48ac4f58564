"""Reads an upstream's API key from its Secret, and removes the key from text that clients may see."""

from pathlib import Path

from modelserver_core.spec.backends import Upstream
from modelserver_serving.backends.remote.errors import UpstreamError
from modelserver_serving.secret_files import SecretError, read_secret

_MAX_SCANNED_CHARACTERS = 4000
_MAX_MESSAGE_CHARACTERS = 500


def read_api_key(upstream: Upstream, secrets: Path | None) -> str:
    """Return the upstream's key from the `secrets` folder, or an empty string if it needs none."""
    try:
        return read_secret(upstream.secret_ref, secrets)
    except SecretError as error:
        raise UpstreamError(str(error)) from None


def redact(text: str, key: str) -> str:
    """Shorten a message, and replace each word that contains the key's start or end, as a masked key does."""
    fragments = (key[:12], key[-6:]) if key else ()
    words = []
    for word in text[:_MAX_SCANNED_CHARACTERS].split():
        quotes_key = any(fragment in word for fragment in fragments)
        words.append("[key]" if quotes_key else word)
    return " ".join(words)[:_MAX_MESSAGE_CHARACTERS]
