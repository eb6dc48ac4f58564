"""Starts replicas' processes, and keeps one on standby while a model sleeps.

Most of a small model's start is Python's imports. A standby has done them, and can become any model's replica.
"""

import asyncio
import os
import tempfile
from asyncio.subprocess import Process
from typing import IO, NamedTuple

from modelserver_cli.local.keeper import stop_process
from modelserver_cli.local.sockets import listen
from modelserver_cli.local.subprocesses import start_child
from modelserver_cli.local.substitutes import ClusterSubstitutes
from modelserver_core.protocol import internal
from modelserver_serving.engine.child import environment_for_forking

# Every model may use all cores. If two compute at once, a thread that waits must soon leave its core to the other's.
# With OpenMP's usual 300,000 turns, two models together are four times slower. With none, one alone is half as fast.
_SHARED_CORES = {"GOMP_SPINCOUNT": "100"}


class ReplicaProcess(NamedTuple):
    """A process that waits to be told which model to serve."""

    process: Process
    url: str
    report: IO[bytes]


class ReplicaProcesses:
    def __init__(self, substitutes: ClusterSubstitutes) -> None:
        self._flags = substitutes.as_flags()
        self._standby: asyncio.Task[ReplicaProcess] | None = None

    def keep_one_on_standby(self) -> None:
        if self._standby is None:
            self._standby = asyncio.create_task(self._start(is_standby=True))

    async def take(self) -> ReplicaProcess:
        standby, self._standby = self._standby, None
        if standby:
            started = await standby
            if started.process.returncode is None:
                return started
            started.report.close()
        return await self._start(is_standby=False)

    async def close(self) -> None:
        if self._standby:
            await stop_process((await self._standby).process)

    async def _start(self, is_standby: bool) -> ReplicaProcess:
        flags = ["--standby"] if is_standby else []
        variables = environment_for_forking() if is_standby else {}
        if "OMP_WAIT_POLICY" not in os.environ and "GOMP_SPINCOUNT" not in os.environ:
            variables |= _SHARED_CORES
        report = tempfile.TemporaryFile()  # noqa: SIM115
        with listen("127.0.0.1", 0) as listener:
            descriptors = [listener.fileno(), report.fileno()]
            arguments = ["replica", *map(str, descriptors), *flags, *self._flags]
            process = await start_child(*arguments, descriptors=descriptors, variables=variables)
            return ReplicaProcess(process, internal.url(*listener.getsockname()), report)
