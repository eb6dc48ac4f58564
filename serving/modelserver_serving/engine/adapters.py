"""The LoRA adapters that the engine has loaded, and the turns that those take which cannot share a batch."""

import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from modelserver_serving.engine.job import Job
from modelserver_serving.engine.messages import AdapterFiles
from modelserver_serving.runners.interface import Adapter, InvalidInputError

# Long enough to outweigh the cost of a switch, and short enough that no stream seems to stop.
_TURN_SECONDS = 0.2


class LoadedAdapters:
    """Adapters by their digest. Any thread may use it."""

    def __init__(self, open_adapter: Callable[[Path], Adapter] | None) -> None:
        self._open_adapter = open_adapter
        self._kept: dict[str, Adapter] = {}
        self._in_use: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self._opening = threading.Lock()

    def get(self, files: AdapterFiles) -> Adapter:
        """Return an adapter, opening it if need be. Raises InvalidInputError."""
        if adapter := self._in_use.get(files.digest):
            return adapter
        with self._opening:
            adapter = self._in_use.get(files.digest) or self._open(Path(files.path))
            self._in_use[files.digest] = adapter
        return adapter

    def keep(self, files: AdapterFiles) -> None:
        """Have an adapter stay in memory while no request uses it."""
        self._kept[files.digest] = self.get(files)

    def keep_only(self, digests: Collection[str]) -> None:
        for digest in self._kept.keys() - digests:
            del self._kept[digest]

    def _open(self, path: Path) -> Adapter:
        if self._open_adapter is None:
            raise InvalidInputError("This model does not generate text, so it takes no adapters.", "UnsupportedAdapter")
        try:
            return self._open_adapter(path)
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            message = f"The adapter's files cannot be read: {type(error).__name__}: {error}"
            raise InvalidInputError(message, "NotAnAdapter") from None


class AdapterTurns:
    """Gives each adapter that needs a batch of its own a turn, and one more to all other jobs together."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._order: list[Adapter | None] = []  # The first has the turn.
        self._turn_ends = 0.0

    def select(self, running: Sequence[Job]) -> Sequence[Job]:
        """Return the jobs that may be in the next step."""
        groups: dict[Adapter | None, list[Job]] = {}
        for job in running:
            shares_batch = job.adapter is None or job.adapter.is_batchable
            groups.setdefault(None if shares_batch else job.adapter, []).append(job)
        if len(groups) <= 1:
            self._order = []
            return running
        earlier_first = self._order[:1]
        self._order = [adapter for adapter in dict.fromkeys([*self._order, *groups]) if adapter in groups]
        now = self._clock()
        if self._order[:1] != earlier_first:
            self._turn_ends = now + _TURN_SECONDS
        elif now >= self._turn_ends:
            self._order.append(self._order.pop(0))
            self._turn_ends = now + _TURN_SECONDS
        return groups[self._order[0]]
