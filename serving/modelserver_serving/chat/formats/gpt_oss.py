"""The format of gpt-oss: messages such as `<|start|>assistant<|channel|>commentary to=functions.name<|message|>{…}`."""

from typing import Any

from modelserver_serving.chat.formats.format import Format, MessageHeaders
from modelserver_serving.chat.formats.syntax import COMPACT_OR_SPACED_JSON, CallSyntax, write_json

# The channel comes before or after the recipient, and the content type may follow both.
_REST_OF_HEADER = r"(?:<\|channel\|>(?:commentary|analysis))?(?: json| ?<\|constrain\|> ?json)?<\|message\|>"


def _with_defaults_as_text(schema: dict[str, Any]) -> dict[str, Any]:
    """The template appends the default of an `enum` or a `oneOf` to a string, and fails if it is not one itself."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return schema
    return schema | {"properties": {key: _with_default_as_text(parameter) for key, parameter in properties.items()}}


def _with_default_as_text(parameter: Any) -> Any:
    has_choices = isinstance(parameter, dict) and (parameter.get("enum") or parameter.get("oneOf"))
    if not has_choices or isinstance(parameter.get("default", ""), str):
        return parameter
    return parameter | {"default": write_json(parameter["default"])}


FORMAT = Format(
    name="gpt-oss",
    template_hint="<|channel|>analysis",
    opener="<|channel|>commentary to=",
    calls=CallSyntax(before_name=r"functions\.", before_arguments=_REST_OF_HEADER, arguments=COMPACT_OR_SPACED_JSON),
    inner_markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    reasoning_opener="<|channel|>analysis<|message|>",
    reasoning_closer="<|end|><|start|>assistant",
    headers=MessageHeaders(
        opener="<|start|>", closer="<|message|>", message_end="<|end|>", reasoning="analysis", recipient="to="
    ),
    answer_header="<|channel|>final<|message|>",
    adapt_schema=_with_defaults_as_text,
)
