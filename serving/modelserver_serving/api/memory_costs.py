"""Estimates the memory that each stage of a request takes, before it is taken. It does no I/O.

The figures are upper bounds for CPython's objects, in the API process and the engine process together.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from modelserver_serving.backends.base import Prompt
from modelserver_serving.chat.reply import Update
from modelserver_serving.chat.request import Conversation, Options

REQUEST_BYTES = 64 * 1024
"""Any open request: its connection, its headers and its tasks."""
TOKEN_BYTES = 60
"""A prompt's token, in a list in each process."""
TOKENIZING_BYTES = 150
"""One byte of a text, in the tokenizer's working memory and as a possible token."""
EMBEDDING_VALUE_BYTES = 32
"""One number of an embedding, until the reply is written. An upstream sends it as text."""

_OBJECT_BYTES = 800  # A dictionary, and the validated model that is made from it.
_ARRAY_BYTES = 200
_VALUE_BYTES = 80
_CONTROL_TOKEN_BYTES = 250  # Escaping cuts the text into small strings there.
_RENDERED_COPIES = 4
_IMAGE_COPIES = 3  # In the frame to the engine, in its buffer there, and in its job.
_INDENT_CHARACTERS = 4
_MAX_PROMPT_CHARACTERS = 20_000_000
_CHOICE_BYTES = 6 * 1024
_POINTER_BYTES = 8
_ENGINE_TOKEN_BYTES = 40
_WIDEST_CHARACTER_BYTES = 4
_KEPT_UPDATE_BYTES = 400
_KEPT_CHARACTER_BYTES = 16
_KEPT_LOGPROB_BYTES = 700  # As a tuple, as a dictionary and as JSON.
_UNREAD_EVENT_BYTES = 150

_ASTRAL_LEAD_BYTES = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4")
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89abAB]")


@dataclass(frozen=True)
class BodyCost:
    """The memory that a JSON body takes once it has arrived, in bytes."""

    length: int = 0
    parsed: int = 0
    """What is held until the request ends."""
    parsing: int = 0
    """What parsing needs besides."""
    rendering: int = 0
    """What escaping a conversation and rendering its chat template need besides."""
    rendered_text: int = 0
    """The part of `rendering` that is copies of the body's characters."""

    def without_images(self, base64_length: int) -> "BodyCost":
        """Leave out the characters that are images, which are neither rendered nor tokenized."""
        saved = self.rendered_text * base64_length // max(1, self.length)
        return replace(self, length=self.length - base64_length, rendering=self.rendering - saved)

    def __add__(self, other: "BodyCost") -> "BodyCost":
        return BodyCost(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


def body_cost(body: bytes) -> BodyCost:
    """Estimate from the raw text. Punctuation inside strings counts too, since a tool call's arguments are parsed."""
    text_bytes = len(body) * _character_width(body)
    value_count = body.count(b",") + body.count(b":")
    structure_bytes = body.count(b"{") * _OBJECT_BYTES + body.count(b"[") * _ARRAY_BYTES + value_count * _VALUE_BYTES
    # The last two are the same characters as JSON escapes.
    possible_control_tokens = sum(body.count(start) for start in (b"<", b"[", b"\\u003", b"\\u005"))
    # Escaping inserts a character of two bytes, which widens the whole string.
    escaped_bytes = max(text_bytes, 2 * len(body)) if possible_control_tokens else text_bytes
    return BodyCost(
        length=len(body),
        # The second copy is a conversation's joined text, or the body that goes to an upstream.
        parsed=text_bytes + len(body) + structure_bytes,
        parsing=text_bytes + structure_bytes // 2,
        rendering=escaped_bytes * _RENDERED_COPIES + possible_control_tokens * _CONTROL_TOKEN_BYTES + structure_bytes,
        rendered_text=escaped_bytes * _RENDERED_COPIES,
    )


def _character_width(body: bytes) -> int:
    """Return the bytes for each character of the widest string. One emoji makes it four for the whole string."""
    if body.isascii() and b"\\u" not in body:
        return 1
    if any(lead in body for lead in _ASTRAL_LEAD_BYTES) or _ESCAPED_SURROGATE.search(body):
        return _WIDEST_CHARACTER_BYTES
    return 2


def envelope_cost(envelope: bytes) -> int:
    """Return what a resume envelope takes as events. Each event and each logprob is an array."""
    return len(envelope) + envelope.count(b"[") * (_ARRAY_BYTES + _VALUE_BYTES)


def indentation_cost(conversation: Conversation) -> int:
    """Return what a template adds by writing JSON with indentation, which multiplies deeply nested input."""
    values = [conversation.template_variables, *(tool.parameters for tool in conversation.tools)]
    values += [call.arguments for message in conversation.messages for call in message.calls]
    characters = sum(_depths(values)) * 2 * _INDENT_CHARACTERS  # An object or an array takes two lines.
    return min(characters, _MAX_PROMPT_CHARACTERS) * _RENDERED_COPIES * _WIDEST_CHARACTER_BYTES // 2


def _depths(values: list[Any]) -> Iterator[int]:
    """Yield, for each level of nesting, its depth times the number of its values."""
    depth = 1
    while values:
        yield depth * len(values)
        inner: list[Any] = []
        for value in values:
            if isinstance(value, dict):
                inner += value.values()
            elif isinstance(value, list):
                inner += value
        values = inner
        depth += 1


def generation_cost(prompts: Sequence[Prompt], options: Options) -> int:
    """Return what a generation holds from when it joins the queue."""
    tokens = sum(len(prompt.tokens) for prompt in prompts)
    stop_bytes = sum(len(stop.encode()) + _VALUE_BYTES for stop in options.stop)
    cost = tokens * (TOKEN_BYTES + options.n * _POINTER_BYTES)
    cost += len(prompts) * options.n * _CHOICE_BYTES + stop_bytes
    cost += sum(len(image.file.data) for prompt in prompts for image in prompt.images) * _IMAGE_COPIES
    if options.score_prompt:  # A prompt's scores arrive all at once.
        cost += tokens * options.n * _logprobs_per_token(options) * _KEPT_LOGPROB_BYTES
    return cost


def scoring_cost(inputs: Sequence[str | list[int]], context_length: int, query_length: int = 0) -> int:
    """Return what the engine holds of the inputs to embed or rerank: their text, and their tokens up to the context."""
    characters = sum(len(item) for item in inputs)
    tokens = sum(min(query_length + len(item), context_length) for item in inputs)
    return characters * _WIDEST_CHARACTER_BYTES + tokens * _ENGINE_TOKEN_BYTES


def kept_update_cost(update: Update) -> int:
    """Return what an update adds to a reply that is kept whole. `generation_cost` covers a prompt's scores."""
    cost = _KEPT_UPDATE_BYTES + sum(len(piece.text) for piece in update.pieces) * _KEPT_CHARACTER_BYTES
    if update.scored:
        cost += (1 + len(update.scored.top)) * _KEPT_LOGPROB_BYTES
    return cost


def unread_events_cost(count: int, options: Options) -> int:
    """Return what the engine's events take while they wait for a client that reads slowly."""
    return count * (1 + _logprobs_per_token(options)) * _UNREAD_EVENT_BYTES


def copied_text_cost(characters: int) -> int:
    """Return what a text takes each time that a reply repeats it: as a string, and as JSON."""
    return characters * 2 * _WIDEST_CHARACTER_BYTES


def _logprobs_per_token(options: Options) -> int:
    return 0 if options.top_logprobs is None else options.top_logprobs + 1
