"""Runs kopf's list-watch loops in a thread, and passes what they see to the caller's event loop.

kopf only watches: it adds no finalizer and writes nothing. It needs a thread and an event loop of its own, because on
the main thread it takes over SIGTERM, and stopping it means cancelling every task of its loop.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import socket
import threading
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import aiohttp
import kopf

from modelserver_core import names
from modelserver_core.kube.client import REQUEST_TIMEOUT_SECONDS, KubeClient
from modelserver_core.kube.kopf_middleware import KopfMiddleware, ReplaceableResponse
from modelserver_core.kube.objects import API_RESOURCES
from modelserver_core.kube.watch_events import ObjectChanged, Watch, WatchEvent

log = logging.getLogger(__name__)

RETRY_SECONDS = 1.0
_STOP_SECONDS = 2
_CANCEL_INTERVAL_SECONDS = 0.05

_Report = Callable[[WatchEvent], None]


class KopfWatcher:
    """Lists and watches each kind of `selectors`, with its label selector, in each namespace or else cluster-wide."""

    def __init__(self, client: KubeClient, selectors: Mapping[str, str], namespaces: Sequence[str]) -> None:
        self._client = client
        self._selectors = selectors
        self._namespaces = namespaces
        self.watches = [Watch(kind, namespace) for kind in selectors for namespace in namespaces or [""]]

    async def run(self, on_event: _Report) -> None:
        """Watch until cancelled. `on_event` is called on the caller's event loop."""
        loop = asyncio.get_running_loop()
        stop: concurrent.futures.Future[None] = concurrent.futures.Future()

        def report(event: WatchEvent) -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed if the program is exiting.
                loop.call_soon_threadsafe(on_event, event)

        logging.getLogger("kopf._core.reactor.running").addFilter(_is_not_about_signals)
        thread = threading.Thread(target=lambda: asyncio.run(self._run_until(stop, report)), name="kopf", daemon=True)
        thread.start()
        try:
            await loop.create_future()
        finally:
            stop.set_result(None)
            await asyncio.to_thread(thread.join, _STOP_SECONDS)

    async def _run_until(self, stop: concurrent.futures.Future[None], report: _Report) -> None:
        running = asyncio.create_task(self._keep_kopf_running(report))
        await asyncio.wrap_future(stop)
        running.cancel()
        await asyncio.wait([running])

    async def _keep_kopf_running(self, report: _Report) -> None:
        """Restart kopf whenever it exits, as it does at any error that it does not expect."""
        while True:
            try:
                await self._run_kopf(report)
            except Exception as error:
                log.warning("The informer's watches stopped, and are restarted: %r", error)
            await asyncio.sleep(RETRY_SECONDS)

    async def _run_kopf(self, report: _Report) -> None:
        registry = kopf.OperatorRegistry()
        for kind in self._selectors:
            kopf.on.event(*API_RESOURCES[kind], registry=registry, id=kind)(self._event_handler(kind, report))
        middleware = KopfMiddleware(self._client, self.watches, report)
        async with contextlib.AsyncExitStack() as sessions:

            @kopf.on.login(registry=registry)
            async def login(**_: Any) -> kopf.AiohttpSession:
                # A new session each time: kopf closes the old one before it logs in again.
                connector = aiohttp.TCPConnector(limit=0, ssl=self._client.ssl_context)
                session = aiohttp.ClientSession(
                    connector=connector, middlewares=[middleware], response_class=ReplaceableResponse, trust_env=True
                )
                await sessions.enter_async_context(session)
                return kopf.AiohttpSession(server=self._client.server, aiohttp_session=session)

            own_tasks = asyncio.all_tasks()
            kopf_tasks = await kopf.spawn_tasks(
                registry=registry,
                settings=_kopf_settings(self._selectors),
                standalone=True,
                clusterwide=not self._namespaces,
                namespaces=self._namespaces,
                # kopf's own choice fails under a UID that has no user name.
                identity=socket.gethostname(),  # type: ignore[arg-type]
            )
            try:
                ended, _ = await asyncio.wait(kopf_tasks, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*ended)
            finally:
                await _cancel_tasks(keep=own_tasks)

    def _event_handler(self, kind: str, report: _Report) -> Callable[..., Awaitable[None]]:
        async def handle(event: kopf.RawEvent, **_: Any) -> None:
            metadata = event["object"]["metadata"]
            # A copy, since kopf goes on using its own.
            item = {**event["object"], "kind": kind, "metadata": dict(metadata)}
            watch = Watch(kind, metadata["namespace"] if self._namespaces else "")
            report(ObjectChanged(watch, item, is_deleted=event["type"] == "DELETED"))

        return handle


async def _cancel_tasks(keep: set[asyncio.Task[Any]]) -> None:
    """Cancel this event loop's other tasks, again and again until they have ended.

    kopf's own shutdown cancels each task once. A watch that is open at that moment swallows the cancellation, and then
    waits forever for a new login.
    """
    while tasks := asyncio.all_tasks() - keep:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CANCEL_INTERVAL_SECONDS)


class _NoDiffBase(kopf.DiffBaseStorage):
    """Turns off kopf's diffing, which copies each object and drops its events if one annotation is not valid JSON."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def _kopf_settings(selectors: Mapping[str, str]) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    # By default, kopf sends the process SIGKILL ten minutes after it has stopped.
    settings.process.ultimate_exiting_timeout = None
    # kopf removes its finalizer from every object that it watches, so use a name that no object has.
    settings.persistence.finalizer = f"{names.GROUP}/unused-{uuid.uuid4()}"
    settings.persistence.diffbase_storage = _NoDiffBase()
    # Retry forever: when one watch runs out of retries, kopf stops all the others too.
    settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)
    settings.networking.request_timeout = REQUEST_TIMEOUT_SECONDS
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = 500
    for kind, selector in selectors.items():
        if selector:
            group, version, plural = API_RESOURCES[kind]
            settings.watching.label_selectors[group, version, plural] = selector
    return settings


def _is_not_about_signals(record: logging.LogRecord) -> bool:
    """Filter out kopf's warning that it cannot handle signals in a thread, which is intended."""
    return "OS signals are ignored" not in record.getMessage()
