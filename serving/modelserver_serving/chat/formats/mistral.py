"""Mistral: `[TOOL_CALLS]name[ARGS]{…}` or, in older models, `[TOOL_CALLS][{"name": …}, …]`."""

from collections.abc import Sequence

from modelserver_serving.chat.formats.format import Format, json_call, leading_json, make_call
from modelserver_serving.chat.request import Call, Tool


def _parse(text: str, tools: Sequence[Tool]) -> list[Call]:
    if text.lstrip().startswith("["):
        return [json_call(item) for item in leading_json(text)[0]]
    name, _, arguments = text.partition("[ARGS]")
    return [make_call(name.partition("[CALL_ID]")[0], arguments)]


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
