"""The format of Granite 3.1 to 3.3: `<|tool_call|>[{"name": …, "arguments": {…}}, …]`. Granite 4 uses Hermes's."""

from collections.abc import Sequence

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import json_list, write_json
from modelserver_serving.chat.request import ToolCall

_OPENER = "<|tool_call|>"


def _write_calls(calls: Sequence[ToolCall]) -> str:
    return _OPENER + write_json([{"name": call.name, "arguments": call.arguments} for call in calls])


def _answer_tags(prompt: str) -> tuple[str, ...]:
    """These are ordinary XML, so they count only if the template has asked the model for them."""
    return ("<response>", "</response>") if "between <response></response>" in prompt else ()


FORMAT = Format(
    name="granite",
    template_hint=f"{_OPENER} followed by a JSON list",
    opener=_OPENER,
    calls=json_list(),
    answer_tags=_answer_tags,
    write_calls=_write_calls,
)
