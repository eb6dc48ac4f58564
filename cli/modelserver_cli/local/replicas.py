"""A model's replicas under `run`: child processes, where a cluster has pods."""

import asyncio
import contextlib
import json
import logging
import time
from asyncio.subprocess import Process
from collections.abc import Callable

from modelserver_cli.local.keeper import RestartPolicy, keep_running
from modelserver_cli.local.node import Node
from modelserver_cli.local.replica_processes import ReplicaProcess
from modelserver_cli.local.reports import read_problem
from modelserver_core.process import logs
from modelserver_core.protocol import credentials, internal
from modelserver_core.protocol.adapters import AdapterList
from modelserver_core.protocol.description import Description
from modelserver_gateway.proxy.session import CONNECTION_ERRORS
from modelserver_gateway.routing.catalog import Model
from modelserver_gateway.routing.load_balancer import Replica

log = logging.getLogger(__name__)

_UNTIL_A_START_FAILS = RestartPolicy(max_failed_starts=1)
_MAX_FAILED_RESTARTS = 5
_MAX_RESTART_DELAY_SECONDS = 30
# Probes add at most this share to the time of a start, so a quick one is noticed at once and a slow one is left alone.
_PROBE_SHARE = 0.03
_MAX_PROBE_INTERVAL_SECONDS = 0.25
_DRAIN_INTERVAL_SECONDS = 0.05
_JUST_WOKEN_SECONDS = 1


def restart_delay(failed_starts: int, has_been_ready: bool, another_is_serving: bool) -> int | None:
    """Return the seconds to wait after this many failed starts in a row, or None to give up."""
    if not another_is_serving and (not has_been_ready or failed_starts >= _MAX_FAILED_RESTARTS):
        return None
    return min(failed_starts - 1, _MAX_RESTART_DELAY_SECONDS)


class LocalReplica:
    """Keeps one replica's process running, from when it is made until it is retired or given up."""

    def __init__(
        self,
        node: Node,
        model: Model,
        manifest_line: bytes,
        adapters: AdapterList,
        another_is_serving: Callable[[], bool],
    ) -> None:
        self.url = ""
        self.ready_at: float | None = None
        """When its process became ready, by the monotonic clock. None while it is not."""
        self.description: Description | None = None
        self.problem: str | None = None
        """Why it has been given up."""
        self.is_retired = False
        self.usage = Replica("")
        """The gateway's counts for it."""
        self._node = node
        self._model = model
        self._manifest_line = manifest_line
        self._adapters = adapters
        self._another_is_serving = another_is_serving
        self._started: ReplicaProcess | None = None
        self._has_been_ready = False
        self._failed_starts = 0
        self._task = node.start_task(self._run())

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    def has_just_woken(self, now: float) -> bool:
        """Tell whether it is loading, or has been ready too briefly for the waiting requests to have reached it."""
        if self.ready_at is None:
            return True
        return self.usage.attempts == 0 and now < self.ready_at + _JUST_WOKEN_SECONDS

    def set_adapters(self, adapters: AdapterList) -> None:
        self._adapters = adapters
        self._send(adapters.model_dump_json().encode())

    def retire(self) -> None:
        """End the process once its answers are done, however long they take. It must get no new request."""

        async def drain() -> None:
            while self.usage.in_flight:  # noqa: ASYNC110
                await asyncio.sleep(_DRAIN_INTERVAL_SECONDS)
            self._task.cancel()

        if not self.is_retired:
            self.is_retired = True
            self._node.start_task(drain())

    async def _run(self) -> None:
        while True:
            problem = await self._run_until_a_start_fails()
            self._failed_starts += 1
            delay = restart_delay(self._failed_starts, self._has_been_ready, self._another_is_serving())
            if delay is None:
                self.problem = problem
                return
            log.error("A replica of %s did not load. Trying again in %d s. %s", self._model.facts.id, delay, problem)
            await asyncio.sleep(delay)

    async def _run_until_a_start_fails(self) -> str:
        try:
            exit_status = await keep_running(self._start, _UNTIL_A_START_FAILS, self._watch, self._log_restart)
        except OSError as error:
            return f"Its process cannot be started: {error}."
        assert self._started is not None
        return read_problem(self._started.report, exit_status)

    async def _start(self) -> Process:
        facts = self._model.facts
        credential = credentials.credential_for(self._node.gateway.peer_secret, facts.id, facts.identity)
        variables = {credentials.DIGEST_VARIABLE: credentials.digest_of(credential), logs.MODEL_VARIABLE: facts.id}
        self._started = await self._node.replica_processes.take()
        self.url = self._started.url
        self._send(json.dumps(variables).encode())
        self._send(self._manifest_line)
        self.set_adapters(self._adapters)
        return self._started.process

    def _send(self, line: bytes) -> None:
        pipe = self._started.process.stdin if self._started else None
        if pipe and not pipe.is_closing():
            pipe.write(line + b"\n")

    async def _watch(self, process: Process) -> bool:
        """Follow a process until it exits. Returns False if it never became ready."""
        began = time.monotonic()
        while not await self._probe():
            if process.returncode is not None:
                return False
            await asyncio.sleep(min((time.monotonic() - began) * _PROBE_SHARE, _MAX_PROBE_INTERVAL_SECONDS))
        self._has_been_ready = True
        self._failed_starts = 0
        self._set_ready_at(time.monotonic())
        try:
            await process.wait()
        finally:
            self._set_ready_at(None)
        return True

    async def _probe(self) -> bool:
        """Return whether the replica is ready, and if so learn what it can do."""
        session = self._node.gateway.session
        with contextlib.suppress(*CONNECTION_ERRORS, ValueError):
            async with session.get(f"{self.url}/readyz") as response:
                if response.status != 200:
                    return False
            headers = {internal.TOKEN_HEADER: self._model.facts.peer_token}
            async with session.get(self.url + internal.LOAD_PATH, headers=headers) as response:
                self.description = internal.Load.model_validate_json(await response.read()).description
            return True
        return False

    def _set_ready_at(self, moment: float | None) -> None:
        self.ready_at = moment
        self._node.changed.set()

    def _log_restart(self) -> None:
        log.error("A replica of %s has exited. Restarting it.", self._model.facts.id)
