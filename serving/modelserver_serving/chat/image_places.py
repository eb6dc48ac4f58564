"""Follows a conversation's images through its chat template, and puts their tokens into the prompt.

Each image gets a mark of its own, a lone surrogate that says its number, since a template may reorder messages.
"""

import hashlib
import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import msgspec

from modelserver_serving.chat.request import IMAGE, Message
from modelserver_serving.chat.template import Json
from modelserver_serving.engine.messages import ImageFile, PromptImage
from modelserver_serving.runners.image_span import ImageLayout, ImageSpan

_FIRST_MARK = 0xD800
_MARK = re.compile("([\ud800-\udbff])")
_SIGN_BIT = -(2**31)


class MeasuredImage(NamedTuple):
    """An image, and what takes its place in a prompt."""

    file: ImageFile
    layout: ImageLayout


class _PlacedSpan(NamedTuple):
    image: ImageFile
    number: int
    """Its place among the image's spans."""
    span: ImageSpan


def with_numbered_marks(messages: Sequence[Message]) -> list[Message]:
    """Replace each `IMAGE` by the mark for that image."""
    marks = map(chr, count(_FIRST_MARK))
    return [
        replace(message, content=re.sub(IMAGE, lambda _: next(marks), message.content)) if message.images else message
        for message in messages
    ]


def render_with_images(render: Callable[[list[Json]], str], messages: list[Json], placeholder: str) -> str:
    """Render messages that have marks, and return a prompt that has them too.

    A template that knows images, and writes `placeholder` for one, is shown those of the user as parts. It may word a
    message differently when it sees one.
    """
    marks: list[str] = []
    with_parts = []
    for message in messages:
        found = _MARK.findall(message["content"]) if placeholder and message["role"] == "user" else []
        with_parts.append(message | {"content": _content_parts(message["content"])} if found else message)
        marks += found
    if marks:
        texts = render(with_parts).split(placeholder)
        if len(texts) == len(marks) + 1:
            return "".join(text + mark for text, mark in zip(texts, [*marks, ""], strict=True))
    return render(messages)


def _content_parts(content: str) -> list[Json]:
    pieces = [piece for piece in _MARK.split(content) if piece]
    return [{"type": "image"} if _MARK.match(piece) else {"type": "text", "text": piece} for piece in pieces]


class SplitPrompt:
    """A rendered prompt, cut at its images' spans. `parts` are those that must be tokenized separately."""

    def __init__(self, parts: list[str], images: Sequence[MeasuredImage]) -> None:
        self.texts: list[list[str]] = [[]]
        """What is before, between and after the spans, each in parts."""
        self._spans: list[_PlacedSpan] = []
        if not images:
            self.texts = [parts]
            return
        for part in parts:
            self.texts[-1].append("")
            for piece in _MARK.split(part):
                if _MARK.match(piece):
                    self._add_image(images[ord(piece) - _FIRST_MARK])
                else:
                    self.texts[-1][-1] += piece

    def join(self, text_tokens: Sequence[list[int]]) -> tuple[list[int], list[PromptImage]]:
        """Return the whole prompt, given the tokens of each of `texts`."""
        tokens = text_tokens[0]
        images: list[PromptImage] = []
        for (file, number, span), following in zip(self._spans, text_tokens[1:], strict=True):
            if number == 0:
                images.append(PromptImage(file, []))
            images[-1].spans.append(msgspec.structs.replace(span, start=len(tokens)))
            tokens += _stand_in_tokens(file, number, span.length)
            tokens += following
        return tokens, images

    def _add_image(self, image: MeasuredImage) -> None:
        numbers = count()
        for item in image.layout:
            if isinstance(item, str):
                self.texts[-1][-1] += item
            else:
                self._spans.append(_PlacedSpan(image.file, next(numbers), item))
                # Behind an empty first part, the text is not taken for the start of a prompt.
                self.texts.append(["", ""])


def _stand_in_tokens(file: ImageFile, span_number: int, length: int) -> list[int]:
    """Return negative ids that follow from the image, so that the prefix cache tells images apart as it does texts."""
    values = array("i", hashlib.shake_256(file.digest + str(span_number).encode()).digest(4 * length))
    return [value | _SIGN_BIT for value in values]
