"""The format of Nemotron Nano v2: `<TOOLCALL>[{"name": …, "arguments": {…}}, …]</TOOLCALL>`."""

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import json_list

FORMAT = Format(
    name="nemotron",
    template_hint="<TOOLCALL>",
    opener="<TOOLCALL>",
    calls=json_list(closer="\n</TOOLCALL>"),
    inner_markers=("</TOOLCALL>",),
)
