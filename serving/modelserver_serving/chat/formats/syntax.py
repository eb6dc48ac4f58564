"""The syntax of tool calls. Both the grammar and the parser are made from it, so they cannot disagree.

Fields that are called patterns are regular expressions, in the subset that Python and llguidance share.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Bounded, since a small model would otherwise write blanks until its tokens run out.
SPACE = r"[ \n]{0,8}"


def pattern(text: str) -> str:
    """Return a pattern for this text, in which each line break stands for a little whitespace or none."""
    return SPACE.join(re.escape(line) for line in text.split("\n"))


def write_json(value: Any) -> str:
    """Return JSON as templates write it. Escaping non-ASCII would also destroy the breaks of `chat.escaping`."""
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object."""

    comma: str = ", "
    colon: str = ": "
    """Patterns. The fewer choices they leave, the more tokens need no sampling."""


@dataclass(frozen=True)
class PythonArguments:
    """`(key="text", flag=True)`"""


@dataclass(frozen=True)
class GemmaArguments:
    """Like JSON, but keys have no quotes, and strings stand unescaped between two of `quote`."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """An element for each argument. A string stands in it as it is, and any other value as JSON."""

    before_key: str
    after_key: str
    """Patterns. With `type_labels`, this one has `TYPE` where the label goes."""
    value_closer: str
    line_break: str = ""
    """What comes between a value and its closer."""
    type_labels: Mapping[str, str] = field(default_factory=dict)
    """For elements that name their value's type: the label of each JSON type."""


Arguments = JsonArguments | PythonArguments | GemmaArguments | TaggedArguments

COMPACT_OR_SPACED_JSON = JsonArguments(comma=", ?", colon=": ?")


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """What follows a format's opener, as patterns in the order in which they are written."""

    list_start: str = ""
    before_name: str = ""
    name_closer: str = ""
    before_arguments: str = ""
    arguments: Arguments = field(default_factory=JsonArguments)
    after_arguments: str = ""
    separator: str | None = None
    """Comes before another call's `before_name`. None if each call has an opener of its own."""
    closer: str = ""


def json_objects(**others: Any) -> CallSyntax:
    """Return the syntax of calls that are `{"name": …, "arguments": {…}}`, with `others` around them."""
    fields: dict[str, Any] = {
        "before_name": pattern('\n{"name": "'),
        "name_closer": '"',
        "before_arguments": ', "arguments": ',
        "after_arguments": r"\}",
    }
    return CallSyntax(**fields | others)


def json_list(closer: str = "", **others: Any) -> CallSyntax:
    """Return the syntax of an array of such objects, followed by the text `closer`."""
    return json_objects(list_start=pattern("\n["), separator=",", closer=pattern("\n]" + closer), **others)
