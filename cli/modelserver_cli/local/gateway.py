"""The gateway under `run`. It runs in this process, and each replica in a child."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import uvloop

from modelserver_cli.local.first_server import FirstServer, Signal
from modelserver_cli.local.node import Node
from modelserver_cli.local.pages import Pages
from modelserver_cli.local.run_options import RunOptions
from modelserver_cli.local.sources import Sources
from modelserver_cli.local.substitutes import id_of
from modelserver_cli.local.supervisor import Supervisor
from modelserver_core.keys.store import KeyStore
from modelserver_core.process.logs import configure_logging
from modelserver_core.protocol import internal
from modelserver_core.protocol.access import is_loopback
from modelserver_core.protocol.timeouts import HANDOVER_SECONDS
from modelserver_core.spec.resource import ModelServer
from modelserver_core.spec.status import ModelServerError
from modelserver_gateway.gateway import Gateway
from modelserver_gateway.http.server import Server, stop_event
from modelserver_gateway.routing.catalog import Catalog
from modelserver_gateway.settings import Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# A request may wait for a download, or for another model's long answer. The official SDKs wait as long as this.
_HOLD_SECONDS = 600
Edits = Iterator[list[ModelServer]]


def run_gateway(sources: Sources, options: RunOptions) -> None:
    """Serve until a signal comes. Raises ModelServerError if no model can be served at the start."""

    async def run() -> None:
        local = _LocalGateway(sources.first, options)
        names = ", ".join(resource.metadata.name for resource in sources.first)
        log.info("Listening on %s, and loading %s", local.url, names)
        async with local.supervising(sources.edits()):
            await local.serve(stop_event())

    uvloop.run(run())


def take_over(
    first_server: FirstServer, edited: list[ModelServer], edits: Edits, options: RunOptions, stop: Signal
) -> None:
    """Replace the server that has served one model in this process, and serve until `stop`."""

    async def run() -> None:
        local = _LocalGateway([first_server.resource], options)
        local.supervisor.first_server = first_server
        local.apply(edited, may_fall_back=True)

        def is_replaceable() -> bool:
            deployment = local.supervisor.deployments.get(id_of(first_server.resource))
            return first_server.replaced.done() or deployment is None or deployment.state in ("ok", "sleeping")

        stop_serving = asyncio.Event()
        asyncio.wrap_future(stop).add_done_callback(lambda _: stop_serving.set())
        async with local.supervising(edits):
            await _until(is_replaceable)
            first_server.replaced.set()
            await local.serve(stop_serving, quiet_seconds=HANDOVER_SECONDS)

    uvloop.run(run())


class _LocalGateway:
    def __init__(self, resources: Sequence[ModelServer], options: RunOptions) -> None:
        recent_logs = configure_logging()
        host, port = options.listener.getsockname()[:2]
        self.url = internal.url(host, port)
        self._options = options
        settings = Settings(hold_seconds=_HOLD_SECONDS)
        self._gateway = Gateway(Catalog([]), settings, is_local=True, loopback_only=is_loopback(host))
        if keys_file := options.substitutes.api_keys:
            self._gateway.admission.local_keys = KeyStore(keys_file, allow_ambiguous_lines=True)
        self._node = Node(self._gateway, options)
        self.supervisor = Supervisor(self._node, resources)
        self._gateway.own_pages = Pages(self._node, self.supervisor, recent_logs).by_path()
        self._was_edited = False
        self._needs_announcement = asyncio.Event()
        self._needs_announcement.set()

    def apply(self, resources: list[ModelServer], may_fall_back: bool = False) -> None:
        log.info("Applying the edit")
        self.supervisor.apply(resources, may_fall_back)
        self._options.announcer.offer(resources)
        self._was_edited = True
        self._needs_announcement.set()

    @contextlib.asynccontextmanager
    async def supervising(self, edits: Edits) -> AsyncIterator[None]:
        """Run the models and follow the edits during the block. Afterwards no child process is left."""
        loop = asyncio.get_running_loop()

        def follow_edits() -> None:
            for resources in edits:
                loop.call_soon_threadsafe(self.apply, resources)

        threading.Thread(target=follow_edits, daemon=True).start()
        self._supervising = asyncio.create_task(self.supervisor.run())
        try:
            yield
        finally:
            self._supervising.cancel()
            await self._node.stop()
            await self._gateway.close()

    async def serve(self, stop: asyncio.Event, quiet_seconds: float = 0) -> None:
        """Answer on the socket until `stop` is set. Nothing is announced in the first `quiet_seconds`."""
        drain_seconds = max(deployment.rollout.drain_seconds for deployment in self.supervisor.deployments.values())
        tasks = [
            asyncio.create_task(Server(self._gateway).run(self._options.listener, stop, 0, drain_seconds)),
            asyncio.create_task(self._announce_for_ever(quiet_seconds)),
            self._supervising,
        ]
        finished, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()
        finished.pop().result()

    async def _announce_for_ever(self, quiet_seconds: float) -> None:
        """Say what is served, once all models have come as far as they will, at the start and after each edit."""
        await asyncio.sleep(quiet_seconds)
        while True:
            await self._needs_announcement.wait()
            await _until(lambda: self.supervisor.is_settled)
            self._needs_announcement.clear()
            problems = self.supervisor.problems()
            names = [name for name, model in self._gateway.admission.listed_models(None) if not model.problem]
            if not names and not self._was_edited:
                raise ModelServerError("LoadFailed", " ".join(f"{name}: {why}" for name, why in problems.items()))
            log.info("Serving %s at %s/v1", ", ".join(names) or "no model", self.url)
            self._options.announcer.ready(names, problems)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
