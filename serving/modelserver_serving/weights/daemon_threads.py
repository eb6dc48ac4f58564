"""Runs calls in threads that end with the process.

Python waits for the threads of a ThreadPoolExecutor before it exits, so one that downloads would outlast Ctrl-C.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def run_in_daemons(calls: Sequence[Callable[[], T]], threads: int = 1) -> list[Future[T]]:
    """Start the calls in order, at most `threads` at a time. Their futures cannot be cancelled."""
    waiting: queue.SimpleQueue[tuple[Callable[[], T], Future[T]]] = queue.SimpleQueue()
    futures = []
    for call in calls:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        futures.append(future)
        waiting.put((call, future))

    def run_until_none_waits() -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                _run(*waiting.get_nowait())

    for _ in range(min(threads, len(calls))):
        threading.Thread(target=run_until_none_waits, daemon=True).start()
    return futures


def _run(call: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
