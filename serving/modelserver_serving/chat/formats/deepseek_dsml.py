"""The formats of DeepSeek V3.2 and V4: `invoke` elements, whose `parameter` elements say whether they hold a string."""

# DeepSeek's tokens have full-width bars.
# ruff: noqa: RUF001

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.formats.syntax import CallSyntax, TaggedArguments, pattern

_DSML = "｜DSML｜"
_IS_STRING = {"string": "true"} | dict.fromkeys(("integer", "number", "boolean", "null", "array", "object"), "false")


def _format(name: str, section: str) -> Format:
    return Format(
        name=name,
        template_hint=_DSML,
        opener=f"<{_DSML}{section}>",
        calls=CallSyntax(
            before_name=pattern(f'\n<{_DSML}invoke name="'),
            name_closer='">',
            arguments=TaggedArguments(
                before_key=pattern(f'\n<{_DSML}parameter name="'),
                after_key='" string="TYPE">',
                value_closer=f"</{_DSML}parameter>",
                type_labels=_IS_STRING,
            ),
            after_arguments=pattern(f"\n</{_DSML}invoke>"),
            separator="",
            closer=pattern(f"\n</{_DSML}{section}>"),
        ),
        inner_markers=(_DSML,),
    )


V3_2_FORMAT = _format("deepseek-v3.2", "function_calls")
V4_FORMAT = _format("deepseek-v4", "tool_calls")
