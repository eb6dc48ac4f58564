"""Proxies an HTTP request, and writes the replica's response or stream to the client."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from modelserver_core.protocol.errors import RequestError, is_ollama_path
from modelserver_core.protocol.frames import error_frame_for_path, stream_type_for_path
from modelserver_core.protocol.timeouts import CLIENT_STALL_SECONDS
from modelserver_gateway.gateway import Gateway
from modelserver_gateway.http.connections import Connection
from modelserver_gateway.http.replica_headers import client_headers, client_status
from modelserver_gateway.proxy.memory_budget import Reservation
from modelserver_gateway.proxy.messages import ProxyRequest
from modelserver_gateway.usage import UsageRecord

_WRITE_BYTES = 64 * 2**10


async def forward(
    gateway: Gateway,
    client: web.BaseRequest,
    request: ProxyRequest,
    memory: Reservation,
    record: UsageRecord,
    before_sending: Callable[[web.StreamResponse], None],
) -> web.StreamResponse:
    """Return a response that has been sent, or a small one that is still to be sent.

    `before_sending` gets a response just before its headers go out. An error before that is raised as RequestError,
    and an error after it becomes the stream's last frame.
    """
    response = web.StreamResponse()
    whole_body = None
    try:
        try:
            async with gateway.proxy(request, memory, record) as parts:
                async for part in parts:
                    if isinstance(part, bytes):
                        await _write(response, part)
                        continue
                    response.set_status(client_status(part))
                    response.headers.update(client_headers(part, stream_type_for_path(request.path)))
                    whole_body = part.body
                    if whole_body is None:
                        before_sending(response)
                        await response.prepare(client)
        except RequestError as error:
            if not response.prepared:
                raise
            record.record_error(error)
            await _end_with_error(response, request, error)

        if whole_body is None:
            return response
        if len(whole_body) <= _WRITE_BYTES:
            return web.Response(body=whole_body, status=response.status, headers=response.headers)
        # Sent from here, so that it counts against the budget for as long as the client takes to read it.
        response.content_length = len(whole_body)
        before_sending(response)
        await response.prepare(client)
        await _write(response, whole_body)
    except (TimeoutError, ConnectionError):  # The client has stopped reading, or has left.
        record.outcome = "client_left"
        Connection.of(client).abort()
    return response


async def _write(response: web.StreamResponse, data: bytes) -> None:
    """Write in pieces, so that the socket's buffer holds no second copy. Raises TimeoutError if the client stalls."""
    for start in range(0, len(data), _WRITE_BYTES):
        async with asyncio.timeout(CLIENT_STALL_SECONDS):
            await response.write(data[start : start + _WRITE_BYTES])


async def _end_with_error(stream: web.StreamResponse, request: ProxyRequest, error: RequestError) -> None:
    request.model.streams_cut += 1
    request_id = stream.headers.get("x-request-id", "")
    frame = error_frame_for_path(error, request.path, request_id, request.resume_log.sse_events)
    if not request.resume_log.identity and not is_ollama_path(request.path):
        # A stream without checkpoints may have broken off inside an event. Ollama's always have them.
        frame = b"\n\n" + frame
    await _write(stream, frame)
