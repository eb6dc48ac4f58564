"""Rewrites regular expressions: those of JSON schemas, and those in a custom tool's grammar."""

import json
import re
import warnings

# A character class, an escape, the start of a group, a counted repetition, or else one character.
_ATOM = re.compile(
    r"""
    \[ \^? \]? (?: \\. | \[:\w+:\] | [^\]\\] )* \]?
    | \\[pPxu]\{\w*\} | \\x.. | \\u.... | \\[pP]. | \\.
    | \(\?<?[=!] | \(\?P?<\w+> | \(\?[a-zA-Z-]*[:)]
    | \{\d+(?:,\d*)?\}
    | .
    """,
    re.DOTALL | re.VERBOSE,
)
_OPERATOR = re.compile(r"[()|*+?^$].*|\{\d.*\}")
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_WORD_BOUNDARIES = (r"\b", r"\B")
_BACKREFERENCE = re.compile(r"\\[1-9k]")
_STARTS = ("^", r"\A")
_ENDS = ("$", r"\z", r"\Z")
# In a JSON schema, these classes hold ASCII only.
_ASCII_CLASSES = {r"\d": "[[:digit:]]", r"\w": "[[:word:]]"}
_ESCAPED_IN_JSON = '"\\\n\r\t'

ANY_TEXT = "(?s:.*)"


def without_assertions(pattern: str) -> str:
    """Drop what llguidance cannot enforce, such as look-aheads. The result matches all that `pattern` does."""
    kept = []
    skipped_depth = 0
    for atom in _ATOM.findall(pattern):
        if skipped_depth or atom in _LOOK_AROUNDS:
            skipped_depth += _depth_change(atom)
        elif _BACKREFERENCE.fullmatch(atom):
            kept.append(ANY_TEXT)
        elif atom not in _WORD_BOUNDARIES:
            kept.append(atom)
    return "".join(kept)


def for_whole_text(pattern: str) -> str:
    """Turn a schema's pattern, which may match anywhere in a text, into one without anchors that must match it all."""
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += _depth_change(atom)
        if atom == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(atom)
    return "|".join(_whole_branch(atoms) for atoms in branches)


def inside_json_string(pattern: str, flags: str = "") -> str:
    """Return a pattern for the same texts as they stand between the quotes of a JSON string."""
    atoms = _atoms_without_dots(pattern, flags)
    return "".join(atom if _OPERATOR.fullmatch(atom) else _one_character_in_json(atom) for atom in atoms)


def repeated_character(pattern: str, flags: str) -> tuple[list[str], str] | None:
    """For a pattern such as `.*` or `([^x]+)`: return patterns for the parts of such a run in JSON, and its quantifier.

    The parts are a run of plain characters, and each escape.
    """
    atoms = _atoms_without_dots(pattern, flags)
    if atoms[0] in ("(", "(?:") and atoms[-1] == ")":
        atoms = atoms[1:-1]
    if len(atoms) != 2 or atoms[1] not in ("*", "+") or _OPERATOR.fullmatch(atoms[0]):
        return None
    plain, *escapes = _forms_in_json(atoms[0])
    return ([plain + "+", *escapes], atoms[1]) if escapes else None


def _atoms_without_dots(pattern: str, flags: str) -> list[str]:
    atoms = _ATOM.findall(pattern)
    dot = r"[\s\S]" if "s" in flags or any(atom.startswith("(?s") for atom in atoms) else r"[^\n]"
    return [dot if atom == "." else atom for atom in atoms]


def _depth_change(atom: str) -> int:
    if atom == ")":
        return -1
    return 1 if atom.startswith("(") and not atom.endswith(")") else 0


def _whole_branch(atoms: list[str]) -> str:
    before = "" if any(atom in _STARTS for atom in atoms) else ANY_TEXT
    after = "" if any(atom in _ENDS for atom in atoms) else ANY_TEXT
    body = "".join(atom for atom in atoms if atom not in _STARTS + _ENDS)
    return before + re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), body) + after


def _one_character_in_json(atom: str) -> str:
    if len(atom) == 1 and atom not in _ESCAPED_IN_JSON:
        return atom
    return "(?:" + "|".join(_forms_in_json(atom)) + ")"


def _forms_in_json(atom: str) -> list[str]:
    """Return a pattern for those of an atom's characters that need no escape, and then one for each escape."""
    escapes = [json.dumps(character)[1:-1] for character in _ESCAPED_IN_JSON if _matches(atom, character)]
    return [rf'[{atom}&&[^"\\\x00-\x1F]]', *map(re.escape, escapes)]


def _matches(atom: str, character: str) -> bool:
    with warnings.catch_warnings(action="ignore"):
        try:
            return re.fullmatch(atom, character) is not None
        except re.error:  # Such as \p{L}, which Python lacks.
            return False
