"""The interface of a store, and what all stores promise.

A record is found only by its owner. It expires when it has not been used for the spec's time. When the store is full,
the owner that holds the most loses its least recently used record, so nobody can push out the others.
"""

from typing import Literal, NamedTuple, Protocol

Part = Literal["response", "input"]

RECORD_OVERHEAD_BYTES = 512
"""What a record's keys and index entries take."""


class StoreUnavailableError(Exception):
    """The database cannot be used. The message holds no password."""


class Record(NamedTuple):
    """Compressed JSON. An item reference needs only the first part."""

    response: bytes
    input: bytes
    """The whole conversation before the response, so that no record depends on another."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.input) + RECORD_OVERHEAD_BYTES


class ResponseStore(Protocol):
    is_shared: bool
    """Whether all replicas see the same records."""

    async def put(self, owner: str, response_id: str, record: Record) -> None:
        """Keep a record, which is no larger than the store."""

    async def get(self, owner: str, response_id: str, part: Part) -> bytes | None:
        """Return one part of a record, and count the record as used."""

    async def delete(self, owner: str, response_id: str) -> bool:
        """Delete a record, and return whether it existed."""
