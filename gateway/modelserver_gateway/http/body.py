"""Reads a request's body within limits on its size, its speed and the gateway's memory or disk."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator

from aiohttp import web

from modelserver_core import request_memory
from modelserver_core.protocol.errors import MAX_BODY_BYTES, RequestError, too_large
from modelserver_core.protocol.timeouts import CLIENT_STALL_SECONDS
from modelserver_core.uploads import FormReader, no_room_for_upload, receive_upload
from modelserver_gateway.http.connections import Connection
from modelserver_gateway.proxy.memory_budget import Reservation
from modelserver_gateway.proxy.messages import Upload

# The minimum rate: each step of this many bytes, or the rest of the body, must come within this time.
STEP_BYTES = 64 * 2**10
STEP_SECONDS = 10


async def read_body(request: web.BaseRequest, memory: Reservation) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large()
    _ask_for_body(request)
    try:
        async with asyncio.timeout(CLIENT_STALL_SECONDS):
            return await _read_steps(request, memory)
    except TimeoutError:
        message = (
            f"The request came too slowly: a body has {CLIENT_STALL_SECONDS} s in all, "
            f"and {STEP_SECONDS} s for each {STEP_BYTES // 2**10} KiB."
        )
        raise RequestError(message, "request_timeout", 408) from None


@contextlib.asynccontextmanager
async def read_upload(request: web.BaseRequest, disk: request_memory.Reservation) -> AsyncIterator[tuple[Upload, str]]:
    """Keep a form in a temporary file during the block, so that a failover can send it again. Gives its `model` too."""
    form = FormReader(request.headers.get("content-type", ""))
    _ask_for_body(request)

    async def parts() -> AsyncIterator[bytes]:
        async for part in request.content.iter_any():
            Connection.of(request).mark_read(len(part))
            yield part

    def write(part: bytes) -> None:
        form.feed(part)
        file.write(part)

    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile())
            await receive_upload(parts(), request.content_length or 0, disk, write)
            file.flush()
        except OSError:
            raise no_room_for_upload() from None
        form.finish()
        yield Upload(file, file.tell()), ["", *form.values("model")][-1]


def _ask_for_body(request: web.BaseRequest) -> None:
    # aiohttp's low-level server leaves this to its handler.
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def _read_steps(request: web.BaseRequest, memory: Reservation) -> bytes:
    body = bytearray()
    step_end = STEP_BYTES
    async with asyncio.timeout(STEP_SECONDS) as step_timer:
        async for chunk in request.content.iter_any():
            Connection.of(request).mark_read(len(chunk))
            size = len(body) + len(chunk)
            if size > MAX_BODY_BYTES:
                raise too_large()
            memory.resize(size)
            body += chunk
            if size >= step_end:
                step_end = size + STEP_BYTES
                step_timer.reschedule(asyncio.get_running_loop().time() + STEP_SECONDS)
    return bytes(body)
