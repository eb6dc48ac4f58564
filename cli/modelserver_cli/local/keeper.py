"""Keeps a child process running, as a kubelet keeps a container running.

`run` uses this one restart loop for its replicas, its shard workers and a sidecar's engine.
"""

import asyncio
import contextlib
import signal
import time
from asyncio.subprocess import Process
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

_EXIT_WAIT_SECONDS = 5


@dataclass(frozen=True)
class RestartPolicy:
    """When to restart a process that has exited, and when to give up."""

    max_failed_starts: int | None = None
    """Give up after this many failed starts in a row. None means never."""
    min_uptime_seconds: float = 0
    """A process that exits sooner than this has failed to start."""
    restart_delay_seconds: float = 0
    """The pause between an exit and the next start."""


async def _assume_started(process: Process) -> bool:
    return True


async def keep_running(
    start: Callable[[], Awaitable[Process]],
    policy: RestartPolicy,
    watch: Callable[[Process], Awaitable[bool]] = _assume_started,
    on_restart: Callable[[], None] = lambda: None,
) -> int:
    """Start a process, and restart it whenever it exits. When `policy` gives up, return the last exit status.

    `watch` runs beside each process, for example to probe it. It returns False if the process failed to start.
    If this coroutine is cancelled, it closes the process's standard input, which ends a child of `run`, and waits.
    """
    failed_starts = 0
    while True:
        started_at = time.monotonic()
        process = await start()
        try:
            has_started = await watch(process)
            exit_status = await process.wait()
        finally:
            await stop_process(process)

        uptime = time.monotonic() - started_at
        if has_started and uptime >= policy.min_uptime_seconds:
            failed_starts = 0
        else:
            failed_starts += 1
        if policy.max_failed_starts is not None and failed_starts >= policy.max_failed_starts:
            return exit_status
        on_restart()
        await asyncio.sleep(policy.restart_delay_seconds)


async def stop_process(process: Process) -> None:
    """End a process, if it still runs, and wait for it. It is killed if it has no pipe, or ignores its closing."""
    with contextlib.suppress(ProcessLookupError):
        if process.stdin is not None:
            process.stdin.close()
            process.send_signal(signal.SIGCONT)  # A frozen process would not notice.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_WAIT_SECONDS)
        process.kill()
    await process.wait()
