"""The format of K2-Horizon: a section of calls like GLM's, whose tags all start with `ifm|`."""

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import CallSyntax, TaggedArguments, pattern

FORMAT = Format(
    name="k2-horizon",
    template_hint="<ifm|tool_calls>",
    opener="<ifm|tool_calls>",
    calls=CallSyntax(
        before_name=pattern("\n<ifm|tool_call>"),
        arguments=TaggedArguments(
            pattern("\n<ifm|arg_key>"), pattern("</ifm|arg_key>\n<ifm|arg_value>"), "</ifm|arg_value>"
        ),
        after_arguments=pattern("\n</ifm|tool_call>"),
        separator="",
        closer=pattern("\n</ifm|tool_calls>"),
    ),
    inner_markers=(
        *("<ifm|tool_call>", "</ifm|tool_call>", "</ifm|tool_calls>"),
        *("<ifm|arg_key>", "</ifm|arg_key>", "<ifm|arg_value>", "</ifm|arg_value>"),
    ),
    reasoning_opener="<ifm|think>",
    reasoning_closer="</ifm|think>",
)
