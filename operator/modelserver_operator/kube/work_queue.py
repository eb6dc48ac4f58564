"""The work queue of ModelServers to reconcile."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from enum import IntEnum

from modelserver_operator.state.objects import Key

log = logging.getLogger(__name__)

_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30
_PATIENCE_SECONDS_PER_RECONCILE = 0.1

Reconcile = Callable[[Key], Awaitable[float | None]]
"""Reconciles one key, and returns the seconds until the key is due again, if ever."""


class Priority(IntEnum):
    """Which keys go first when many are due."""

    URGENT = 0
    """Someone is waiting: for an edit to take effect, or for a model to wake."""
    NORMAL = 1
    BACKGROUND = 2
    """A change that concerns a whole fleet."""


Enqueue = Callable[[Key, Priority], None]


class WorkQueue:
    """Queues each key at most once, never reconciles a key twice at the same time, and retries with backoff."""

    def __init__(self) -> None:
        self._ready: asyncio.PriorityQueue[tuple[Priority, int, Key]] = asyncio.PriorityQueue()
        """A key that has moved up is in here twice, and its earlier entry is skipped."""
        self._arrivals = itertools.count()
        self._dirty: dict[Key, Priority] = {}
        """The keys that need a reconcile which has not started yet."""
        self._processing: set[Key] = set()
        self._requeue_timers: dict[Key, asyncio.TimerHandle] = {}
        self._backoff_seconds: dict[Key, float] = {}

    def add(self, key: Key, priority: Priority = Priority.NORMAL) -> None:
        if key in self._dirty and self._dirty[key] <= priority:
            return
        self._dirty[key] = priority
        if key not in self._processing:
            self._ready.put_nowait((priority, next(self._arrivals), key))

    async def consume(self, reconcile: Reconcile) -> None:
        """Reconcile keys until cancelled. Several consumers can run at once."""
        async with asyncio.TaskGroup() as group:
            while True:
                priority, _, key = await self._ready.get()
                if self._dirty.get(key) != priority or key in self._processing:
                    continue
                del self._dirty[key]
                self._processing.add(key)
                task = group.create_task(self._process(key, reconcile))
                # A reconcile that waits for a slow webhook or a silent node goes on in the background.
                # The more do, the longer the wait: if the API server itself is slow, more requests only make it worse.
                await asyncio.wait([task], timeout=_PATIENCE_SECONDS_PER_RECONCILE * len(self._processing))

    async def _process(self, key: Key, reconcile: Reconcile) -> None:
        if timer := self._requeue_timers.pop(key, None):
            timer.cancel()
        try:
            delay = await reconcile(key)
            self._backoff_seconds.pop(key, None)
        except Exception as error:
            delay = self._backoff_seconds.get(key, _MIN_BACKOFF_SECONDS)
            self._backoff_seconds[key] = min(2 * delay, _MAX_BACKOFF_SECONDS)
            log.warning("The reconcile of %s/%s failed, and is retried in %g s: %r", *key, delay, error)
        self._processing.discard(key)
        if key in self._dirty:
            self._ready.put_nowait((self._dirty[key], next(self._arrivals), key))
        elif delay is not None:
            priority = Priority.BACKGROUND if delay > _MAX_BACKOFF_SECONDS else Priority.NORMAL
            self._requeue_timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key, priority)
