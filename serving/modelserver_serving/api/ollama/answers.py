"""Serves /api/chat and /api/generate."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Literal, NamedTuple, NotRequired

import msgspec
from typing_extensions import TypedDict

from modelserver_core.protocol.frames import ollama_error_frame
from modelserver_core.protocol.ollama import timestamp
from modelserver_serving.api.blocks import Block, BlockBuilder
from modelserver_serving.api.field_types import Json
from modelserver_serving.api.ollama.generate_context import extend_context
from modelserver_serving.api.ollama.requests import AnswerFields, OllamaChatRequest, OllamaGenerateRequest
from modelserver_serving.api.openai.completions import constrain_raw_prompts
from modelserver_serving.api.openai.reply_fields import TokenLogprob, token_logprob
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.streaming import EventStream
from modelserver_serving.backends.base import Generation, Prompt
from modelserver_serving.chat.reply import Answer, FinishReason

_NANOSECONDS = 10**9
# A byte of `context`, in a list and as JSON.
_CONTEXT_BYTE_COST = 16


class OllamaFunctionCall(TypedDict):
    index: int
    name: str
    arguments: Json


class OllamaToolCall(TypedDict):
    id: str
    function: OllamaFunctionCall


class OllamaReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[OllamaToolCall]]


class OllamaReply(TypedDict, total=False):
    """A whole reply, or a line of a stream. /api/chat has `message`, and /api/generate has the three after it."""

    model: str
    created_at: str
    message: OllamaReplyMessage
    response: str
    thinking: str
    context: list[int]
    logprobs: list[TokenLogprob]
    done: bool
    done_reason: Literal["stop", "length", "load"]
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class _Content(NamedTuple):
    """What a reply, or one line of it, holds."""

    text: str = ""
    thinking: str = ""
    calls: tuple[OllamaToolCall, ...] = ()


async def ollama_chat(body: OllamaChatRequest, context: RequestContext) -> OllamaReply | EventStream:
    """Answer a conversation, as Ollama's /api/chat does."""
    writer = _ReplyWriter(body, context, _chat_fields)
    if not body.messages:
        return writer.loaded()
    return await writer.answer(await context.chat_prompt(body.to_conversation))


async def ollama_generate(body: OllamaGenerateRequest, context: RequestContext) -> OllamaReply | EventStream:
    """Answer one prompt, as Ollama's /api/generate does."""
    body.check()
    writer = _ReplyWriter(body, context, _generate_fields)
    if not (body.prompt or body.images):
        return writer.loaded()
    if body.is_raw:
        prompts = await context.text_prompts([body.prompt])
        [prompt] = await constrain_raw_prompts(prompts, context, body.suffix, body.answer_schema)
        return await writer.answer(prompt)

    def next_context(answer: str) -> OllamaReply:
        context.memory.add("reply", (context.body_cost.length + len(answer.encode())) * _CONTEXT_BYTE_COST)
        return {"context": extend_context(body.context, body.prompt, answer)}

    return await writer.answer(await context.chat_prompt(body.to_conversation), next_context)


def _chat_fields(content: _Content) -> OllamaReply:
    message: OllamaReplyMessage = {"role": "assistant", "content": content.text}
    if content.thinking:
        message["thinking"] = content.thinking
    if content.calls:
        message["tool_calls"] = list(content.calls)
    return {"message": message}


def _generate_fields(content: _Content) -> OllamaReply:
    fields: OllamaReply = {"response": content.text}
    if content.thinking:
        fields["thinking"] = content.thinking
    return fields


class _ReplyWriter:
    """Generates one reply, and writes it whole or line by line. `to_fields` puts its content into the route's shape."""

    def __init__(
        self, body: AnswerFields, context: RequestContext, to_fields: Callable[[_Content], OllamaReply]
    ) -> None:
        self._body = body
        self._context = context
        self._to_fields = to_fields
        self._blocks = BlockBuilder(context.new_id)
        self._call_count = 0

    def loaded(self) -> OllamaReply:
        """Answer a request without a prompt, with which clients have a model loaded."""
        self._context.model.info()
        return {**self._line(_Content()), "done": True, "done_reason": "load"}

    async def answer(
        self, prompt: Prompt, last_fields: Callable[[str], OllamaReply] = lambda text: {}
    ) -> OllamaReply | EventStream:
        """`last_fields` is given the answer's text, and returns more fields for the end of the reply."""
        generation = await self._context.generate([prompt], self._body.to_options())
        if self._body.stream:
            return EventStream(self._frames(generation, last_fields), ollama_error_frame)
        [answer] = await generation.answers()
        return self._write(answer, is_last=True) | self._ending(answer.ending) | last_fields(answer.joined("text"))

    async def _frames(self, generation: Generation, last_fields: Callable[[str], OllamaReply]) -> AsyncIterator[bytes]:
        async for update in generation.updates():
            part = Answer()
            part.add(update)
            calls_before = self._call_count
            line = self._write(part, is_last=update.ending is not None)
            if part.scores or part.joined("text") or part.joined("reasoning") or self._call_count > calls_before:
                yield _encode(line)
            if update.ending:
                text = "".join(block.text for block in self._blocks.blocks if block.kind == "text")
                yield _encode(self._line(_Content()) | self._ending(update.ending) | last_fields(text))

    def _write(self, part: Answer, is_last: bool) -> OllamaReply:
        """Return the line for some of the answer. A call's arguments are an object, so it is sent once it is whole."""
        changes = list(self._blocks.push(part.pieces))
        # Clients would run a call that the token limit has cut off, with arguments missing.
        if is_last and part.ending.reason != "length":
            changes += self._blocks.close()
        calls = tuple(self._call(block) for action, block in changes if action == "close" and block.kind == "call")
        line = self._line(_Content(part.joined("text"), part.joined("reasoning"), calls))
        if part.scores:
            line["logprobs"] = [token_logprob(scored) for scored in part.scores]
        return line

    def _call(self, block: Block) -> OllamaToolCall:
        function: OllamaFunctionCall = {
            "index": self._call_count,
            "name": block.tool_name,
            "arguments": block.arguments,
        }
        self._call_count += 1
        return {"id": block.call_id or f"call_{block.id}", "function": function}

    def _line(self, content: _Content) -> OllamaReply:
        model = self._body.model or self._context.model.name
        return {
            "model": model,
            "created_at": timestamp(self._context.created),
            **self._to_fields(content),
            "done": False,
        }

    def _ending(self, ending: FinishReason) -> OllamaReply:
        context = self._context
        now = time.perf_counter()
        first_token_at = context.first_token_at or now
        return {
            "done": True,
            "done_reason": "length" if ending.reason == "length" else "stop",
            "total_duration": nanoseconds(now - context.started_at),
            "load_duration": 0,
            "prompt_eval_count": context.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first_token_at - context.started_at),
            "eval_count": context.usage.completion_tokens,
            "eval_duration": nanoseconds(now - first_token_at),
        }


def nanoseconds(seconds: float) -> int:
    """Never zero, since clients divide by it."""
    return max(1, int(seconds * _NANOSECONDS))


def _encode(line: OllamaReply) -> bytes:
    return msgspec.json.encode(line) + b"\n"
