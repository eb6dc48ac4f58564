"""Bounds what clients' connections cost: their number, and the bytes that wait in their buffers.

The memory budget counts a request once a handler has it. This counts what comes before and after: headers and
WebSocket messages that are still arriving, and what piles up behind a client that does not read.
"""

import asyncio
import contextlib
import resource
from typing import cast

from aiohttp import web

from modelserver_core.names import WAKE_PORTS
from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.timeouts import SERVER_KEEP_ALIVE_SECONDS
from modelserver_core.request_memory import MemoryLedger, MemoryLimits
from modelserver_gateway.auth.callers import Client

MAX_CONNECTIONS = 8192
BUFFER_LIMITS = MemoryLimits(total=128 * 2**20, share=48 * 2**20, reserve=16 * 2**20, small_request=64 * 2**10)
_BLOCKED_WRITE_BYTES = 2**20
"""About what the buffers from a replica and to a client hold while that client does not read."""
_MAX_LEFTOVER_BYTES = 64 * 2**10
"""More than a request's headers. Bytes beyond it that no handler has taken are further, pipelined requests."""
_FILES_PER_CONNECTION = 2
"""Its own socket, and one to a replica."""
_SPARE_FILES_SHARE = 8
"""One file in this many is left for the probes, the watches, uploads and idle connections to replicas."""


class Connections:
    """All open connections, by caller. When there are too many, the caller that has the most loses one."""

    def __init__(self) -> None:
        self.buffers = MemoryLedger(BUFFER_LIMITS)
        self.listener_count = 0
        """The listening sockets, which count against the same limit of open files."""
        self._file_limit = _raise_open_file_limit()
        self._count = 0
        # The inner dictionaries are sets that keep their order.
        self._by_caller: dict[str, dict[Connection, None]] = {}

    @property
    def max_count(self) -> int:
        free_files = self._file_limit - self.listener_count
        usable_files = free_files - free_files // _SPARE_FILES_SHARE
        return max(1, min(MAX_CONNECTIONS, usable_files // _FILES_PER_CONNECTION))

    def add(self, connection: "Connection") -> None:
        self._by_caller.setdefault(connection.caller_id, {})[connection] = None
        self._count += 1
        if self._count > self.max_count:
            self._pick_to_close().abort()

    def discard(self, connection: "Connection") -> None:
        connections = self._by_caller.get(connection.caller_id, {})
        if connection not in connections:
            return
        del connections[connection]
        self._count -= 1
        if not connections:
            del self._by_caller[connection.caller_id]

    def _pick_to_close(self) -> "Connection":
        """Pick the greediest caller's oldest idle connection, or else its newest."""
        connections = max(self._by_caller.values(), key=len)
        for connection in connections:
            if not connection.is_serving:
                return connection
        return next(reversed(connections))


class Connection(web.RequestHandler):
    """aiohttp's protocol for one connection, which also counts its buffers. It is dropped if they do not fit."""

    def __init__(self, server: web.Server, connections: Connections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # aiohttp documents None, though its annotation lacks it.
            keepalive_timeout=SERVER_KEEP_ALIVE_SECONDS,
            auto_decompress=False,
        )
        self.caller_id = ""
        """Its address at first, and then the key of its latest request. Behind a proxy, all have one address."""
        self.is_serving = False
        self._connections = connections
        self._buffered = connections.buffers.reservation(self.caller_id)
        self._unread_bytes = 0
        self._is_write_blocked = False
        self._is_discarding = False
        self._is_open = False

    @classmethod
    def of(cls, request: web.BaseRequest) -> "Connection":
        return cast(Connection, request.protocol)

    def assign_to(self, client: Client) -> None:
        """Count this connection and its buffers as that client's."""
        if client.identity == self.caller_id or not self._is_open:
            return
        self._release()
        self.caller_id = client.identity
        self._buffered = self._connections.buffers.reservation(self.caller_id)
        self._connections.add(self)
        self._count_buffers()

    def mark_read(self, size: int) -> None:
        """Stop counting bytes that a handler has taken, and now counts itself."""
        self._unread_bytes = max(0, self._unread_bytes - size)
        self._count_buffers()

    def end_request(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        """Stop counting a request's headers. A connection that holds more than those is closed after the response."""
        if not request.content.is_eof():
            # aiohttp discards the rest of the body, so that the client gets as far as reading its error.
            self._is_discarding = True
            response.force_close()
        elif self._unread_bytes > _MAX_LEFTOVER_BYTES:
            response.force_close()
        else:
            self.mark_read(self._unread_bytes)

    def abort(self) -> None:
        """Drop the connection without sending what is buffered."""
        self._is_open = False
        self._release()
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._is_open = True
        address, *_ = transport.get_extra_info("peername") or [""]
        self.assign_to(Client(address))

    def connection_lost(self, exc: BaseException | None) -> None:
        self._is_open = False
        self._release()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_discarding:
            self._unread_bytes += len(data)
            self._count_buffers()
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_write_blocked = True
        self._count_buffers()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_write_blocked = False
        self._count_buffers()

    def _count_buffers(self) -> None:
        if not self._is_open:
            return
        unsent_bytes = _BLOCKED_WRITE_BYTES if self._is_write_blocked else 0
        try:
            self._buffered.resize(self._unread_bytes + unsent_bytes)
        except RequestError:
            self.abort()

    def _release(self) -> None:
        self._buffered.resize(0)
        self._connections.discard(self)


def _raise_open_file_limit() -> int:
    """Allow enough open files for MAX_CONNECTIONS and all wake ports if the system does, and return the limit.

    It often starts at 1024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS * _FILES_PER_CONNECTION + len(WAKE_PORTS)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        return wanted
    return soft
