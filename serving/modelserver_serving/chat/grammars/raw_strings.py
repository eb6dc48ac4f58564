"""The rules for strings that have no escapes, and end at a closing marker."""

import re
from collections.abc import Sequence

from modelserver_serving.chat.grammars.lark import Rules, lexeme
from modelserver_serving.chat.schemas.formats import FORMAT_PATTERNS
from modelserver_serving.chat.schemas.patterns import ANY_TEXT, for_whole_text
from modelserver_serving.chat.schemas.simplify import Json


def raw_string(rules: Rules, option: Json, closer: str, line_break: str = "", never_starts: Sequence[str] = ()) -> str:
    """Return the rule for a string that fits `option`, with the `line_break` and `closer` after it."""
    limits = [lexeme(pattern) for pattern in _patterns(option)]
    exclusions = ["~" + lexeme(re.escape(start) + ANY_TEXT) for start in never_starts]
    if not limits:
        # Any text includes the line break, and the parser drops it.
        body = " & ".join([lexeme(ANY_TEXT), *exclusions])
        return rules.lazy(rules.terminal(f"({body}) {lexeme(re.escape(closer))}"))
    limits.append(lexeme(_text_without(closer)))
    return rules.terminal(f"({' & '.join(limits + exclusions)}) {lexeme(re.escape(line_break + closer))}")


def is_any_string(option: Json) -> bool:
    return option["type"] == "string" and not _patterns(option)


def _text_without(closer: str) -> str:
    """Return a pattern for text that lacks the closer. With `~` beside a long count, llguidance's lexer gives up."""
    first = re.escape(closer[0])
    # If the first character comes again, the part before that is what the text must lack.
    *middle, last = list(closer[1:].partition(closer[0])[0])
    after_first = f"(?:[^{first}{re.escape(last)}][^{first}]*)?"
    for character in map(re.escape, reversed(middle)):
        after_first = f"(?:[^{first}{character}][^{first}]*|{character}{after_first})?"
    return f"[^{first}]*(?:{first}{after_first})*"


def _patterns(option: Json) -> list[str]:
    """Return patterns that the whole string must all match."""
    if "enum" in option:
        return ["(?:" + "|".join(map(re.escape, option["enum"])) + ")"]
    patterns = []
    if "pattern" in option:
        patterns.append(f"(?:{for_whole_text(option['pattern'])})")
    if option.get("format") in FORMAT_PATTERNS:
        patterns.append(FORMAT_PATTERNS[option["format"]])
    if option.get("minLength") or "maxLength" in option:
        patterns.append(f"(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})")
    return patterns
