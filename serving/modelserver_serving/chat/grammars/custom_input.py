"""Embeds the Lark grammar of a custom tool's input in a tool call."""

import json
import re

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.chat.grammars.lark import lexeme, literal
from modelserver_serving.chat.schemas.patterns import inside_json_string, repeated_character

_PART = re.compile(
    r"""
    (?P<comment> //.* | \#.* )
    | %import \s+ common (?: \.(?P<imported>\w+) (?: \s* -> \s* (?P<alias>\w+) )? | \s* \( (?P<list>[\w\s,]*) \) )
    | "(?P<first>[^"\\])" \s* \.\. \s* "(?P<last>[^"\\])"
    | (?P<string> "(?: \\. | [^"\\\n] )*+ "? ) (?P<case>i?)
    | / (?P<pattern> (?: \\. | [^/\\\n] )++ ) /? (?P<flags>[imsux]*)
    | (?P<name> \w+ ) (?P<colon> [ \t]* : )?
    """,
    re.VERBOSE,
)
# Those of Lark's common terminals that match a character which JSON escapes.
_COMMON_PATTERNS = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
}


def as_written(definition: str) -> str:
    """Return the body of a rule for the grammar's own texts."""
    return f"%lark {{\n{definition}\n}}"


def in_json_string(definition: str) -> str:
    """Return the body of a rule for the grammar's texts as they stand between the quotes of a JSON string."""
    parts = list(_PART.finditer(definition))
    # Whitespace that a grammar ignores could come between the parts of a run.
    splits_runs = "%ignore" not in definition
    as_rules = _terminals_that_may_be_rules(parts) if splits_runs else set()
    defined = ""

    def rewrite(part: re.Match[str]) -> str:
        nonlocal defined
        if part["colon"]:
            defined = part["name"]
        if name := part["name"]:
            return f"terminal_{name.lower()}{part['colon'] or ''}" if name in as_rules else part[0]
        is_in_rule = defined in as_rules or not defined.isupper()
        if splits_runs and is_in_rule and (run := _run(part)):
            # The lexer never goes back. Inside one lexeme, the backslash of a `\n` that ends the run would be taken
            # for that of a `\t` which continues it.
            forms, quantifier = run
            return f"(({' | '.join(lexeme(form) + part['flags'] for form in forms)}){quantifier})"
        return _escape_part(part)

    return as_written(_PART.sub(rewrite, definition))


def _run(part: re.Match[str]) -> tuple[list[str], str] | None:
    return repeated_character(part["pattern"], part["flags"]) if part["pattern"] else None


def _terminals_that_may_be_rules(parts: list[re.Match[str]]) -> set[str]:
    """Return the terminals that hold a run of characters, and of which no other terminal is made."""
    with_runs = set()
    used_in_terminals = set()
    defined = ""
    for part in parts:
        if part["colon"]:
            defined = part["name"]
        elif defined.isupper() and part["name"]:
            used_in_terminals.add(part["name"])
        elif defined.isupper() and _run(part):
            with_runs.add(defined)
    return with_runs - used_in_terminals


def _escape_part(part: re.Match[str]) -> str:
    if part["comment"]:
        return ""
    if part["imported"]:
        return _import(part["imported"], part["alias"] or part["imported"])
    if part["list"] is not None:
        return "\n".join(_import(name, name) for name in re.findall(r"\w+", part["list"]))
    if part["first"]:
        return lexeme(inside_json_string(f"[{re.escape(part['first'])}-{re.escape(part['last'])}]"))
    if part["pattern"]:
        return lexeme(inside_json_string(part["pattern"], part["flags"])) + part["flags"]
    try:
        text = json.loads(part["string"], strict=False)
    except ValueError:
        raise RequestError(f"A tool's grammar has a malformed string: {part['string'][:100]}", param="tools") from None
    return literal(literal(text)[1:-1]) + part["case"]


def _import(name: str, alias: str) -> str:
    if name in _COMMON_PATTERNS:
        return f"{alias}: {lexeme(inside_json_string(_COMMON_PATTERNS[name]))}"
    return f"%import common.{name} -> {alias}"
