"""/ws/generate: a continuation token by token, each with its likeliest alternatives."""

import asyncio
import contextlib
import time

from fastapi import WebSocket, WebSocketDisconnect

from modelserver_serving.api.exchange import Exchange, log_exchange
from modelserver_serving.api.guards import KEY_SUBPROTOCOL
from modelserver_serving.api.inspect.tokens import probabilities
from modelserver_serving.api.openai.fields import Sampled
from modelserver_serving.api.wire import Count, Json, parse
from modelserver_serving.chat.request import Refusal

_ALTERNATIVES = 5


class GenerateMessage(Sampled):
    prompt: str
    max_tokens: Count | None = None


async def generate(socket: WebSocket) -> None:
    """Answers each message in turn, until the client leaves."""
    await socket.accept(KEY_SUBPROTOCOL if KEY_SUBPROTOCOL in socket.scope["subprotocols"] else None)
    inbox: asyncio.Queue[bytes] = asyncio.Queue(maxsize=2)
    answering = asyncio.create_task(_answer_all(socket, inbox))
    answering.add_done_callback(lambda _: inbox.full() and inbox.get_nowait())
    try:
        # Reading goes on during an answer, which is how a departure is noticed while nothing is being sent.
        while not answering.done() and (message := await socket.receive())["type"] == "websocket.receive":
            await inbox.put(message.get("bytes") or (message.get("text") or "").encode())
    finally:
        answering.cancel()
        with contextlib.suppress(asyncio.CancelledError, WebSocketDisconnect):
            await answering


async def _answer_all(socket: WebSocket, inbox: asyncio.Queue[bytes]) -> None:
    while True:
        message = await inbox.get()
        exchange, began = Exchange(socket.scope["exchange"].site), time.perf_counter()
        exchange.outcome = "client_left"
        try:
            async with exchange.cleanup:
                await _answer(socket, await asyncio.to_thread(parse, message, GenerateMessage), exchange)
            exchange.outcome = "ok"
            await socket.send_json({"status": "done"})
        except Refusal as refusal:
            exchange.outcome = refusal.code
            await socket.send_json({"error": str(refusal)})
        finally:
            log_exchange(exchange, socket.scope, 101, time.perf_counter() - began)


async def _answer(socket: WebSocket, request: GenerateMessage, exchange: Exchange) -> None:
    options = request.options(max_tokens=request.max_tokens, top_logprobs=_ALTERNATIVES)
    generation = await exchange.generate(await exchange.model.text_prompts([request.prompt]), options)
    async for update in generation.updates():
        frame: Json = {"content": "".join(piece.text for piece in update.pieces), "logprobs": []}
        if update.scored:
            await socket.send_json(frame | {"logprobs": probabilities(update.scored)})
        elif frame["content"]:
            await socket.send_json(frame)
