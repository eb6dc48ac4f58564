"""The format of Qwen3-Coder and Qwen 3.5: `<tool_call><function=name><parameter=key>value</parameter></function>`."""

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import CallSyntax, TaggedArguments, pattern

FORMAT = Format(
    name="qwen-xml",
    template_hint="<function=",
    opener="<tool_call>",
    calls=CallSyntax(
        before_name=pattern("\n<function="),
        name_closer=">",
        arguments=TaggedArguments(pattern("\n<parameter="), r">\n", "</parameter>", line_break="\n"),
        after_arguments=pattern("\n</function>"),
        separator="",
        closer=pattern("\n</tool_call>"),
    ),
    inner_markers=("</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>"),
    # Qwen3-Coder often leaves out the opener.
    bare_opener="<function=",
)
