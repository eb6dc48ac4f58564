"""Streams a tool call's arguments as a JSON object, whatever notation the model writes them in."""

import re
from collections.abc import Iterator

import pydantic_core

from modelserver_serving.chat.formats.syntax import (
    CallSyntax,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
    write_json,
)
from modelserver_serving.chat.parsers.reader import Reader, Steps
from modelserver_serving.chat.parsers.values import CONSTANTS, NUMBER, arguments, read_raw_string, read_value
from modelserver_serving.chat.schemas.simplify import Json
from modelserver_serving.chat.schemas.tools import EnforcedTool

_FIRST_CHARACTERS = {"array": "[", "object": "{"}


def read_arguments(reader: Reader, syntax: CallSyntax, tool: EnforcedTool) -> Steps[None]:
    """Read the arguments, and the `after_arguments` that follows them."""
    match syntax.arguments:
        case JsonArguments():
            yield from read_value(reader)
        case GemmaArguments(quote):
            yield from read_value(reader, quote)
        case PythonArguments():
            yield from _read_keywords(reader)
        case TaggedArguments() as tags:
            yield from _read_elements(reader, tags, tool, syntax.after_arguments)
    yield from reader.expect(syntax.after_arguments)


def _read_keywords(reader: Reader) -> Steps[None]:
    yield from reader.expect(r"\(")
    yield arguments("{")
    comma = ""
    while not (yield from reader.accept(r"\)")):
        key = yield from reader.expect(r"(?:, )?([^=]+)=")
        yield arguments(f"{comma}{write_json(key[1])}: ")
        yield from read_value(reader)
        comma = ", "
    yield arguments("}")


def _read_elements(reader: Reader, tags: TaggedArguments, tool: EnforcedTool, end: str) -> Steps[None]:
    key_pattern = tags.before_key + r"(?P<key>[^\n]*?)" + tags.after_key.replace("TYPE", "(?P<label>[a-z]+)")
    closer = f"(?:{re.escape(tags.line_break)})?{re.escape(tags.value_closer)}"
    yield arguments("{")
    comma = ""
    while not (yield from reader.peek(end)):
        element = yield from reader.expect(key_pattern)
        yield arguments(f"{comma}{write_json(element['key'])}: ")
        if not tags.type_labels:
            yield from _read_by_schema(reader, tool.argument_options(element["key"]), closer)
        elif element["label"] == tags.type_labels["string"]:
            yield from read_raw_string(reader, closer)
        else:
            yield from _read_by_schema(reader, [{"type": "array"}, {"type": "object"}], closer)
        comma = ", "
    yield arguments("}")


def _read_by_schema(reader: Reader, options: list[Json], closer: str) -> Steps[None]:
    """Read a value without quotes, and its closer. Only the schema tells the string 42 from the number."""
    if not all(options):
        yield arguments(_as_json_if_possible((yield from _read_whole(reader, closer))))
        return

    strings = [option for option in options if option["type"] == "string"]
    first = yield from reader.peek(".")
    if first and first[0] in container_starts(options):
        yield from read_value(reader)
        yield from reader.expect(closer)
    elif any("enum" not in option for option in strings):
        words = "|".join(constant_words(options))
        if words and (constant := (yield from reader.accept(f"({words}){closer}"))):
            yield arguments(CONSTANTS[constant[1]])
        else:
            yield from read_raw_string(reader, closer)
    else:
        text = yield from _read_whole(reader, closer)
        is_listed = any(text in option["enum"] for option in strings)
        yield arguments(write_json(text) if is_listed else _as_json_if_possible(text))


def container_starts(options: list[Json]) -> list[str]:
    """Return the first characters that make a value without quotes an array or an object, and not a string."""
    return [character for name, character in _FIRST_CHARACTERS.items() if any(o["type"] == name for o in options)]


def constant_words(options: list[Json]) -> list[str]:
    """Return the words for those of true, false and null that the options allow."""
    allowed = {write_json(value) for value in _constants(options)}
    return [word for word, json in CONSTANTS.items() if json in allowed]


def _constants(options: list[Json]) -> Iterator[bool | None]:
    for option in options:
        if option["type"] == "boolean":
            yield from option.get("enum", [True, False])
        elif option["type"] == "null":
            yield None


def _read_whole(reader: Reader, closer: str) -> Steps[str]:
    parts = []
    while True:
        text, match = reader.take_until(closer)
        parts.append(text)
        if match:
            reader.take(len(match[0]))
            return "".join(parts)
        yield from reader.wait()


def _as_json_if_possible(text: str) -> str:
    """Return the JSON of the value that the text spells, or else of the text itself."""
    word = text.strip()
    if word in CONSTANTS or NUMBER.fullmatch(word):
        return CONSTANTS.get(word, word)
    try:
        pydantic_core.from_json(word, allow_inf_nan=False)
    except ValueError:
        return write_json(text)
    return word
