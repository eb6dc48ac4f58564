"""The store that needs no set-up. Its records live and die with one replica."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable

from modelserver_serving.response_store.store import Part, Record


class MemoryStore:
    is_shared = False

    def __init__(self, max_bytes: int, ttl_seconds: int, clock: Callable[[], float] = time.time) -> None:
        self._max_bytes = max_bytes
        self._ttl_seconds = ttl_seconds
        self._clock = clock
        self._records: dict[str, OrderedDict[str, Record]] = {}
        """By owner and by id, the least recently used first."""
        self._expiry_times: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._bytes_by_owner: Counter[str] = Counter()

    async def put(self, owner: str, response_id: str, record: Record) -> None:
        await self.delete(owner, response_id)
        while self._bytes_by_owner.total() + record.size > self._max_bytes:
            [(largest_owner, _)] = self._bytes_by_owner.most_common(1)
            self._remove(largest_owner, next(iter(self._records[largest_owner])))
        self._records.setdefault(owner, OrderedDict())[response_id] = record
        self._expiry_times[owner, response_id] = self._clock() + self._ttl_seconds
        self._bytes_by_owner[owner] += record.size

    async def get(self, owner: str, response_id: str, part: Part) -> bytes | None:
        self._remove_expired()
        key = (owner, response_id)
        if key not in self._expiry_times:
            return None
        self._expiry_times[key] = self._clock() + self._ttl_seconds
        self._expiry_times.move_to_end(key)
        self._records[owner].move_to_end(response_id)
        record = self._records[owner][response_id]
        return record.response if part == "response" else record.input

    async def delete(self, owner: str, response_id: str) -> bool:
        self._remove_expired()
        if (owner, response_id) not in self._expiry_times:
            return False
        self._remove(owner, response_id)
        return True

    def _remove_expired(self) -> None:
        while self._expiry_times:
            key, expiry_time = next(iter(self._expiry_times.items()))
            if expiry_time > self._clock():
                return
            self._remove(*key)

    def _remove(self, owner: str, response_id: str) -> None:
        size = self._records[owner].pop(response_id).size
        del self._expiry_times[owner, response_id]
        self._bytes_by_owner[owner] -= size
        if not self._records[owner]:
            del self._records[owner], self._bytes_by_owner[owner]
