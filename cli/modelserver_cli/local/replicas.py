"""A model's replicas under `run`: child processes, where a cluster has pods."""

import asyncio
import contextlib
import logging
import os
import tempfile
import time
from asyncio.subprocess import Process
from collections.abc import Callable
from typing import IO

from modelserver_cli.local.keeper import RestartPolicy, keep_running
from modelserver_cli.local.node import Node
from modelserver_cli.local.reports import read_problem
from modelserver_cli.local.sockets import listen
from modelserver_cli.local.subprocesses import start_child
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
_READINESS_INTERVAL_SECONDS = 0.02
_DRAIN_INTERVAL_SECONDS = 0.05
# Every model may use all cores. If two compute at once, a thread that waits must soon leave its core to the other's.
_SHARED_CORES = {"GOMP_SPINCOUNT": "3000"}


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
        self._process: Process | None = None
        self._has_been_ready = False
        self._failed_starts = 0
        self._task = node.start_task(self._run())

    @property
    def has_ended(self) -> bool:
        return self._task.done()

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
            with tempfile.TemporaryFile() as report:
                exit_status = await keep_running(
                    lambda: self._start(report), _UNTIL_A_START_FAILS, self._watch, self._log_restart
                )
                problem = read_problem(report, exit_status)
            self._failed_starts += 1
            delay = restart_delay(self._failed_starts, self._has_been_ready, self._another_is_serving())
            if delay is None:
                self.problem = problem
                return
            log.error("A replica of %s did not load. Trying again in %d s. %s", self._model.facts.id, delay, problem)
            await asyncio.sleep(delay)

    async def _start(self, report: IO[bytes]) -> Process:
        facts = self._model.facts
        credential = credentials.credential_for(self._node.gateway.peer_secret, facts.id, facts.identity)
        variables = {credentials.DIGEST_VARIABLE: credentials.digest_of(credential), logs.MODEL_VARIABLE: facts.id}
        if "OMP_WAIT_POLICY" not in os.environ and "GOMP_SPINCOUNT" not in os.environ:
            variables |= _SHARED_CORES
        report.seek(0)
        report.truncate()
        with listen("127.0.0.1", 0) as listener:
            self.url = internal.url(*listener.getsockname())
            descriptors = [listener.fileno(), report.fileno()]
            flags = self._node.options.substitutes.as_flags()
            self._process = await start_child(
                "replica", *map(str, descriptors), *flags, descriptors=descriptors, variables=variables
            )
        self._send(self._manifest_line)
        self.set_adapters(self._adapters)
        return self._process

    def _send(self, line: bytes) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(line + b"\n")

    async def _watch(self, process: Process) -> bool:
        """Follow a process until it exits. Returns False if it never became ready."""
        while not await self._probe():
            if process.returncode is not None:
                return False
            await asyncio.sleep(_READINESS_INTERVAL_SECONDS)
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
