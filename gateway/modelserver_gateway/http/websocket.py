"""Serves `/ws/generate`. Each message becomes an HTTP request, so it is routed, limited and resumed like any other."""

import asyncio
import contextlib

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from modelserver_core.protocol.access import KEY_SUBPROTOCOL
from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.routes import Route
from modelserver_core.protocol.timeouts import CLIENT_STALL_SECONDS
from modelserver_gateway.auth.callers import Client
from modelserver_gateway.gateway import Gateway
from modelserver_gateway.http.connections import Connection
from modelserver_gateway.http.replica_headers import client_headers, client_status
from modelserver_gateway.http.wake_port import WakePort, WakePortClosedError
from modelserver_gateway.proxy.memory_budget import Reservation
from modelserver_gateway.proxy.messages import ProxyRequest
from modelserver_gateway.routing.catalog import Model
from modelserver_gateway.routing.request_fields import RequestFields
from modelserver_gateway.usage import UsageRecord

# Far less than a body may be, since a socket holds a few messages at once.
MAX_MESSAGE_BYTES = 2 * 2**20
_MAX_QUEUED_MESSAGES = 2
_MAX_FRAME_HEADER_BYTES = 14


class WebSocketHandler:
    """Answers the messages of one WebSocket, one after another."""

    def __init__(
        self, gateway: Gateway, request: web.BaseRequest, model: Model | None, wake_port: WakePort | None
    ) -> None:
        """`model` is the one that the path or the wake port names. Without it, each message names its own.

        Raises RequestError if the request is no WebSocket handshake.
        """
        self._gateway = gateway
        self._request = request
        self._model = model
        self._wake_port = wake_port
        self._close_code = WSCloseCode.OK
        self._socket = web.WebSocketResponse(
            protocols=[KEY_SUBPROTOCOL], max_msg_size=MAX_MESSAGE_BYTES, compress=False
        )
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue(maxsize=_MAX_QUEUED_MESSAGES)
        if not self._socket.can_prepare(request):
            raise RequestError("This route is a WebSocket.", "unknown_route", 426)

    async def handle(self) -> web.StreamResponse:
        """Serve until the client leaves or stalls, or until the gateway stops and all messages are answered."""
        await self._socket.prepare(self._request)

        tasks = [
            asyncio.create_task(self._answer_messages()),
            asyncio.create_task(self._read_messages()),
            asyncio.create_task(self._wait_until_drained()),
        ]
        try:
            finished, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(TimeoutError, ConnectionError):  # The client has stopped reading, or has left.
                finished.pop().result()
        finally:
            for task in tasks:
                task.cancel()
        code = WSCloseCode.SERVICE_RESTART if self._gateway.stopping.is_set() else self._close_code
        await self._socket.close(code=code)
        return self._socket

    async def _read_messages(self) -> None:
        """Queue the client's messages. This goes on during an answer, to notice at once if the client leaves."""
        async for message in self._socket:
            if message.type == WSMsgType.TEXT:
                await self._inbox.put(message.data.encode())
            elif message.type == WSMsgType.BINARY:
                await self._inbox.put(message.data)
            del message  # Or it would stay in memory, uncounted, until the next one comes.

    async def _wait_until_drained(self) -> None:
        await self._gateway.stopping.wait()
        await self._inbox.join()

    async def _answer_messages(self) -> None:
        """Answer for as long as the socket may be used. A wake port's may not once its model is awake."""
        while self._close_code == WSCloseCode.OK:
            await self._answer_or_refuse(await self._inbox.get())
            self._inbox.task_done()

    async def _answer_or_refuse(self, message: bytes) -> None:
        Connection.of(self._request).mark_read(len(message) + _MAX_FRAME_HEADER_BYTES)
        record = UsageRecord(Client(self._request.remote or ""), Route.GENERATE_WEBSOCKET.path)
        record.span = self._gateway.tracing.start_request(str(Route.GENERATE_WEBSOCKET), self._request.headers)
        try:
            await self._answer(message, record)
        except RequestError as error:
            record.record_error(error)
            if isinstance(error, WakePortClosedError):
                self._close_code = WSCloseCode.SERVICE_RESTART
            await self._send_error(str(error))
        finally:
            self._gateway.report_usage(record)

    async def _answer(self, message: bytes, record: UsageRecord) -> None:
        request = self._admit(message, record)
        with Reservation(self._gateway.memory_budget, record.client.identity) as memory:
            memory.resize(len(message))
            async with self._gateway.proxy(request, memory, record) as parts:
                async for part in parts:
                    if isinstance(part, bytes):
                        await self._send_events(part)
                        continue
                    record.status = client_status(part)
                    record.request_id = client_headers(part).get("x-request-id", record.request_id)
                    if part.body is not None:
                        await self._send_error(_error_message(part.status, part.body))

    def _admit(self, message: bytes, record: UsageRecord) -> ProxyRequest:
        """Check a message as a request of its own: since the socket opened, a key may have gone or a model woken."""
        admission = self._gateway.admission
        headers = self._request.headers
        if self._wake_port:
            record.model = self._wake_port.model()
            fields = RequestFields.parse(message)
        else:
            record.client = Client(record.client.address, admission.authenticate(headers))
            fields = RequestFields.parse(message)
            fields.model = fields.model or self._request.query.get("model")
            record.model = admission.find_model(
                self._model.facts.id if self._model else fields.model, record.client.holder
            )
        return self._gateway.admit(record.model, record.client, headers, Route.GENERATE_STREAM.path, message, fields)

    async def _send_events(self, frames: bytes) -> None:
        """Send the data of each server-sent event as one message."""
        for line in frames.split(b"\n"):
            if line.startswith(b"data: "):
                async with asyncio.timeout(CLIENT_STALL_SECONDS):
                    await self._socket.send_frame(line.removeprefix(b"data: "), WSMsgType.TEXT)

    async def _send_error(self, message: str) -> None:
        async with asyncio.timeout(CLIENT_STALL_SECONDS):
            await self._socket.send_json({"error": message})


def _error_message(status: int, body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"The replica answered with status {status}."
