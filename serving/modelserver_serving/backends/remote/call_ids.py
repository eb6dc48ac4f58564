"""Carries what a provider needs back with a tool call inside the call's id, which every client returns unchanged."""

import base64
import re
import secrets
from typing import Any

import msgspec

_PREFIX = "call_x_"
# Long enough to be unique, and acceptable to the clients of every protocol.
_USABLE_ID = re.compile(r"[A-Za-z0-9_-]{9,64}")


class ProviderCall(msgspec.Struct, omit_defaults=True):
    """A tool call's identity at its provider."""

    id: str
    extra_content: Any = None
    """Gemini's thought signature."""
    reasoning_details: list[Any] = []
    """OpenRouter's signed or encrypted reasoning, which belongs to the call's message."""
    nonce: str = ""


def to_client(call: ProviderCall, is_duplicate: bool) -> str:
    """Return the id for the client: the provider's own, if that says it all."""
    has_more = call.extra_content is not None or call.reasoning_details
    if _USABLE_ID.fullmatch(call.id) and not has_more and not is_duplicate:
        return call.id
    nonce = secrets.token_hex(8)
    unique = msgspec.structs.replace(call, id=call.id or f"call_{nonce}", nonce=nonce)
    return _PREFIX + base64.urlsafe_b64encode(msgspec.json.encode(unique)).decode().rstrip("=")


def from_client(call_id: str) -> ProviderCall:
    if call_id.startswith(_PREFIX):
        try:
            return msgspec.json.decode(
                base64.urlsafe_b64decode(call_id.removeprefix(_PREFIX) + "=="), type=ProviderCall
            )
        except (ValueError, RecursionError):  # The client has made this id up, or has cut it short.
            pass
    return ProviderCall(call_id)
