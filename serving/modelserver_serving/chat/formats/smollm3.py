"""The format of SmolLM3: that of Hermes, but its templates drop past tool calls, and some ignore the tools."""

from collections.abc import Sequence
from dataclasses import replace

from modelserver_serving.chat.formats import hermes
from modelserver_serving.chat.formats.format import ToolPrompt
from modelserver_serving.chat.formats.syntax import write_json
from modelserver_serving.chat.request import Tool, ToolCall


def _write_calls(calls: Sequence[ToolCall]) -> str:
    return "\n".join(hermes.write_call(call) for call in calls)


def _describe_tool(tool: Tool) -> str:
    return write_json({"name": tool.name, "description": tool.description, "parameters": tool.parameters})


FORMAT = replace(
    hermes.FORMAT,
    name="smollm3",
    template_hint="Reasoning Mode: ",
    write_calls=_write_calls,
    tool_prompt=ToolPrompt(
        before="### Tools\n\nYou may call these functions:\n\n<tools>",
        describe=_describe_tool,
        after=(
            "</tools>\n\nWrite each call as:\n"
            '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
        ),
    ),
)
