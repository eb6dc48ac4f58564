"""Sends a request to one replica and reads its response. `failover.py` decides what to do if that fails."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

import aiohttp

from modelserver_core.protocol import internal
from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.frames import stream_type_for_path
from modelserver_core.protocol.timeouts import STREAM_SILENCE_SECONDS
from modelserver_gateway.proxy.freeze_detector import FreezeDetector
from modelserver_gateway.proxy.memory_budget import Reservation
from modelserver_gateway.proxy.messages import ProxyRequest, ReplicaResponse, ResponsePart
from modelserver_gateway.routing.load_balancer import Replica
from modelserver_gateway.routing.prefix_index import encode_hashes
from modelserver_gateway.routing.traffic_split import append_key


class ReplicaGaveUpError(Exception):
    """The replica has abandoned a request that another replica could finish. The message is the replica's, if any."""


async def send_to_replica(
    session: aiohttp.ClientSession,
    freeze_detector: FreezeDetector,
    replica: Replica,
    request: ProxyRequest,
    memory: Reservation,
) -> AsyncGenerator[ResponsePart]:
    """Yield the replica's response. A stream that another replica began is resumed where it broke off."""
    resume_log = request.resume_log
    resume_log.discard_partial_frame()
    envelope = resume_log.envelope()
    async with contextlib.AsyncExitStack() as stack:
        async with freeze_detector.timeout_if_frozen(replica):
            response = await stack.enter_async_context(
                session.request(
                    request.method,
                    replica.url + request.path,
                    data=request.upload.parts() if request.upload else envelope + request.body,
                    headers=_request_headers(request, envelope),
                    allow_redirects=False,
                )
            )
            is_stream = response.status == 200 and response.content_type == stream_type_for_path(request.path)
            body = None if is_stream else await _read_body(response, request, memory)
        yield ReplicaResponse(response.status, response.headers, body)
        if not is_stream:
            return

        if internal.RESUMABLE_HEADER not in response.headers:
            while data := await _read_stream(response):
                resume_log.record_unresumable_data()
                yield data
            return

        while not resume_log.has_ended:
            data = await _read_stream(response)
            if not data:
                raise ReplicaGaveUpError
            if frames := _record(data, request, memory):
                yield frames


def _request_headers(request: ProxyRequest, envelope: bytes) -> dict[str, str]:
    headers = {**request.headers, internal.TOKEN_HEADER: request.model.facts.peer_token}
    prefix = encode_hashes(request.block_hashes)
    if request.conversation:
        prefix = append_key(prefix, request.conversation.key)
    if prefix:
        headers[internal.PREFIX_HEADER] = prefix
    if request.upload:
        headers["content-length"] = str(request.upload.size)
    if envelope:
        headers[internal.RESUME_HEADER] = str(len(envelope))
    return headers


async def _read_body(response: aiohttp.ClientResponse, request: ProxyRequest, memory: Reservation) -> bytes:
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        memory.resize(len(request.body) + len(body))
    return bytes(body)


async def _read_stream(response: aiohttp.ClientResponse) -> bytes:
    """Return the next bytes of a stream, or none at its end. Raises TimeoutError if the replica has gone silent."""
    async with asyncio.timeout(STREAM_SILENCE_SECONDS):
        return await response.content.readany()


def _record(data: bytes, request: ProxyRequest, memory: Reservation) -> bytes:
    """Feed the resume log, account for the tokens and the memory, and return the frames that are now complete."""
    resume_log = request.resume_log
    tokens_before = resume_log.tokens
    frames = resume_log.feed(data)
    request.charge_tokens(resume_log.tokens - tokens_before)
    try:
        memory.resize(len(request.body) + resume_log.size)
    except RequestError:
        # An answer that cannot be resumed is better than none.
        resume_log.drop_history()
        memory.resize(len(request.body) + resume_log.size)
    return frames
