"""This machine, as the models under one `run` share it: their processes, and the memory that those may take."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

import psutil

from modelserver_cli.local.replica_processes import ReplicaProcesses
from modelserver_cli.local.run_options import RunOptions
from modelserver_core.spec.resource import Spec
from modelserver_gateway.gateway import Gateway
from modelserver_serving.runners.machine import measure


class Node:
    def __init__(self, gateway: Gateway, options: RunOptions) -> None:
        self.gateway = gateway
        self.options = options
        self.replica_processes = ReplicaProcesses(options.substitutes)
        self.changed = asyncio.Event()
        """Set whenever a process has become ready or has ended, so that the models are looked at again."""
        self._tasks: set[asyncio.Task[None]] = set()

    def start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self.changed.set())
        return task

    async def stop(self) -> None:
        """End every child process, and wait for it."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, self.replica_processes.close(), return_exceptions=True)

    def memory_for_replicas(self) -> int:
        """Return the bytes that all replicas may take together. Other programs' needs change, so this does too."""
        if self.options.memory is not None:
            return self.options.memory
        machine = measure(Spec(model="/"))
        return machine.memory if machine.memory_is_limit else machine.memory + _memory_of_children()


def _memory_of_children() -> int:
    """Leave out mapped files, which the system counts as available already."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            usage = child.memory_info()
            total += usage.rss - getattr(usage, "shared", 0)
    return total
