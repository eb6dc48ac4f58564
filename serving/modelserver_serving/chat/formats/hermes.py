"""Hermes, Qwen 2.5 and Qwen 3: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`."""

from modelserver_serving.chat.formats.format import Format, json_calls

FORMAT = Format("hermes", "<tool_call>", "<tool_call>", "</tool_call>", json_calls)
