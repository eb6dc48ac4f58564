"""What goes through the proxy: a request for a replica, and the parts of its response."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from modelserver_core.protocol import internal
from modelserver_core.protocol.caller import ANONYMOUS, Caller
from modelserver_core.protocol.errors import RequestError
from modelserver_gateway.auth.token_meter import TokenMeter
from modelserver_gateway.proxy.resume_log import ResumeLog
from modelserver_gateway.routing.catalog import Model
from modelserver_gateway.routing.conversation import Conversation

_UPLOAD_PART_BYTES = 256 * 2**10
_FORWARDED_HEADERS = (
    "host",
    "origin",
    "content-type",
    "anthropic-version",
    "anthropic-beta",
    "user-agent",
    "traceparent",
    "tracestate",
)


class Upload(NamedTuple):
    """A body that is kept in a temporary file."""

    file: IO[bytes]
    size: int

    async def parts(self) -> AsyncIterator[bytes]:
        for offset in range(0, self.size, _UPLOAD_PART_BYTES):
            yield await asyncio.to_thread(os.pread, self.file.fileno(), _UPLOAD_PART_BYTES, offset)


@dataclass
class ProxyRequest:
    """An admitted request, with all that it takes to send it to one replica after another."""

    model: Model
    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    model_keys: Sequence[str]
    caller: Caller = ANONYMOUS
    block_hashes: Sequence[int] = ()
    """The prompt's hashes, on the routes that use the prefix cache."""
    conversation: Conversation | None = None
    """Set for a chat with a model that uses canaries."""
    meter: TokenMeter = field(default_factory=TokenMeter)
    resume_log: ResumeLog = field(default_factory=ResumeLog)
    upload: Upload | None = None
    """It takes the place of `body`."""

    def charge_tokens(self, count: int) -> None:
        """Count more tokens that a replica has reported."""
        self.meter.record_reported(count)


class ReplicaResponse(NamedTuple):
    """A replica's whole response, or the start of its stream."""

    status: int
    headers: Mapping[str, str]
    body: bytes | None
    """None if a stream follows."""


ResponsePart = ReplicaResponse | bytes
"""A response comes as one ReplicaResponse, and then the bytes of its stream if it has one."""


def forwarded_headers(client_headers: Mapping[str, str], model_keys: Sequence[str]) -> dict[str, str]:
    """Return the headers for a replica: a few of the client's, and up to two model keys."""
    headers = {name: client_headers[name] for name in _FORWARDED_HEADERS if name in client_headers}
    if model_keys:
        headers["authorization"] = f"Bearer {model_keys[0]}"
    if len(model_keys) > 1:
        headers["x-api-key"] = model_keys[1]
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise RequestError("A header holds something other than printable ASCII.")
    return headers


def caller_headers(caller: Caller) -> dict[str, str]:
    """Return the headers that describe a caller to a replica. Those that would say nothing are left out."""
    headers = {internal.CALLER_HEADER: caller.id}
    if caller.priority:
        headers[internal.PRIORITY_HEADER] = str(caller.priority)
    if caller.cache_scope:
        headers[internal.CACHE_SCOPE_HEADER] = caller.cache_scope
    return headers
