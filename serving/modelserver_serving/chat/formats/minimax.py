"""The formats of MiniMax: JSON objects in M1, and `<invoke name="name"><parameter name="key">…` in M2."""

from dataclasses import replace

from modelserver_serving.chat.formats import hermes
from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import CallSyntax, TaggedArguments, json_objects, pattern

M1_FORMAT = Format(
    name="minimax-m1",
    template_hint="<tool_calls>",
    opener="<tool_calls>",
    calls=json_objects(separator="", closer=pattern("\n</tool_calls>")),
    inner_markers=("</tool_calls>",),
)

M2_FORMAT = Format(
    name="minimax-m2",
    template_hint="<minimax:tool_call>",
    opener="<minimax:tool_call>",
    calls=CallSyntax(
        before_name=pattern('\n<invoke name="'),
        name_closer='">',
        arguments=TaggedArguments(pattern('\n<parameter name="'), '">', "</parameter>"),
        after_arguments=pattern("\n</invoke>"),
        separator="",
        closer=pattern("\n</minimax:tool_call>"),
    ),
    inner_markers=("</minimax:tool_call>",),
)

M3_FORMAT = replace(
    hermes.FORMAT,
    name="minimax-m3",
    template_hint="<mm:think>",
    reasoning_opener="<mm:think>",
    reasoning_closer="</mm:think>",
)
"""Only the reasoning tags. Tools use the generic tool prompt."""
