"""Reads and parses a request's body within the request's memory, and sends a JSON reply in the same way."""

import asyncio
import io

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from modelserver_core.protocol import internal
from modelserver_core.protocol.errors import MAX_BODY_BYTES, RequestError, too_large
from modelserver_core.protocol.timeouts import CLIENT_STALL_SECONDS
from modelserver_serving.api import memory_costs
from modelserver_serving.api.parsing import RequestT, check_punctuation, parse_request
from modelserver_serving.api.request_context import RequestContext

_MAX_ENVELOPE_LENGTH_DIGITS = 9
_REPLY_PART_BYTES = 64 * 1024


async def read_json_body(request: Request, context: RequestContext) -> bytes:
    """Return the JSON of a POST. After a failover a resume envelope comes before it, which goes into `context`."""
    envelope_length = request.headers.get(internal.RESUME_HEADER)
    if envelope_length is None:
        return await _read(request, context, MAX_BODY_BYTES)
    is_valid_length = envelope_length.isdecimal() and len(envelope_length) <= _MAX_ENVELOPE_LENGTH_DIGITS
    resume_state = context.resume_state
    if resume_state is None or not context.sender.has_credential or not is_valid_length:
        raise internal.resume_forbidden()
    both = await _read(request, context, MAX_BODY_BYTES + internal.MAX_ENVELOPE_BYTES)
    envelope, body = both[: int(envelope_length)], both[int(envelope_length) :]
    del both
    await context.begin_preparing(len(envelope))
    context.memory.hold("envelope", await context.compute(lambda: memory_costs.envelope_cost(envelope)))
    revision = context.app.model.resume_fingerprint
    context.response_identity = await context.compute(lambda: resume_state.resume(envelope, revision))
    context.is_resumed = True
    return body


async def _read(request: Request, context: RequestContext, max_bytes: int) -> bytes:
    """Read a body. Only what has arrived is counted, so a length that is merely announced takes nothing from others."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large()
    body = io.BytesIO()  # Unlike a bytearray, it turns into bytes without a copy.
    try:
        async with asyncio.timeout(CLIENT_STALL_SECONDS):
            async for part in request.stream():
                if body.tell() + len(part) > max_bytes:
                    raise too_large()
                context.memory.add("upload", len(part))
                body.write(part)
    except TimeoutError:
        message = f"The request's body did not arrive within {CLIENT_STALL_SECONDS} seconds."
        raise RequestError(message, "request_timeout", 408) from None
    return body.getvalue()


async def parse_body(body: bytes, schema: type[RequestT], context: RequestContext) -> RequestT:
    """Parse a body, once there is memory for what it turns into. The caller must then let go of `body`."""
    await context.begin_preparing(len(body))
    await context.compute(lambda: check_punctuation(body, "The request"))
    cost = context.body_cost = await context.compute(lambda: memory_costs.body_cost(body))
    context.memory.hold("parsed", cost.parsed)
    context.memory.hold("preparing", cost.parsing)
    parsed = await context.compute(lambda: parse_request(body, schema))
    context.memory.hold("upload", 0)
    context.memory.hold("preparing", 0)
    return parsed


async def send_in_parts(send: Send, body: bytes, more_body: bool) -> None:
    """Send part of a response no faster than the client reads it.

    Sent whole, it would be copied to the connection's buffer, and stay there when its request no longer counts it.
    """
    start = 0
    while len(body) - start > _REPLY_PART_BYTES:
        await send({"type": "http.response.body", "body": body[start : start + _REPLY_PART_BYTES], "more_body": True})
        start += _REPLY_PART_BYTES
    await send({"type": "http.response.body", "body": body[start:], "more_body": more_body})


class JsonReply(Response):
    """An unstreamed reply of any size."""

    media_type = "application/json"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send_in_parts(send, bytes(self.body), more_body=False)
