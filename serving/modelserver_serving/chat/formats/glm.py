"""The format of GLM 4.5 to 4.7: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`."""

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import CallSyntax, TaggedArguments, pattern

FORMAT = Format(
    name="glm",
    template_hint="<arg_key>",
    opener="<tool_call>",
    calls=CallSyntax(
        arguments=TaggedArguments(pattern("\n<arg_key>"), pattern("</arg_key>\n<arg_value>"), "</arg_value>"),
        after_arguments=pattern("\n</tool_call>"),
    ),
    inner_markers=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
