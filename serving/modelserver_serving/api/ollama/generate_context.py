"""The `context` of /api/generate: numbers that a client sends back to go on with a conversation.

Ollama's are token ids. These are the bytes of the questions and answers, so that the next prompt is a proper chat, on
every backend.
"""

from typing import Annotated

import msgspec

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.field_types import MAX_MESSAGES
from modelserver_serving.chat.request import Message

_Turns = Annotated[list[tuple[str, str]], msgspec.Meta(max_length=MAX_MESSAGES // 2)]


def read_context(context: list[int]) -> list[Message]:
    messages = []
    for question, answer in _decode(context):
        messages += [Message("user", question), Message("assistant", answer)]
    return messages


def extend_context(context: list[int], question: str, answer: str) -> list[int]:
    return list(msgspec.json.encode([*_decode(context), (question, answer)]))


def _decode(context: list[int]) -> list[tuple[str, str]]:
    try:
        return msgspec.json.decode(bytes(context), type=_Turns) if context else []
    except ValueError:
        message = "`context` is not from one of this server's replies: leave it out, or use /api/chat."
        raise RequestError(message, param="context") from None
