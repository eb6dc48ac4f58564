"""The formats of Kimi: K2 numbers its calls and gives them JSON, and K3 has an element for each argument."""

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import COMPACT_OR_SPACED_JSON, CallSyntax, TaggedArguments, pattern
from modelserver_serving.chat.request import ToolCall

_K3_ANSWER_HEADER = "<|open|>response<|sep|>"
_K3_TYPES = ("string", "number", "boolean", "null", "array", "object")


def _call_id(call: ToolCall, index: int) -> str:
    """The id is the only place for the tool's name, so a client's own id would hide which tool was called."""
    return f"functions.{call.name}:{index}"


K2_FORMAT = Format(
    name="kimi-k2",
    template_hint="<|tool_calls_section_begin|>",
    opener="<|tool_calls_section_begin|>",
    calls=CallSyntax(
        before_name=pattern("\n<|tool_call_begin|>functions."),
        name_closer=":",
        before_arguments="[0-9]{1,5}" + pattern("<|tool_call_argument_begin|>"),
        arguments=COMPACT_OR_SPACED_JSON,
        after_arguments=pattern("<|tool_call_end|>"),
        separator="",
        closer=pattern("\n<|tool_calls_section_end|>"),
    ),
    inner_markers=(
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>"),
        *("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    ),
    call_id=_call_id,
)

K3_FORMAT = Format(
    name="kimi-k3",
    template_hint="<|end_of_msg|>",
    opener="<|open|>tools<|sep|>",
    calls=CallSyntax(
        before_name=pattern('<|open|>call tool="'),
        name_closer='"',
        before_arguments=' index="[0-9]{1,5}' + pattern('"<|sep|>'),
        arguments=TaggedArguments(
            before_key=pattern('<|open|>argument key="'),
            after_key=pattern('" type="TYPE"<|sep|>'),
            value_closer="<|close|>argument<|sep|>",
            type_labels={name: name for name in _K3_TYPES} | {"integer": "number"},
        ),
        after_arguments=pattern("<|close|>call<|sep|>"),
        separator="",
        closer=pattern("<|close|>tools<|sep|>"),
    ),
    inner_markers=("<|open|>", "<|close|>", "<|sep|>"),
    reasoning_opener="<|open|>think<|sep|>",
    reasoning_closer="<|close|>think<|sep|>",
    answer_header=_K3_ANSWER_HEADER,
    answer_tags=lambda prompt: (_K3_ANSWER_HEADER, "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
