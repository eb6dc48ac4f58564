"""Qwen3-Coder and Qwen 3.5: `<tool_call><function=name><parameter=key>value</parameter></function>`."""

import re
from collections.abc import Sequence
from typing import Any

from modelserver_serving.chat.formats.format import Format, leading_json
from modelserver_serving.chat.request import Call, Tool

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def _parse(text: str, tools: Sequence[Tool]) -> list[Call]:
    function = _FUNCTION.match(text)
    if function is None:
        raise ValueError("no function element")
    schemas = next((tool.parameters.get("properties") for tool in tools if tool.name == function[1]), None)
    known = schemas if isinstance(schemas, dict) else {}
    return [Call(function[1], {key: _typed(raw, known.get(key)) for key, raw in _PARAMETER.findall(function[2])})]


def _typed(raw: str, schema: Any) -> Any:
    """Values carry no quotes, so only the schema tells the text 42 from the number."""
    types = _types(schema)
    try:
        value, rest = leading_json(_PYTHON_WORDS.get(raw.strip(), raw))
    except ValueError:
        return raw
    is_text = "string" in types and not (value is None and "null" in types)
    return raw if is_text or rest.strip() else value


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own, options = schema.get("type"), schema.get("anyOf")
    nested = [kind for option in options for kind in _types(option)] if isinstance(options, list) else []
    return [*(own if isinstance(own, list) else [own]), *nested]


FORMAT = Format("qwen-xml", "<function=", "<tool_call>", "</tool_call>", _parse)
