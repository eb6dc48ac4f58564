"""The format of Seed-OSS: the elements of Qwen3-Coder, between `<seed:tool_call>` and `</seed:tool_call>`."""

from dataclasses import replace

from modelserver_serving.chat.formats import qwen_xml
from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import TaggedArguments, pattern

FORMAT = Format(
    name="seed-oss",
    template_hint="<seed:tool_call>",
    opener="<seed:tool_call>",
    calls=replace(
        qwen_xml.FORMAT.calls,
        # Unlike Qwen, this family puts no line breaks around a value, so any that are there belong to it.
        arguments=TaggedArguments(pattern("\n<parameter="), ">", "</parameter>"),
        closer=pattern("\n</seed:tool_call>"),
    ),
    inner_markers=("</seed:tool_call>",),
    reasoning_opener="<seed:think>",
    reasoning_closer="</seed:think>",
)
