"""Parses request bodies as clients really send them: null means absent, and unknown keys are ignored."""

import codecs
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.json_text import without_lone_surrogates

# Counted in the raw text, since the parsed values would take a hundred times the memory.
MAX_BRACKETS = 250_000
MAX_COMMAS = 2_500_000
_MAX_DEPTH = 200  # The parser's own limit.
_MAX_FIELD_NAME_CHARACTERS = 64
_SCALAR_TYPE_NAMES = ("str", "int", "bool", "constrained-str")


class RequestSchema(BaseModel):
    """The base of every request body and of each object in one."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None}


RequestT = TypeVar("RequestT", bound=RequestSchema)


def check_punctuation(raw: bytes, what: str) -> None:
    """Raise RequestError about `what` if it has too many brackets or commas."""
    if raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS or raw.count(b",") > MAX_COMMAS:
        message = f"{what} has more than {MAX_BRACKETS} opening brackets or {MAX_COMMAS} commas."
        raise RequestError(message, "request_too_large", 413)


def parse_json(text: bytes | str, what: str) -> Any:
    """Parse JSON, or raise a RequestError about `what`. Rejects NaN, and nesting beyond 200."""
    raw = text.encode() if isinstance(text, str) else text
    check_punctuation(raw, what)
    try:
        return pydantic_core.from_json(without_lone_surrogates(raw), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        cause = str(error).replace("recursion limit exceeded", f"it is nested more than {_MAX_DEPTH} levels deep")
        raise RequestError(f"{what} is not valid JSON: {cause}.", "invalid_json") from None


def parse_request(body: bytes, schema: type[RequestT]) -> RequestT:
    """Parse and validate a body, or raise a RequestError that names the first invalid field."""
    document = parse_json(body.removeprefix(codecs.BOM_UTF8), "The request")
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        detail = _most_relevant(error.errors(include_input=False, include_url=False))
        path = _field_path(detail)
        raise RequestError(f"{path or 'The request'}: {_message(detail)}.", param=path or None) from None


def _message(detail: ErrorDetails) -> str:
    if detail["type"] == "model_type":
        return "must be a JSON object"
    if detail["type"] == "too_long" and (limit := detail.get("ctx", {}).get("max_length")):
        return f"should have at most {limit} items"
    return detail["msg"]


def _most_relevant(details: list[ErrorDetails]) -> ErrorDetails:
    """Choose the error to report for the first invalid field.

    A union gives an error for each of its alternatives. The client meant the one that validation got furthest into:
    the deepest, and among those one whose type at least was right. But a list that is too long fails before any
    alternative looks into it, so that error goes before those about its items' type.
    """
    first_field = details[0]["loc"][:1]
    of_first_field = [detail for detail in details if detail["loc"][:1] == first_field]
    too_long = [detail for detail in of_first_field if detail["type"] == "too_long"]
    if too_long and all(detail in too_long or detail["type"].endswith("_type") for detail in of_first_field):
        return too_long[0]
    depth = max(len(detail["loc"]) for detail in of_first_field)
    deepest = [detail for detail in of_first_field if len(detail["loc"]) == depth]
    for detail in deepest:
        if not detail["type"].endswith("_type"):
            return detail
    return deepest[0]


def _field_path(detail: ErrorDetails) -> str:
    """Return an error's place as a client would write it, such as `messages.0.role`."""
    parts = [part for part in detail["loc"] if not _names_union_alternative(part)]
    return ".".join(str(part)[:_MAX_FIELD_NAME_CHARACTERS] for part in parts)


def _names_union_alternative(part: str | int) -> bool:
    return isinstance(part, str) and ("[" in part or part in _SCALAR_TYPE_NAMES)
