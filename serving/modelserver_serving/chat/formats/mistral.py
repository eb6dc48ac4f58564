"""The format of Mistral: `[TOOL_CALLS]name[ARGS]{…}` or, in older models, `[TOOL_CALLS][{"name": …}, …]`."""

import hashlib
from dataclasses import replace

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import CallSyntax, json_list
from modelserver_serving.chat.request import ToolCall

_ID = "[a-zA-Z0-9]{9}"


def _call_id(call: ToolCall, index: int) -> str:
    """The templates insist on nine letters and digits."""
    return hashlib.sha256(call.id.encode()).hexdigest()[:9]


FORMAT = Format(
    name="mistral",
    template_hint="[TOOL_CALLS]",
    opener="[TOOL_CALLS]",
    calls=CallSyntax(before_arguments=rf"(?:\[CALL_ID\]{_ID})?\[ARGS\]"),
    inner_markers=("[ARGS]", "[CALL_ID]"),
    reasoning_opener="[THINK]",
    reasoning_closer="[/THINK]",
    call_id=_call_id,
)

LIST_FORMAT = replace(FORMAT, name="mistral-list", calls=json_list(after_arguments=rf'(?:, "id": "{_ID}")?\}}'))
