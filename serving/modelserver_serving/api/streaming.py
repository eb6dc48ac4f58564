"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from modelserver_serving.chat.request import Refusal

HEARTBEAT_SECONDS = 5.0
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


def data(value: object) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


def event(value: Mapping[str, object]) -> bytes:
    return f"event: {value['type']}\n".encode() + data(value)


class EventStream(Response):
    def __init__(self, frames: AsyncIterator[bytes], on_failure: Callable[[Refusal], bytes]) -> None:
        """A stream that fails ends with `on_failure`'s frame, since clients take a clean end for success."""
        self.background = None
        self._frames = frames
        self._on_failure = on_failure
        self._is_quiet = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        heartbeat, last = asyncio.create_task(self._beat(send)), b""
        try:
            async for frame in self._frames:
                if frame:
                    self._is_quiet = False
                    await send({"type": "http.response.body", "body": frame, "more_body": True})
        except Refusal as refusal:
            scope["exchange"].outcome, last = refusal.code, self._on_failure(refusal)
        except Exception:
            failure = scope["exchange"].unexpected_failure()
            scope["exchange"].outcome, last = failure.code, self._on_failure(failure)
        finally:
            heartbeat.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _beat(self, send: Send) -> None:
        """Keeps proxies from closing a stream that waits its turn or reads a long prompt."""
        while True:
            self._is_quiet = True
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._is_quiet:
                await send({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})
