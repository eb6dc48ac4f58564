"""The formats of DeepSeek V3, R1 and V3.1: a section of calls, each with a name and JSON between control tokens."""

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

from collections.abc import Sequence
from dataclasses import replace

from modelserver_serving.chat.formats.format import Format, ToolPrompt
from modelserver_serving.chat.formats.syntax import COMPACT_OR_SPACED_JSON, CallSyntax, pattern, write_json
from modelserver_serving.chat.request import Tool, ToolCall

_SECTION_BEGIN = "<｜tool▁calls▁begin｜>"
_SECTION_END = "<｜tool▁calls▁end｜>"
_CALL_BEGIN = "<｜tool▁call▁begin｜>"
_CALL_END = "<｜tool▁call▁end｜>"
_SEPARATOR = "<｜tool▁sep｜>"


def _v3_call(name: str, arguments: str) -> str:
    return f"{_CALL_BEGIN}function{_SEPARATOR}{name}\n```json\n{arguments}\n```{_CALL_END}"


def _v3_1_call(name: str, arguments: str) -> str:
    return f"{_CALL_BEGIN}{name}{_SEPARATOR}{arguments}{_CALL_END}"


def _write_v3_calls(calls: Sequence[ToolCall]) -> str:
    return _SECTION_BEGIN + "\n".join(_v3_call(call.name, write_json(call.arguments)) for call in calls) + _SECTION_END


def _write_v3_1_calls(calls: Sequence[ToolCall]) -> str:
    return _SECTION_BEGIN + "".join(_v3_1_call(call.name, write_json(call.arguments)) for call in calls) + _SECTION_END


def _describe_tool(tool: Tool) -> str:
    return f"### {tool.name}\nDescription: {tool.description}\n\nParameters: {write_json(tool.parameters)}\n"


def _tool_prompt(example_call: str) -> ToolPrompt:
    return ToolPrompt(
        before="## Tools\nYou have access to the following tools:\n",
        describe=_describe_tool,
        after=(
            f"To call a tool, write exactly this:\n{_SECTION_BEGIN}{example_call}{_SECTION_END}\n\n"
            "The name must be one of those above, and the arguments must be JSON that follows its parameters. "
            "Several calls go one after another in the same section."
        ),
    )


V3_1_FORMAT = Format(
    name="deepseek-v3.1",
    template_hint=_SEPARATOR,
    opener=_SECTION_BEGIN,
    calls=CallSyntax(
        before_name=pattern(f"\n{_CALL_BEGIN}"),
        name_closer=_SEPARATOR,
        arguments=COMPACT_OR_SPACED_JSON,
        after_arguments=_CALL_END,
        separator="",
        closer=pattern(f"\n{_SECTION_END}"),
    ),
    inner_markers=(_CALL_BEGIN, _SEPARATOR, _CALL_END, _SECTION_END),
    write_calls=_write_v3_1_calls,
    tool_prompt=_tool_prompt(_v3_1_call("tool_call_name", "tool_call_arguments")),
)

V3_FORMAT = replace(
    V3_1_FORMAT,
    name="deepseek-v3",
    template_hint="<｜tool▁outputs▁begin｜>",
    calls=replace(
        V3_1_FORMAT.calls,
        before_name=pattern(f"\n{_CALL_BEGIN}function{_SEPARATOR}"),
        name_closer=r"\n```json\n",
        after_arguments=pattern(f"\n```{_CALL_END}"),
    ),
    write_calls=_write_v3_calls,
    tool_prompt=_tool_prompt(_v3_call("tool_call_name", "tool_call_arguments")),
)
