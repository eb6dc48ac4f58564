"""Serves /v1/messages and /v1/messages/count_tokens."""

from collections.abc import AsyncIterator
from typing import Literal

from typing_extensions import TypedDict

from modelserver_core.protocol.frames import anthropic_error_frame
from modelserver_serving.api.anthropic.messages_request import CountTokensRequest, MessagesRequest
from modelserver_serving.api.blocks import Block, BlockBuilder, BlockChange, build_blocks
from modelserver_serving.api.field_types import Json
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.streaming import EventStream, event_frame
from modelserver_serving.backends.base import Generation
from modelserver_serving.chat.reply import FinishReason, Piece, Usage

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal"]
_STOP_REASONS: dict[str, StopReason] = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
# Clients must find a signature on a thinking block. Nothing here checks one.
_SIGNATURE = "unsigned"


class MessageUsage(TypedDict):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class StopFields(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AnthropicMessage(StopFields):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json]
    usage: MessageUsage


class TokenCount(TypedDict):
    input_tokens: int


async def count_tokens(body: CountTokensRequest, context: RequestContext) -> TokenCount:
    """Count the tokens that /v1/messages would read for the same request."""
    prompt = await context.chat_prompt(body.to_conversation, counting=True)
    return {"input_tokens": len(prompt.tokens)}


async def messages(body: MessagesRequest, context: RequestContext) -> AnthropicMessage | EventStream:
    """Answer a conversation, as Anthropic's Messages API does."""
    prompt = await context.chat_prompt(body.to_conversation)
    generation = await context.generate([prompt], body.to_options())
    if body.stream:
        frames = _frames(generation, context, body.wants_thinking)
        return EventStream(frames, lambda error: anthropic_error_frame(error, context.id))
    [answer] = await generation.answers()
    blocks = build_blocks(_visible_pieces(answer.pieces, body.wants_thinking), context.new_id)
    return _message(context, [_content_block(block) for block in blocks], answer.ending)


def _visible_pieces(pieces: list[Piece], wants_thinking: bool) -> list[Piece]:
    """Drop reasoning that was not asked for: some models reason regardless, and such callers read `content[0].text`."""
    if wants_thinking:
        return pieces
    return [piece for piece in pieces if piece.kind != "reasoning"]


def _message(context: RequestContext, content: list[Json], ending: FinishReason | None) -> AnthropicMessage:
    return {
        "id": context.new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": context.model.name,
        "content": content,
        **_stop_fields(ending),
        "usage": _usage(context.usage),
    }


def _stop_fields(ending: FinishReason | None) -> StopFields:
    if ending is None:
        return {"stop_reason": None, "stop_sequence": None}
    if ending.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_string}
    return {"stop_reason": _STOP_REASONS[ending.reason], "stop_sequence": None}


def _usage(usage: Usage) -> MessageUsage:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _content_block(block: Block) -> Json:
    match block.kind:
        case "text":
            return {"type": "text", "text": block.text}
        case "reasoning":
            # A stream opens the block empty, and sends the signature last.
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.parts else ""}
        case "call":
            call_id = block.call_id or f"toolu_{block.id}"
            return {"type": "tool_use", "id": call_id, "name": block.tool_name, "input": block.arguments}


async def _frames(generation: Generation, context: RequestContext, wants_thinking: bool) -> AsyncIterator[bytes]:
    yield event_frame({"type": "message_start", "message": _message(context, content=[], ending=None)})
    builder = BlockBuilder(context.new_id)
    async for update in generation.updates():
        pieces = _visible_pieces(update.pieces, wants_thinking)
        yield b"".join(_change_events(change) for change in builder.push(pieces))
        if update.ending:
            closing_events = b"".join(_change_events(change) for change in builder.close())
            yield closing_events + _final_events(update.ending, generation.usage)


def _change_events(change: BlockChange) -> bytes:
    block = change.block
    match change.action:
        case "open":
            content = _content_block(block)
            return event_frame({"type": "content_block_start", "index": block.index, "content_block": content})
        case "append":
            return _delta_event(block, _latest_delta(block))
        case "close":
            events = b""
            if block.kind == "reasoning":
                events = _delta_event(block, {"type": "signature_delta", "signature": _SIGNATURE})
            return events + event_frame({"type": "content_block_stop", "index": block.index})


def _latest_delta(block: Block) -> Json:
    text = block.parts[-1]
    match block.kind:
        case "text":
            return {"type": "text_delta", "text": text}
        case "reasoning":
            return {"type": "thinking_delta", "thinking": text}
        case "call":
            return {"type": "input_json_delta", "partial_json": text}


def _delta_event(block: Block, delta: Json) -> bytes:
    return event_frame({"type": "content_block_delta", "index": block.index, "delta": delta})


def _final_events(ending: FinishReason, usage: Usage) -> bytes:
    # The cached share of the prompt was not known at the start, so all counts are sent again.
    message_delta = {"type": "message_delta", "delta": _stop_fields(ending), "usage": _usage(usage)}
    return event_frame(message_delta) + event_frame({"type": "message_stop"})
