"""gpt-oss: messages such as `<|start|>assistant<|channel|>commentary to=functions.name<|message|>{…}`."""

import re
from collections.abc import Sequence
from typing import Literal

from modelserver_serving.chat.formats.format import Format, Headers, Parsed, named_call
from modelserver_serving.chat.request import Tool

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


def _kind(header: str) -> Literal["text", "reasoning", "call"]:
    if _RECIPIENT.search(header):
        return "call"
    return "reasoning" if "analysis" in header else "text"


def _parse(text: str, tools: Sequence[Tool]) -> Parsed:
    header, _, arguments = text.partition("<|message|>")
    recipient = _RECIPIENT.search(header)
    return named_call(recipient and recipient[1], arguments)


_HEADERS = Headers("<|start|>", "<|message|>", "<|end|>", _kind, "<|channel|>final<|message|>")
FORMAT = Format(
    "gpt-oss",
    "<|channel|>analysis",
    "<|start|>",
    "<|call|>",
    _parse,
    headers=_HEADERS,
    inner_markers=("<|channel|>", "<|constrain|>"),
)
