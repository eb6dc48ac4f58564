"""Keeps the engine's adapters in line with the list that the replica should serve, and finds one by its name."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass

from modelserver_core.protocol.adapters import (
    NAME_IN_USE,
    AdapterList,
    AdapterProgress,
    AdapterReport,
    FetchedAdapter,
    FetchedAdapters,
    WantedAdapter,
)
from modelserver_core.protocol.errors import RequestError
from modelserver_core.spec.status import Problem
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.supervisor import EngineError, Supervisor

log = logging.getLogger(__name__)

ReadAdapters = Callable[[], tuple[AdapterList, FetchedAdapters]]
"""Returns what should be served now, and what of it is on disk."""

_POLL_SECONDS = 0.25
_REQUEST_WAIT_SECONDS = 30
# A new replica that lacks its adapters would get requests for them, but one slow source must not keep it from serving.
_STARTUP_WAIT_SECONDS = 60


@dataclass
class _Adapter:
    progress: AdapterProgress
    serving: m.AdapterFiles | None = None
    """The last version that loaded. It serves until a newer one does."""


class ServedAdapters:
    """The adapters of one replica."""

    def __init__(self, read: ReadAdapters | None, own_names: Collection[str]) -> None:
        self._read = read
        self._own_names = own_names
        self._list = AdapterList()
        self._by_name: dict[str, _Adapter] = {}
        self._removed_names: set[str] = set()
        self._outcomes: dict[str, Problem | None] = {}
        """By digest: why the engine could not load an adapter, or None if it did."""
        self._has_read = read is None
        self._changed = asyncio.Condition()

    @property
    def names(self) -> list[str]:
        """The adapters that can be used now."""
        return [name for name, adapter in self._by_name.items() if adapter.serving]

    def find(self, name: str) -> m.AdapterFiles | None:
        return self._by_name[name].serving if name in self._by_name else None

    def report(self) -> AdapterReport:
        progress = [adapter.progress for adapter in self._by_name.values()]
        return AdapterReport(list_digest=self._list.digest, adapters=progress)

    async def wait_for(self, name: str, is_adapter: bool) -> None:
        """Return once `name` can be served, as an adapter or as the model. Raises RequestError if it cannot."""
        is_known = name in self._by_name or name in self._removed_names
        if self.find(name) or name in self._own_names or not (is_known or is_adapter):
            return
        if name in self._removed_names and not is_adapter:
            raise RequestError(f"The adapter {name} has been removed.", "model_not_found", 404, "model")
        await self._wait(lambda: self._has_settled(name), _REQUEST_WAIT_SECONDS)
        if self.find(name):
            return
        problem = self._by_name[name].progress.problem if name in self._by_name else None
        state = f"has failed with {problem.reason}: see the ModelServer's status" if problem else "is still loading"
        raise RequestError(f"The adapter {name[:128]} {state}.", "adapter_unavailable", 503)

    async def wait_for_all(self) -> None:
        await self._wait(lambda: self._has_read and all(map(self._has_settled, self._by_name)), _STARTUP_WAIT_SECONDS)

    async def follow(self, engine: Supervisor) -> None:
        """Load and free adapters as the list changes, until cancelled."""
        restarts = engine.restarts
        while self._read:
            wanted, fetched = await asyncio.to_thread(self._read)
            if restarts != engine.restarts:
                restarts = engine.restarts
                await self._load_again(engine)
            files = self._update(wanted, fetched)
            self._has_read = True
            async with self._changed:
                self._changed.notify_all()
            await self._free_unused(engine, {adapter.digest for adapter in fetched.adapters})
            if files:
                await self._load(engine, files)
            else:
                await asyncio.sleep(_POLL_SECONDS)

    def _update(self, wanted: AdapterList, fetched: FetchedAdapters) -> m.AdapterFiles | None:
        """Bring each adapter's state up to date, and return the next files to load."""
        names = {adapter.name for adapter in wanted.adapters}
        self._removed_names = (self._removed_names | self._by_name.keys()) - names
        self._list = wanted
        earlier, self._by_name = self._by_name, {}
        unloaded = []
        for adapter in wanted.adapters:
            found = fetched.find(adapter)
            state = self._by_name[adapter.name] = _Adapter(self._progress(adapter, found))
            before = earlier.get(adapter.name)
            files = m.AdapterFiles(found.digest, found.path) if found and not found.problem else None
            if state.progress.state == "Ready":
                state.serving = files
            elif before:
                state.serving = before.serving
            if files and state.progress.state == "Loading":
                unloaded.append(files)
            if before is None or before.progress != state.progress:
                _log_progress(adapter.name, state.progress)
        return unloaded[0] if unloaded else None

    def _progress(self, adapter: WantedAdapter, found: FetchedAdapter | None) -> AdapterProgress:
        if adapter.name in self._own_names:
            return AdapterProgress(id=adapter.id, state="Failed", problem=NAME_IN_USE)
        if found is None or (found.problem is None and found.digest not in self._outcomes):
            return AdapterProgress(id=adapter.id, state="Loading")
        problem = found.problem or self._outcomes[found.digest]
        return AdapterProgress(id=adapter.id, state="Failed" if problem else "Ready", pin=found.pin, problem=problem)

    async def _load(self, engine: Supervisor, files: m.AdapterFiles) -> None:
        try:
            await engine.call(m.LoadAdapter(engine.next_id(), files))
        except EngineError as error:
            is_adapters_fault = error.code not in (None, m.REPLICA_UNAVAILABLE)
            self._outcomes[files.digest] = Problem.of(
                str(error.code) if is_adapters_fault else "LoadFailed", str(error)
            )
        else:
            self._outcomes[files.digest] = None

    async def _load_again(self, engine: Supervisor) -> None:
        """Give a new engine the adapters. It would otherwise open each at its first use, and stall all streams."""
        for files in [adapter.serving for adapter in self._by_name.values() if adapter.serving]:
            with contextlib.suppress(EngineError):
                await engine.call(m.LoadAdapter(engine.next_id(), files))

    async def _free_unused(self, engine: Supervisor, fetched_digests: set[str]) -> None:
        needed = fetched_digests | {adapter.serving.digest for adapter in self._by_name.values() if adapter.serving}
        if self._outcomes.keys() <= needed:
            return
        self._outcomes = {digest: outcome for digest, outcome in self._outcomes.items() if digest in needed}
        with contextlib.suppress(EngineError):
            await engine.call(m.KeepAdapters(engine.next_id(), list(needed)))

    def _has_settled(self, name: str) -> bool:
        return name in self._by_name and self._by_name[name].progress.state != "Loading"

    async def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(condition)


def _log_progress(name: str, progress: AdapterProgress) -> None:
    if progress.problem:
        log.warning("The adapter %s has failed: %s", name, progress.problem.message)
    elif progress.state == "Ready":
        log.info("The adapter %s is ready", name)
