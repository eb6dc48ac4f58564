"""Serves /v1/chat/completions."""

from collections.abc import AsyncIterator
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from modelserver_core.protocol.frames import openai_error_frame
from modelserver_serving.api.field_types import Json
from modelserver_serving.api.openai.chat_request import ChatRequest
from modelserver_serving.api.openai.custom_tools import CustomInputGeneration
from modelserver_serving.api.openai.reply_fields import (
    DONE_FRAME,
    CompletionUsage,
    TokenLogprob,
    completion_usage,
    token_logprob,
)
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.streaming import EventStream, data_frame
from modelserver_serving.backends.base import Generation
from modelserver_serving.backends.threads import in_thread
from modelserver_serving.chat.reply import Answer, Call, FinishReason, Piece, ScoredToken, Update, Usage

ChatFinishReason = Literal["stop", "length", "tool_calls", "content_filter", "function_call"]


class ChatFunctionCall(TypedDict):
    name: str
    arguments: str


class ChatToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ChatFunctionCall


class ChatCustomCall(TypedDict):
    name: str
    input: str


class ChatCustomToolCall(TypedDict):
    id: str
    type: Literal["custom"]
    custom: ChatCustomCall


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatToolCall | ChatCustomToolCall]]
    function_call: NotRequired[ChatFunctionCall]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason


class ChatCompletion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: CompletionUsage


async def chat_completions(body: ChatRequest, context: RequestContext) -> ChatCompletion | EventStream:
    """Answer a conversation, as OpenAI's Chat Completions API does."""
    options = body.to_options()
    prompt = await context.chat_prompt(body.to_conversation)
    generation = await context.generate([prompt], options, keeps_reply=not body.stream)
    call_writer = _CallWriter(body, context)
    if call_writer.custom_names:
        generation = CustomInputGeneration(generation, call_writer.custom_names)
    if body.stream:
        writer = _ChunkWriter(context, call_writer, generation.size, body.stream_options.include_usage)
        return EventStream(_frames(generation, writer), openai_error_frame)

    answers = await generation.answers()
    completion_id = context.new_id("chatcmpl-")
    choices = [_choice(index, answer, call_writer) for index, answer in enumerate(answers)]
    if body.logprobs:
        # Many logprobs take seconds to format, and probes must go on meanwhile.
        await in_thread(lambda: _add_logprobs(choices, answers))
    return {
        "id": completion_id,
        "object": "chat.completion",
        "created": context.created,
        "model": context.model.name,
        "choices": choices,
        "usage": completion_usage(generation.usage),
    }


class _CallWriter:
    """Writes each call in the form in which the request offered its tool."""

    def __init__(self, request: ChatRequest, context: RequestContext) -> None:
        self.is_legacy = bool(request.functions)
        self.custom_names = request.custom_tool_names
        self._context = context

    def tool_call(self, call: Call) -> ChatToolCall | ChatCustomToolCall:
        call_id = call.id or self._context.new_id("call_")
        if call.name in self.custom_names:
            return {"id": call_id, "type": "custom", "custom": {"name": call.name, "input": call.arguments}}
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def opening_delta(self, index: int, call: Call) -> Json:
        if self.is_legacy:
            return {"function_call": {"name": call.name, "arguments": ""}}
        return {"tool_calls": [{"index": index, **self.tool_call(call)}]}

    def arguments_delta(self, index: int, name: str, text: str) -> Json:
        if self.is_legacy:
            return {"function_call": {"arguments": text}}
        if name in self.custom_names:
            return {"tool_calls": [{"index": index, "custom": {"input": text}}]}
        return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}

    def finish_reason(self, ending: FinishReason) -> ChatFinishReason:
        return "function_call" if self.is_legacy and ending.reason == "tool_calls" else ending.reason


def _choice(index: int, answer: Answer, call_writer: _CallWriter) -> ChatChoice:
    finish_reason = call_writer.finish_reason(answer.ending)
    return {"index": index, "message": _message(answer, call_writer), "logprobs": None, "finish_reason": finish_reason}


def _message(answer: Answer, call_writer: _CallWriter) -> AssistantMessage:
    text = answer.joined("text")
    message: AssistantMessage = {"role": "assistant", "content": text, "refusal": None}
    if reasoning := answer.joined("reasoning"):
        # There is no official field, and clients are split between these two.
        message["reasoning"] = reasoning
        message["reasoning_content"] = reasoning
    if calls := answer.calls():
        message["content"] = text or None
        if call_writer.is_legacy:
            message["function_call"] = {"name": calls[0].name, "arguments": calls[0].arguments}
        else:
            message["tool_calls"] = [call_writer.tool_call(call) for call in calls]
    return message


def _add_logprobs(choices: list[ChatChoice], answers: list[Answer]) -> None:
    for choice, answer in zip(choices, answers, strict=True):
        choice["logprobs"] = _logprobs(answer.scores)


def _logprobs(scores: list[ScoredToken]) -> ChatLogprobs:
    return {"content": [token_logprob(scored) for scored in scores], "refusal": None}


async def _frames(generation: Generation, writer: "_ChunkWriter") -> AsyncIterator[bytes]:
    yield writer.start()
    async for update in generation.updates():
        yield writer.write(update)
    yield writer.end(generation.usage)


class _ChunkWriter:
    """Writes the chunks of one streamed chat completion."""

    def __init__(self, context: RequestContext, call_writer: _CallWriter, choices: int, include_usage: bool) -> None:
        self._call_writer = call_writer
        self._choices = choices
        self._include_usage = include_usage
        self._called_names: list[list[str]] = [[] for _ in range(choices)]
        self._common_fields: Json = {
            "id": context.new_id("chatcmpl-"),
            "object": "chat.completion.chunk",
            "created": context.created,
            "model": context.model.name,
        }
        if include_usage:
            self._common_fields["usage"] = None

    def start(self) -> bytes:
        # The SDKs' helpers need each choice opened in order, by a chunk that holds nothing else.
        return b"".join(self._chunk(choice, {"role": "assistant", "content": ""}) for choice in range(self._choices))

    def write(self, update: Update) -> bytes:
        """Return a chunk for each piece. A token's logprobs go with its first piece, or alone if it has none."""
        chunks = b""
        logprobs = _logprobs([update.scored]) if update.scored else None
        for piece in update.pieces:
            chunks += self._chunk(update.choice, self._delta(update.choice, piece), logprobs)
            logprobs = None
        if logprobs:
            chunks += self._chunk(update.choice, {}, logprobs)
        if update.ending:
            chunks += self._chunk(update.choice, {}, finish_reason=self._call_writer.finish_reason(update.ending))
        return chunks

    def end(self, usage: Usage) -> bytes:
        if not self._include_usage:
            return DONE_FRAME
        return data_frame({**self._common_fields, "choices": [], "usage": completion_usage(usage)}) + DONE_FRAME

    def _chunk(
        self, index: int, delta: Json, logprobs: ChatLogprobs | None = None, finish_reason: str | None = None
    ) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return data_frame({**self._common_fields, "choices": [choice]})

    def _delta(self, choice: int, piece: Piece) -> Json:
        names = self._called_names[choice]
        match piece.kind:
            case "text":
                return {"content": piece.text}
            case "reasoning":
                return {"reasoning": piece.text, "reasoning_content": piece.text}
            case "call":
                names.append(piece.text)
                return self._call_writer.opening_delta(len(names) - 1, Call(piece.text, "", piece.call_id))
            case "arguments":
                return self._call_writer.arguments_delta(len(names) - 1, names[-1], piece.text)
