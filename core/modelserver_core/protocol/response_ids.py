"""The ids of stored responses. One ends with a tag of its model, since reading or deleting it names no model."""

import hashlib
import re

PREFIX = "resp_"
_TAG_CHARACTERS = 12
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})[0-9a-f]{1,8}")


def model_tag(model_id: str) -> str:
    return hashlib.sha256(model_id.encode()).hexdigest()[:_TAG_CHARACTERS]


def new_response_id(random_hex: str, model_id: str) -> str:
    return PREFIX + random_hex[: 32 - _TAG_CHARACTERS] + model_tag(model_id)


def is_response_id(text: str) -> bool:
    return _RESPONSE_ID.fullmatch(text) is not None


def item_suffix(response_id: str, index: int) -> str:
    """Return an output item's id without its prefix. It leads back to the response."""
    return f"{response_id.removeprefix(PREFIX)}{index:x}"


def response_of_item(item_id: str) -> str | None:
    match = _ITEM_ID.fullmatch(item_id)
    return PREFIX + match["response"] if match else None
