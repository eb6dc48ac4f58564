"""Collects the rules of one Lark grammar."""

import json
import re
from collections.abc import Iterable
from typing import Any

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.chat.formats.syntax import JsonArguments
from modelserver_serving.chat.schemas.simplify import REFERENCE_PREFIX, Json

NOTHING = '""'
_ESCAPE_OR_SPECIAL = re.compile(r"\\.|[/\n\r]", re.DOTALL)
_RESPELLED = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r", "\\\r": r"\r"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def lexeme(pattern: str) -> str:
    """Return Lark's notation for a regular expression."""
    if not pattern:
        return NOTHING
    return "/" + _ESCAPE_OR_SPECIAL.sub(lambda match: _RESPELLED.get(match[0], match[0]), pattern) + "/"


class Rules:
    """Each method adds a rule unless an equal one exists, and returns its name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        """Return the whole grammar."""
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        """Reserve a name for `define`, for a rule that others refer to before it is known."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, options: Iterable[str]) -> str:
        self._lines.append(f"{name}: " + "\n  | ".join(options))
        return name

    def choice(self, options: Iterable[str]) -> str:
        return self._add("{}", "\n  | ".join(dict.fromkeys(options)))

    def terminal(self, expression: str) -> str:
        """One lexeme that is made of several patterns, with `&` and `~`."""
        key = ("terminal", expression)
        if key not in self._names:
            self._names[key] = self.define(self.new_name().upper(), [expression])
        return self._names[key]

    def lazy(self, expression: str) -> str:
        """A lexeme that ends at its first match, even if another could go on."""
        return self._add("{}[lazy]", expression)

    def json(self, schema: Json, definitions: dict[str, Json], spacing: JsonArguments) -> str:
        """JSON that fits a simplified schema."""
        options = {
            "whitespace_flexible": False,
            "item_separator": spacing.comma,
            "key_separator": spacing.colon,
            # Some models write every character beyond ASCII as an escape.
            "json_allow_general_unicode_escapes": True,
        }
        document = {**schema, "$defs": _used_definitions(schema, definitions), "x-guidance": options}
        try:
            return self._add("{}", "%json " + json.dumps(document, allow_nan=False))
        except ValueError:
            raise RequestError("The JSON schema holds a number that is too large.", "invalid_json_schema") from None

    def _add(self, head: str, body: str) -> str:
        if (head, body) not in self._names:
            self._names[head, body] = self.new_name()
            self.define(head.format(self._names[head, body]), [body])
        return self._names[head, body]


def _used_definitions(schema: Json, definitions: dict[str, Json]) -> dict[str, Json]:
    used: dict[str, Json] = {}
    unvisited: list[Any] = [schema]
    while unvisited and definitions:
        value = unvisited.pop()
        if isinstance(value, list):
            unvisited += value
        elif isinstance(value, dict):
            unvisited += value.values()
            name = str(value.get("$ref")).removeprefix(REFERENCE_PREFIX)
            if name in definitions and name not in used:
                used[name] = definitions[name]
                unvisited.append(used[name])
    return used
