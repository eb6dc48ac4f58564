"""Runs one long computation in pieces, so that the engine can take steps between them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Generic, TypeVar

from modelserver_serving.runners.interface import Pause

T = TypeVar("T")


class Interleaved(Generic[T]):
    """A function on a thread of its own, which computes only while its owner waits in `advance`.

    The thread ends with the function. A lasting one would keep a second team of OpenMP threads, which slows all steps.
    """

    def __init__(self, function: Callable[[Pause], T]) -> None:
        self.result: Future[T] = Future()
        self._may_run = threading.Semaphore(0)
        self._has_paused = threading.Semaphore(0)
        self._deadline = 0.0
        self._is_cancelled = False
        threading.Thread(target=self._run, args=(function,), daemon=True).start()

    def advance(self, seconds: float) -> None:
        """Let the function run until it ends, or pauses after that time."""
        self._deadline = time.monotonic() + seconds
        self._may_run.release()
        self._has_paused.acquire()

    def cancel(self) -> None:
        """Make the function's pause raise, and wait for it to end."""
        self._is_cancelled = True
        while not self.result.done():
            self.advance(0)

    def _run(self, function: Callable[[Pause], T]) -> None:
        self._may_run.acquire()
        try:
            self.result.set_result(function(self._pause))
        except Exception as error:
            self.result.set_exception(error)
        finally:
            self._has_paused.release()

    def _pause(self) -> None:
        if time.monotonic() >= self._deadline:
            self._has_paused.release()
            self._may_run.acquire()
        if self._is_cancelled:
            raise CancelledError
