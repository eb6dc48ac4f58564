"""Mistral: `[TOOL_CALLS]name[ARGS]{…}` or, in older models, `[TOOL_CALLS][{"name": …}, …]`."""

from collections.abc import Sequence

from modelserver_serving.chat.formats.format import Format, Parsed, json_calls, named_call
from modelserver_serving.chat.request import Tool


def _parse(text: str, tools: Sequence[Tool]) -> Parsed:
    if text.lstrip().startswith("["):
        return json_calls(text, tools)
    name, _, arguments = text.partition("[ARGS]")
    return named_call(name.partition("[CALL_ID]")[0], arguments)


FORMAT = Format(
    "mistral",
    "[TOOL_CALLS]",
    "[TOOL_CALLS]",
    None,
    _parse,
    reasoning=("[THINK]", "[/THINK]"),
    short_ids=True,
    inner_markers=("[ARGS]", "[CALL_ID]"),
)
