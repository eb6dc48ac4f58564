"""OpenAI's custom tools, which take free text. To the model, such a tool is a function with one string argument."""

import re
from collections.abc import AsyncIterator, Collection
from typing import Literal

import pydantic_core
from pydantic import Field

from modelserver_serving.api.field_types import Json
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.backends.base import Generation
from modelserver_serving.chat.reply import Piece, Update
from modelserver_serving.chat.request import CUSTOM_INPUT, InputGrammar, Tool, ToolCall

_BEFORE_INPUT = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_HIGH_SURROGATE = r"u[dD][89abAB]\w\w"
_WHOLE_CHARACTERS = re.compile(rf'(?:[^"\\]|\\[^u]|\\{_HIGH_SURROGATE}\\u\w{{4}}|\\(?!{_HIGH_SURROGATE})u\w{{4}})*+')


class CustomGrammar(RequestSchema):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = Field("", max_length=100_000)


class CustomFormat(CustomGrammar):
    """Responses has the grammar's fields here, and Chat Completions has them in `grammar`."""

    type: Literal["text", "grammar"] = "text"
    grammar: CustomGrammar | None = None


def custom_tool(name: str, description: str, input_format: CustomFormat | None) -> Tool:
    text: Json = {"type": "string"}
    grammar = None
    if input_format and input_format.type == "grammar":
        given = input_format.grammar or input_format
        grammar = InputGrammar(given.syntax, given.definition)
        description += f"\n\nThe input must follow this {grammar.syntax} grammar:\n{grammar.definition}"
        if grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_INPUT: text},
        "required": [CUSTOM_INPUT],
        "additionalProperties": False,
    }
    return Tool(name, description.strip(), parameters, input_grammar=grammar)


def past_custom_call(name: str, text: str, call_id: str) -> ToolCall:
    return ToolCall(name, {CUSTOM_INPUT: text}, call_id)


class CustomInputGeneration(Generation):
    """Wraps a generation, so that a call of one of the tools `names` has its input in place of its arguments."""

    def __init__(self, generation: Generation, names: Collection[str]) -> None:
        self.size = generation.size
        self.usage = generation.usage
        self._generation = generation
        self._names = names

    async def updates(self) -> AsyncIterator[Update]:
        readers: dict[int, _InputReader] = {}
        async for update in self._generation.updates():
            pieces = []
            for piece in update.pieces:
                if piece.kind == "arguments" and update.choice in readers:
                    pieces += readers[update.choice].push(piece.text)
                    continue
                if update.choice in readers:
                    pieces += readers.pop(update.choice).finish()
                if piece.kind == "call" and piece.text in self._names:
                    readers[update.choice] = _InputReader()
                pieces.append(piece)
            if update.ending and update.ending.reason != "length" and update.choice in readers:
                pieces += readers.pop(update.choice).finish()
            yield update._replace(pieces=pieces)


class _InputReader:
    """Takes the string out of `{"input": "…"}` as that arrives."""

    def __init__(self) -> None:
        self._pending = ""
        self._has_begun = False

    def push(self, text: str) -> list[Piece]:
        self._pending += text
        if not self._has_begun:
            start = _BEFORE_INPUT.match(self._pending)
            if start is None:
                return []
            self._pending = self._pending[start.end() :]
            self._has_begun = True
        whole = _WHOLE_CHARACTERS.match(self._pending)
        assert whole is not None
        self._pending = self._pending[whole.end() :]
        try:
            decoded = pydantic_core.from_json(f'"{whole[0]}"')
        except ValueError:  # An upstream's arguments are checked only at their end.
            decoded = whole[0]
        return [Piece("arguments", decoded)] if decoded else []

    def finish(self) -> list[Piece]:
        """Return arguments of any other form as they are. Only an upstream can send those."""
        return [Piece("arguments", self._pending)] if self._pending and not self._has_begun else []
