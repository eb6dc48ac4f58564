"""Listens on the gateway's port and on each model's wake port, and drains open requests when it is told to stop."""

import asyncio
import logging
import signal
import socket

from aiohttp import web

from modelserver_core.listener import BACKLOG, open_listener
from modelserver_gateway.gateway import Gateway
from modelserver_gateway.http.connections import Connection, Connections
from modelserver_gateway.http.routes import RequestHandler
from modelserver_gateway.http.wake_port import WakePort

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.05
_CLOSE_CONNECTIONS_SECONDS = 2


class Server:
    """The HTTP server of a gateway."""

    def __init__(self, gateway: Gateway, wake_host: str = "") -> None:
        """`wake_host` is the address on which the wake ports are opened. Empty stands for every address."""
        self._gateway = gateway
        self._wake_host = wake_host
        self._http = web.Server(self._handle, handler_cancellation=True)
        self._connections = Connections()
        self._main_port = 0
        self._listeners: dict[int, asyncio.Server] = {}
        self._open_requests = 0

    async def run(
        self, listener: socket.socket, stop: asyncio.Event, lame_duck_seconds: float, drain_seconds: float
    ) -> None:
        """Serve until `stop` is set, accept connections for `lame_duck_seconds` more, and then drain."""
        loop = asyncio.get_running_loop()
        self._main_port = listener.getsockname()[1]
        self._listeners[self._main_port] = await loop.create_server(self._connect, sock=listener, backlog=BACKLOG)
        wake_ports_task = asyncio.create_task(self._keep_wake_ports_open())
        await stop.wait()

        # New connections still come until every node has heard that this pod is going.
        self._gateway.stopping.set()
        await asyncio.sleep(lame_duck_seconds)
        wake_ports_task.cancel()
        for server in self._listeners.values():
            server.close()

        await self._drain(drain_seconds)
        self._http.pre_shutdown()
        await self._http.shutdown(_CLOSE_CONNECTIONS_SECONDS)
        await self._gateway.close()

    async def _drain(self, seconds: float) -> None:
        """Wait for the open requests, and end with an error those that take longer than `seconds`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while self._open_requests and loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._gateway.abort_open_requests()
        await asyncio.sleep(_DRAIN_POLL_SECONDS)  # Lets them write the error.

    def _connect(self) -> Connection:
        return Connection(self._http, self._connections)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        port = request.get_extra_info("sockname", ("", 0))[1]
        wake_port = None if port == self._main_port else WakePort(port, self._gateway.catalog.by_wake_port.get(port))
        connection = Connection.of(request)
        connection.is_serving = True
        self._open_requests += 1
        try:
            response = await RequestHandler(self._gateway, request, wake_port).handle()
        finally:
            self._open_requests -= 1
            connection.is_serving = False
        connection.end_request(request, response)
        return response

    async def _keep_wake_ports_open(self) -> None:
        """Listen on exactly the wake ports that the catalog's models have."""
        catalog = self._gateway.catalog
        changed: asyncio.Queue[int] = asyncio.Queue()
        catalog.on_wake_port_change = changed.put_nowait
        for port in catalog.by_wake_port:
            changed.put_nowait(port)
        while True:
            port = await changed.get()
            if port in catalog.by_wake_port and port not in self._listeners:
                await self._open_wake_port(port)
            elif port not in catalog.by_wake_port and port in self._listeners:
                self._listeners.pop(port).close()
            self._connections.listener_count = len(self._listeners)

    async def _open_wake_port(self, port: int) -> None:
        try:
            # asyncio would open one socket for IPv4 and another for IPv6, and a large fleet has thousands of ports.
            listener = open_listener(self._wake_host, port)
            self._listeners[port] = await asyncio.get_running_loop().create_server(self._connect, sock=listener)
        except OSError as error:
            log.error("Cannot listen on port %d, so its model's Service cannot wake it: %s", port, error)


def stop_event() -> asyncio.Event:
    """Return an event that SIGTERM or SIGINT sets."""
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    return stop
