"""Limits the resolve Jobs of models that have no replicas. Nobody waits for those, and a fleet may have thousands."""

from modelserver_operator.kube.work_queue import Enqueue, Priority
from modelserver_operator.state.objects import Key

_SLOTS = 8


class ResolveSlots:
    """Keeps track of the models whose Jobs run, and enqueues a waiting one whenever a slot is free."""

    def __init__(self, enqueue: Enqueue) -> None:
        self._enqueue = enqueue
        self._holders: set[Key] = set()
        self._waiting: dict[Key, None] = {}
        """In the order of their arrival."""

    def has_room_for(self, key: Key) -> bool:
        return len(self._holders - {key}) < _SLOTS

    def hold(self, key: Key) -> None:
        self._holders.add(key)
        self._stop_waiting(key)

    def wait(self, key: Key) -> None:
        self._holders.discard(key)
        self._waiting[key] = None

    def release(self, key: Key) -> None:
        self._holders.discard(key)
        self._stop_waiting(key)

    def _stop_waiting(self, key: Key) -> None:
        self._waiting.pop(key, None)
        if self._waiting and len(self._holders) < _SLOTS:
            self._enqueue(next(iter(self._waiting)), Priority.NORMAL)
