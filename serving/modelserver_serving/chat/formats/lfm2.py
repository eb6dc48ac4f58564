"""The format of LFM2 and LFM2.5: `<|tool_call_start|>[name(key="text", count=2), …]<|tool_call_end|>`."""

from collections.abc import Sequence
from typing import Any

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import CallSyntax, PythonArguments, pattern, write_json
from modelserver_serving.chat.request import ToolCall

_OPENER = "<|tool_call_start|>"
_CLOSER = "<|tool_call_end|>"


def _write_calls(calls: Sequence[ToolCall]) -> str:
    written = []
    for call in calls:
        arguments = ", ".join(f"{key}={_write_value(value)}" for key, value in call.arguments.items())
        written.append(f"{call.name}({arguments})")
    return f"{_OPENER}[{', '.join(written)}]{_CLOSER}"


def _write_value(value: Any) -> str:
    return write_json(value) if isinstance(value, str | list | dict) else str(value)


FORMAT = Format(
    name="lfm2",
    template_hint="List of tools: ",
    opener=_OPENER,
    calls=CallSyntax(list_start=r"\[", arguments=PythonArguments(), separator=", ", closer=pattern(f"]{_CLOSER}")),
    inner_markers=(_CLOSER,),
    write_calls=_write_calls,
)
