"""Hermes, Qwen 2.5 and Qwen 3: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`."""

from collections.abc import Sequence

from modelserver_serving.chat.formats.format import Format, json_call, leading_json
from modelserver_serving.chat.request import Call, Tool


def _parse(text: str, tools: Sequence[Tool]) -> list[Call]:
    return [json_call(leading_json(text)[0])]


FORMAT = Format("hermes", "<tool_call>", "<tool_call>", "</tool_call>", _parse)
