"""Llama 3: the whole reply is `{"name": …, "parameters": {…}}`, sometimes after `<|python_tag|>`."""

from collections.abc import Sequence

from modelserver_serving.chat.formats.format import Format, json_call, leading_json
from modelserver_serving.chat.request import Call, Tool


def _parse(text: str, tools: Sequence[Tool]) -> list[Call]:
    calls: list[Call] = []
    while not calls or text.startswith("{"):
        value, rest = leading_json(text)
        calls.append(json_call(value))
        text = rest.lstrip("; \n")
    return calls


FORMAT = Format("llama3", "ipython", "<|python_tag|>", None, _parse, bare_opener="{")
