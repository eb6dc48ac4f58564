"""uvicorn's protocols, made to drop a client that has stopped reading."""

import asyncio
from typing import TypeVar

P = TypeVar("P", bound=asyncio.Protocol)


def dropping_stalled(protocol: type[P], seconds: float) -> type[P]:
    """Closing would wait for the unread bytes for ever, so the connection is aborted."""

    class Dropping(protocol):  # type: ignore[valid-type, misc]
        _deadline: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._deadline = asyncio.get_running_loop().call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._deadline:
                self._deadline.cancel()

    return Dropping
