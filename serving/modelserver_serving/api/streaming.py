"""Sends a reply as a stream, with heartbeats and, for the gateway, the checkpoints that failover needs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from modelserver_core.protocol.errors import ReplicaError, RequestError
from modelserver_core.protocol.frames import heartbeat_for_path, stream_type_for_path
from modelserver_core.protocol.internal import RESUMABLE_HEADER, Checkpoint, CheckpointKind
from modelserver_core.protocol.timeouts import HEARTBEAT_SECONDS
from modelserver_serving.api.body import send_in_parts
from modelserver_serving.api.request_context import RequestContext, context_of

_HEADERS = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]


def data_frame(value: object) -> bytes:
    """Return an unnamed event that holds `value` as JSON."""
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def event_frame(value: Mapping[str, object]) -> bytes:
    """Return an event that holds `value` as JSON and is named for its `type`."""
    return f"event: {value['type']}\n".encode() + data_frame(value)


class EventStream(Response):
    """A streamed response. If `frames` fails, it ends with `error_frame`, as clients take a clean end for success."""

    def __init__(self, frames: AsyncIterator[bytes], error_frame: Callable[[RequestError], bytes]) -> None:
        self.background = None
        self._frames = frames
        self._error_frame = error_frame

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        writer = _StreamWriter(context, send)
        await writer.start()
        error = await self._write_frames(writer, context)
        if error is None:
            await writer.end()
            return
        context.fail(error)
        can_fail_over = context.sender.is_peer and context.model.can_resume and isinstance(error, ReplicaError)
        if can_fail_over:
            await writer.break_off()
        else:
            await writer.end(self._error_frame(error))

    async def _write_frames(self, writer: "_StreamWriter", context: RequestContext) -> RequestError | None:
        """Write all frames, and return the error that stopped them, if one did."""
        heartbeats = asyncio.create_task(writer.send_heartbeats())
        try:
            async for frame in self._frames:
                if frame:
                    await writer.write_frame(frame)
        except RequestError as error:
            return error
        except Exception:
            return context.report_unexpected_error()
        finally:
            heartbeats.cancel()
        return None


class _StreamWriter:
    """Writes the parts of one stream. For the gateway, it puts a checkpoint before each."""

    def __init__(self, context: RequestContext, send: Send) -> None:
        self._context = context
        self._resume_state = context.resume_state
        self._send = send
        self._writing = asyncio.Lock()
        """Keeps a heartbeat out of the middle of a large frame."""
        self._is_quiet = True

    async def start(self) -> None:
        content_type = f"{stream_type_for_path(self._context.path)}; charset=utf-8"
        headers = [(b"content-type", content_type.encode()), *_HEADERS]
        if self._resume_state is None:
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            return
        headers.append((RESUMABLE_HEADER.encode(), b"1"))
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        seed = msgspec.json.encode(self._context.response_identity) if self._context.model.can_resume else b""
        await self._write("open", b"", seed)

    async def write_frame(self, frame: bytes) -> None:
        engine_events = b""
        if self._resume_state is not None:
            # A resumed reply is replayed from its start, and the client already has the first frames.
            if self._resume_state.delivered > 0:
                self._resume_state.delivered -= 1
                return
            engine_events = self._resume_state.take()
        self._is_quiet = False
        await self._write("frame", frame, engine_events)

    async def send_heartbeats(self) -> None:
        """Send a heartbeat after each period without a frame, until cancelled."""
        while True:
            self._is_quiet = True
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._is_quiet:
                await self._write("ping", heartbeat_for_path(self._context.path))

    async def end(self, last_frame: bytes = b"") -> None:
        await self._write("end", last_frame)

    async def break_off(self) -> None:
        """End the response with no `end` checkpoint, which makes the gateway fail over to another replica."""
        await self._send({"type": "http.response.body"})

    async def _write(self, kind: CheckpointKind, part: bytes, payload: bytes = b"") -> None:
        body = part
        if self._resume_state is not None:
            body = bytes(Checkpoint(kind, len(part), self._context.usage.total_tokens, payload)) + part
        async with self._writing:
            await send_in_parts(self._send, body, more_body=kind != "end")
