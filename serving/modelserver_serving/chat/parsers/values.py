"""Streams a value that a model writes in JSON, Python's notation or Gemma's, as JSON."""

import re

from modelserver_serving.chat.formats.syntax import write_json
from modelserver_serving.chat.parsers.reader import Reader, Steps, UnexpectedTextError
from modelserver_serving.chat.reply import Piece

CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
"""The words that models write for constants, with the JSON of each."""
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")

_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}
_WORD = r"[^,:\]})]+"
_SURROGATE_PAIR = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = rf"\\(?:{_SURROGATE_PAIR}|u[0-9a-fA-F]{{4}}|x[0-9a-fA-F]{{2}}|.)"
_ESCAPED_LETTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}


def arguments(text: str) -> Piece:
    return Piece("arguments", text)


def read_value(reader: Reader, raw_quote: str | None = None) -> Steps[None]:
    """Read one value. Strings between two of `raw_quote` have no escapes. It loops, so no nesting is too deep."""
    depth = 0
    while True:
        yield from reader.expect(r"\s*", longest=True)
        if raw_quote and (yield from reader.accept(re.escape(raw_quote))):
            yield from read_raw_string(reader, re.escape(raw_quote))
        elif not raw_quote and reader.text.startswith(('"', "'")):
            yield from _read_quoted_string(reader)
        elif reader.text[:1] in _PUNCTUATION:
            character = reader.take(1)
            depth += (character in "{[") - (character in "}]")
            yield arguments(_PUNCTUATION[character])
        else:
            yield from _read_word(reader)
        if depth <= 0:
            return


def read_raw_string(reader: Reader, closer: str) -> Steps[None]:
    """Read a string that has no escapes, and the pattern `closer` that ends it."""
    yield arguments('"')
    while True:
        text, match = reader.take_until(closer)
        yield _string_content(text)
        if match:
            reader.take(len(match[0]))
            yield arguments('"')
            return
        yield from reader.wait()


def _read_quoted_string(reader: Reader) -> Steps[None]:
    quote = reader.take(1)
    yield arguments('"')
    while True:
        text, match = reader.take_until(rf"[\\{quote}]")
        yield _string_content(text)
        if match is None:
            yield from reader.wait()
        elif match[0] != quote:
            escape = yield from reader.expect(_ESCAPE, longest=True)
            yield _string_content(_unescape(escape[0]))
        elif (yield from reader.peek(rf"{quote}\s*[,:\]}})]")) or (reader.has_ended and reader.text == quote):
            reader.take(1)
            yield arguments('"')
            return
        else:  # Some templates leave quotes unescaped, as in 'it's', and their models follow.
            yield _string_content(reader.take(1))


def _read_word(reader: Reader) -> Steps[None]:
    """Read a number, a constant, or a key without quotes."""
    match = yield from reader.expect(_WORD, longest=True)
    word = match[0].strip()
    if reader.text.startswith(":"):
        yield arguments(write_json(word))
    elif word in CONSTANTS or NUMBER.fullmatch(word):
        yield arguments(CONSTANTS.get(word, word))
    else:
        raise UnexpectedTextError


def _string_content(text: str) -> Piece:
    return arguments(write_json(text)[1:-1])


def _unescape(escape: str) -> str:
    if len(escape) == 2:
        return _ESCAPED_LETTERS.get(escape[1], escape)
    characters = "".join(chr(int(code[1:], 16)) for code in escape.split("\\")[1:])
    # JSON escapes an emoji as two surrogates, which the round trip joins.
    return characters.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
