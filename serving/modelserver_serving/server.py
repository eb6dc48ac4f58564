"""Runs the HTTP server and the engine's supervisor side by side."""

import asyncio
import gc
import logging
import socket
from concurrent.futures import Future
from typing import TYPE_CHECKING

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from modelserver_core import peers
from modelserver_core.access import is_loopback
from modelserver_core.errors import MAX_BODY_BYTES
from modelserver_core.resource import ModelServer
from modelserver_core.status import Failure
from modelserver_serving.api.app import create_app
from modelserver_serving.api.connections import dropping_stalled
from modelserver_serving.api.keys import Keys
from modelserver_serving.chat.model import ServedModel
from modelserver_serving.engine.child import Child, Launcher
from modelserver_serving.engine.supervisor import OUT_OF_MEMORY, Supervisor
from modelserver_serving.logs import Recent

if TYPE_CHECKING:
    from modelserver_serving.startup import Hosting

log = logging.getLogger(__name__)

# Longer than the 60 s after which common proxies close theirs, so that they are the side that closes.
KEEP_ALIVE_SECONDS = 75
# A pod that is told to stop still gets new connections until every node has heard of it.
_LAME_DUCK_SECONDS = 3


class _Server(uvicorn.Server):
    def __init__(self, model: ServedModel, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._model = model

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Answers that outlast the drain end with an error, just before uvicorn would cut them off."""
        asyncio.get_running_loop().call_later(self._model.spec.rollout.drain_seconds, self._end_answers)
        await super().shutdown(sockets)

    def _end_answers(self) -> None:
        if self._model.engine:
            self._model.engine.fail_all("The server is stopping, and this answer did not finish in time.")


def run_server(
    resource: ModelServer,
    hosting: "Hosting",
    recent: Recent,
    started: Future[tuple[Launcher, Child]],
) -> None:
    model, listener = ServedModel(resource), hosting.listener
    host, port = listener.getsockname()[:2]
    keys = Keys(hosting.keys) if hosting.keys else None
    stall_seconds = resource.spec.limits.stream_idle_seconds
    server = _Server(
        model,
        uvicorn.Config(
            create_app(model, recent, keys, loopback_only=is_loopback(host) and not hosting.behind_gateway),
            http=dropping_stalled(HttpToolsProtocol, stall_seconds),
            ws=dropping_stalled(WebSocketsSansIOProtocol, stall_seconds),
            ws_max_size=MAX_BODY_BYTES,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=_LAME_DUCK_SECONDS if hosting.in_pod else 0,
            timeout_graceful_shutdown=resource.spec.rollout.drain_seconds + 2,
        ),
    )

    async def run_model() -> None:
        try:
            launcher, child = await asyncio.wrap_future(started)
            await model.run(Supervisor(launcher), child)
            assert model.problem is not None
            hosting.on_failure(model.problem)
        finally:
            # A pod that has served stays up with /livez failing, and the kubelet restarts it.
            if not (hosting.in_pod and model.ready.is_set()):
                server.config.timeout_lame_duck, server.should_exit = 0, True

    async def ask_for_memory() -> None:
        """Where the kernel kills only the engine, the operator hears of it through our exit, at a quiet moment."""
        await model.ready.wait()
        assert model.engine is not None
        await model.engine.ran_out_of_memory.wait()
        while not model.engine.is_idle:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        server.should_exit = True

    async def announce(address: str) -> None:
        level = logging.DEBUG if hosting.behind_gateway else logging.INFO
        log.log(level, "Listening on %s, and loading %s", address, model.name)
        await model.ready.wait()
        gc.freeze()
        info = model.info()
        log.log(
            level,
            "Serving %s at %s/v1 (%s on %s, %d threads, context of %d tokens, %d at once)",
            *(
                model.name,
                address,
                info.backend,
                info.device,
                info.threads,
                info.context_length,
                info.concurrency,
            ),
        )

    async def run() -> None:
        tasks = [asyncio.create_task(run_model()), asyncio.create_task(announce(peers.url(host, port)))]
        if hosting.in_pod:
            tasks.append(asyncio.create_task(ask_for_memory()))
        await server.serve([listener])
        if tasks[0].done():
            tasks[0].result()

    uvloop.run(run())
    is_short = hosting.in_pod and model.engine and model.engine.ran_out_of_memory.is_set()
    if problem := OUT_OF_MEMORY if is_short else model.problem:
        raise Failure(problem.reason, problem.message)
