"""Picks a replica: the one that has the prompt cached unless it is saturated, and otherwise the least loaded."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from modelserver_gateway.routing.prefix_index import BLOCK_BYTES, PrefixIndex, prefix_bytes

# Matches within one block count as equal: recomputing it is cheaper than queueing at a busier replica.
_MATCH_TOLERANCE_BYTES = BLOCK_BYTES
# Up to this much uncached prompt evicts too little to matter.
_SHORT_PREFILL_BYTES = 2 * BLOCK_BYTES
# A saturated replica stays eligible while its load is at most this multiple of the lowest load. Moving a request
# between equally busy replicas gains little, and loses its cached prefix.
_LOAD_TOLERANCE = 1.25


@dataclass(eq=False)
class Replica:
    """A serving pod or process, as far as this gateway knows it."""

    url: str
    prefix_index: PrefixIndex = field(default_factory=PrefixIndex)
    is_canary: bool = False
    slots: int = 16
    in_flight: int = 0
    """This gateway's open requests."""
    attempts: int = 0
    """How many requests this gateway has sent it in all."""
    responses: int = 0
    """How many of those it has begun to answer."""
    last_used_at: float = 0
    """When the last of them ended, by the monotonic clock."""
    other_requests: int = 0
    """The open requests of other gateways and of the Service's clients, at the last poll."""
    prefixes_seen: int = 0
    """How many prompts the replica had recorded at the last poll."""
    is_ejected: bool = False
    """It has failed a request, and passed no probe since. Kubernetes takes a minute to notice a lost node."""

    @property
    def load(self) -> int:
        return self.in_flight + self.other_requests


def pick_replica(
    replicas: Sequence[Replica], block_hashes: Sequence[int], target_concurrency: int | None = None
) -> Replica:
    """Pick the replica for a prompt. One is saturated at `target_concurrency` requests, by default at its slots."""
    if len(replicas) == 1:
        return replicas[0]
    candidates = _not_overloaded(replicas, target_concurrency)

    cached_bytes = {replica: replica.prefix_index.cached_bytes(block_hashes) for replica in candidates}
    longest_match = max(cached_bytes.values())
    warmest = [replica for replica in candidates if cached_bytes[replica] >= longest_match - _MATCH_TOLERANCE_BYTES]

    uncached_bytes = prefix_bytes(len(block_hashes)) - longest_match
    if uncached_bytes <= _SHORT_PREFILL_BYTES:
        return min(warmest, key=lambda replica: (replica.load, random.random()))
    return _cheapest_to_evict_from(warmest, uncached_bytes)


def _not_overloaded(replicas: Sequence[Replica], target_concurrency: int | None) -> list[Replica]:
    """Return the replicas that are not saturated, or hardly busier than the least loaded one."""
    tolerated_load = min(replica.load for replica in replicas) * _LOAD_TOLERANCE
    return [
        replica
        for replica in replicas
        if not _is_saturated(replica, target_concurrency) or replica.load <= tolerated_load
    ]


def _is_saturated(replica: Replica, target_concurrency: int | None) -> bool:
    load = replica.load
    if replica.other_requests:
        # That count is a second old, and in a conversation it often includes this very client's last turn.
        load -= 1
    return load >= (target_concurrency or replica.slots)


def _cheapest_to_evict_from(replicas: Sequence[Replica], new_bytes: int) -> Replica:
    """Pick a replica with free KV cache, else the one whose entries are least recently used.

    The replicas' caches then act together as one large LRU cache.
    """

    def cost(replica: Replica) -> tuple[float, int, int, float]:
        index = replica.prefix_index
        return index.eviction_recency(new_bytes), replica.load, -index.free_bytes, random.random()

    return min(replicas, key=cost)
