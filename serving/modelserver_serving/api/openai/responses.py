"""Serves /v1/responses."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable

from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.frames import responses_error_frame
from modelserver_serving.api.blocks import Block, BlockChange
from modelserver_serving.api.field_types import Json
from modelserver_serving.api.openai.custom_tools import CustomInputGeneration
from modelserver_serving.api.openai.responses_object import ModelResponse, ResponseBuilder
from modelserver_serving.api.openai.responses_request import ResponsesRequest
from modelserver_serving.api.openai.stored_responses import load_history, store_response
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.streaming import EventStream, event_frame
from modelserver_serving.backends.base import Generation

_CALL_EVENTS = {"function": "function_call_arguments", "custom": "custom_tool_call_input"}


async def responses(body: ResponsesRequest, context: RequestContext) -> ModelResponse | EventStream:
    """Answer as OpenAI's Responses API does."""
    history = await load_history(body, context)
    tools = await context.compute(lambda: body.offered_tools(history))
    response = ResponseBuilder(body, tools, context, context.usage)
    writer = _EventWriter(response)
    try:
        prompt = await context.chat_prompt(lambda: body.to_conversation(history, tools))
        generation = await context.generate([prompt], body.to_options())
    except RequestError as error:
        # Codex shortens its history only if the stream tells it of the overflow.
        if error.code == "context_length_exceeded" and body.stream and context.user_agent.startswith("codex"):
            return EventStream(writer.failing_frames(error), writer.error_frame)
        raise
    if custom_names := {offered.tool.name for offered in tools if offered.kind == "custom"}:
        generation = CustomInputGeneration(generation, custom_names)
    # The response repeats the request's instructions and tools, and a stream's first frame holds it twice.
    context.memory.add("reply", 2 * context.body_cost.parsed if body.tools or body.instructions else 0)

    async def finish() -> ModelResponse:
        finished = response.snapshot()
        await store_response(finished, history, context)
        return finished

    if body.stream:
        return EventStream(writer.frames(generation, finish), writer.error_frame)
    async for update in generation.updates():
        for _ in response.push(update):
            pass
    return await finish()


class _EventWriter:
    """Writes the numbered events of one streamed response."""

    def __init__(self, response: ResponseBuilder) -> None:
        self._response = response
        self._sequence_numbers = itertools.count()

    async def frames(
        self, generation: Generation, finish: Callable[[], Awaitable[ModelResponse]]
    ) -> AsyncIterator[bytes]:
        response = self._response
        yield self._opening_events()
        async for update in generation.updates():
            for change in response.push(update):
                yield self._change_events(change)
        for change in response.close():
            yield self._change_events(change)
        yield self._event(response.status, response=await finish())

    async def failing_frames(self, error: RequestError) -> AsyncIterator[bytes]:
        yield self._opening_events()
        raise error

    def error_frame(self, error: RequestError) -> bytes:
        self._response.status = "failed"
        failed = self._response.snapshot()
        code = error.code if error.code == "context_length_exceeded" else "server_error"
        failed["error"] = {"code": code, "message": str(error)}
        return self._event("failed", response=failed) + responses_error_frame(error, next(self._sequence_numbers))

    def _opening_events(self) -> bytes:
        empty = self._response.snapshot()
        return self._event("created", response=empty) + self._event("in_progress", response=empty)

    def _change_events(self, change: BlockChange) -> bytes:
        match change.action:
            case "open":
                return self._added_events(change.block)
            case "append":
                return self._delta_event(change.block)
            case "close":
                return self._done_events(change.block)

    def _added_events(self, block: Block) -> bytes:
        item = self._response.output_item(block)
        item["status"] = "in_progress"
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        item["content"] = []
        events = self._event("output_item.added", output_index=block.index, item=item)
        return events + self._event(
            "content_part.added", **self._location(block), part=self._response.content_part(block)
        )

    def _delta_event(self, block: Block) -> bytes:
        fields = {**self._location(block), "delta": block.parts[-1]}
        match block.kind:
            case "text":
                return self._event("output_text.delta", **fields, logprobs=self._response.pending_logprobs)
            case "reasoning":
                return self._event("reasoning_text.delta", **fields)
            case "call":
                name = _CALL_EVENTS.get(self._response.tool_kind(block))
                return self._event(f"{name}.delta", **fields) if name else b""

    def _done_events(self, block: Block) -> bytes:
        response, location = self._response, self._location(block)
        match block.kind:
            case "text":
                logprobs = response.logprobs_by_block[block.index]
                events = self._event("output_text.done", **location, text=block.text, logprobs=logprobs)
            case "reasoning":
                events = self._event("reasoning_text.done", **location, text=block.text)
            case "call":
                name = _CALL_EVENTS.get(response.tool_kind(block))
                item = response.output_item(block)
                call = {key: item[key] for key in ("name", "arguments", "input") if key in item}
                events = self._event(f"{name}.done", **location, **call) if name else b""
        if block.kind != "call":
            events += self._event("content_part.done", **location, part=response.content_part(block))
        return events + self._event("output_item.done", output_index=block.index, item=response.output_item(block))

    def _event(self, name: str, /, **fields: object) -> bytes:
        return event_frame({"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields})

    def _location(self, block: Block) -> Json:
        """Return the fields by which an event says which item and content part it is about."""
        location: Json = {"item_id": self._response.item_id(block), "output_index": block.index}
        if block.kind != "call":
            location["content_index"] = 0
        return location
