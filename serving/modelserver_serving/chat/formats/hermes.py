"""The format of Hermes, Qwen 2.5 and Qwen 3: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`."""

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import json_objects, pattern, write_json
from modelserver_serving.chat.request import ToolCall


def write_call(call: ToolCall) -> str:
    encoded = write_json({"name": call.name, "arguments": call.arguments})
    return f"<tool_call>\n{encoded}\n</tool_call>"


FORMAT = Format(
    name="hermes",
    template_hint="<tool_call>",
    opener="<tool_call>",
    calls=json_objects(closer=pattern("\n</tool_call>")),
    inner_markers=("</tool_call>",),
)
