"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,count:2}<tool_call|>`."""

import json
import re
from collections.abc import Sequence

from modelserver_serving.chat.formats.format import Format, Parsed, named_call
from modelserver_serving.chat.request import Tool

_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r'(?<=[{,])\s*([^{}\[\],:"\s][^{}\[\],:]*):')


def _parse(text: str, tools: Sequence[Tool]) -> Parsed:
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    parts = (brace + rest).split(_QUOTE)
    as_json = "".join(json.dumps(part) if index % 2 else _structure(part) for index, part in enumerate(parts))
    return named_call(name, as_json)


def _structure(text: str) -> str:
    quoted = _BARE_KEY.sub(lambda key: json.dumps(key[1].strip()) + ":", text)
    return re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", quoted)


FORMAT = Format(
    "gemma",
    "<|tool_call>",
    "<|tool_call>",
    "<tool_call|>",
    _parse,
    reasoning=("<|channel>thought", "<channel|>"),
    inner_markers=(_QUOTE,),
)
