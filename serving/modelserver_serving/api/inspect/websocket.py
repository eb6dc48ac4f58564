"""Serves /ws/generate: a prompt's continuation token by token, each with its likeliest alternatives."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

from fastapi import WebSocket, WebSocketDisconnect

from modelserver_core.protocol.access import KEY_SUBPROTOCOL
from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.routes import Route
from modelserver_serving.api.access_log import record_request
from modelserver_serving.api.body import parse_body
from modelserver_serving.api.field_types import Json, MaxTokens
from modelserver_serving.api.inspect.tokens import top_probabilities
from modelserver_serving.api.memory_costs import REQUEST_BYTES
from modelserver_serving.api.openai.request_fields import SamplingFields
from modelserver_serving.api.request_context import RequestContext, context_of
from modelserver_serving.backends.base import Generation

_TOP_LOGPROBS = 5
_QUEUED_MESSAGE_BYTES = 200
_TRY_AGAIN_LATER = 1013
_SWITCHING_PROTOCOLS = 101


class GenerateMessage(SamplingFields):
    """A client's message, which asks for one continuation."""

    prompt: str
    max_tokens: MaxTokens | None = None
    include_finish_reason: bool = False
    """Off by default, since a client may compare the last reply with `{"status": "done"}`."""


async def generate(socket: WebSocket) -> None:
    """Answer each message in turn, until the client disconnects."""
    subprotocol = KEY_SUBPROTOCOL if KEY_SUBPROTOCOL in socket.scope["subprotocols"] else None
    await socket.accept(subprotocol)
    inbox: asyncio.Queue[bytes] = asyncio.Queue()
    memory = context_of(socket.scope).memory
    answering = asyncio.create_task(_answer_all(socket, inbox))
    try:
        memory.hold("request", REQUEST_BYTES)
        # Reading goes on during an answer, which is how a disconnect is noticed while nothing is being sent.
        while not answering.done() and (message := await _receive(socket)) is not None:
            memory.add("unread", len(message) + _QUEUED_MESSAGE_BYTES)
            inbox.put_nowait(message)
            del message  # An idle connection would hold on to it.
    except RequestError as error:
        answering.cancel()
        await socket.send_json({"error": str(error)})
        await socket.close(_TRY_AGAIN_LATER)
    finally:
        answering.cancel()
        with contextlib.suppress(asyncio.CancelledError, WebSocketDisconnect):
            await answering


async def _receive(socket: WebSocket) -> bytes | None:
    """Return the next message, or None once the client has left."""
    event = await socket.receive()
    if event["type"] != "websocket.receive":
        return None
    return event.get("bytes") or (event.get("text") or "").encode()


async def _answer_all(socket: WebSocket, inbox: asyncio.Queue[bytes]) -> None:
    memory = context_of(socket.scope).memory
    while True:
        message = await inbox.get()
        await _answer(socket, message)
        memory.add("unread", -len(message) - _QUEUED_MESSAGE_BYTES)
        del message


async def _answer(socket: WebSocket, message: bytes) -> None:
    """Answer one message. It is logged and counted as a request of its own."""
    connection = context_of(socket.scope)
    context = RequestContext(connection.app, connection.path, connection.sender)
    context.route_label = Route.GENERATE_WEBSOCKET.path
    context.spans.start(Route.GENERATE_WEBSOCKET.path, context.model.name, socket.headers)
    context.is_judged = True
    context.outcome = "client_left"  # A disconnect cancels this task, which leaves the outcome as it is.
    context.app.requests_begun += 1
    try:
        async with context.cleanup:
            context.memory.hold("request", REQUEST_BYTES)
            request = await parse_body(message, GenerateMessage, context)
            await context.select_model(request.model)
            context.cache_salt = request.cache_salt
            async for reply in await start_generation(request, context):
                await socket.send_json(reply)
            context.outcome = "ok"
    except RequestError as error:
        context.fail(error)
        await socket.send_json({"error": str(error)})
    finally:
        record_request(context, "GET", _SWITCHING_PROTOCOLS)


async def start_generation(request: GenerateMessage, context: RequestContext) -> AsyncIterator[Json]:
    """Start generating, and return the replies to send. An invalid request raises here, before any reply."""
    options = request.sampling_options(max_tokens=request.max_tokens, top_logprobs=_TOP_LOGPROBS)
    prompts = await context.text_prompts([request.prompt])
    generation = await context.generate(prompts, options, keeps_reply=False)
    return _replies(generation, request.include_finish_reason)


async def _replies(generation: Generation, include_finish_reason: bool) -> AsyncIterator[Json]:
    done: Json = {"status": "done"}
    async for update in generation.updates():
        text = "".join(piece.text for piece in update.pieces)
        if update.scored:
            probability = math.exp(update.scored.token.logprob)
            yield {"content": text, "probability": probability, "logprobs": top_probabilities(update.scored)}
        elif text:
            yield {"content": text, "logprobs": []}
        if update.ending and include_finish_reason:
            done["finish_reason"] = update.ending.reason
    yield done
