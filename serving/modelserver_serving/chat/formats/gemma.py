"""The format of Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,count:2}<tool_call|>`."""

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import CallSyntax, GemmaArguments, pattern

_QUOTE = '<|"|>'


def _open_model_turn(prompt: str) -> str:
    """After the results of a message with both text and tool calls, the template ends the turn and opens none."""
    return prompt + "<|turn>model\n" if prompt.endswith("<turn|>\n") else prompt


FORMAT = Format(
    name="gemma",
    template_hint="<|tool_call>",
    opener="<|tool_call>",
    calls=CallSyntax(before_name="call:", arguments=GemmaArguments(_QUOTE), closer=pattern("<tool_call|>")),
    reasoning_opener="<|channel>thought",
    reasoning_closer="<channel|>",
    finish_prompt=_open_model_turn,
    inner_markers=(_QUOTE, "<tool_call|>"),
)
