"""Decides how much disk or memory a replica's parked conversations may take."""

from typing import Final

from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.resource import Spec

BUDGET_VARIABLE: Final = "MODELSERVER_PARKING_BYTES"
"""The environment variable in which a replica gets its budget, if that is less than it would assume."""

MAX_DEFAULT_BYTES: Final = 4 * 2**30
_DEFAULT_CACHE_MULTIPLE = 4


def memory_bytes(spec: Spec) -> int:
    """Return what parking takes of the pod's memory."""
    return budget(spec, None) if spec.engine.parking.medium == "memory" else 0


def budget(spec: Spec, cache_bytes: int | None) -> int:
    """Return the most that may be parked. `cache_bytes` is the KV cache's size, where that is known."""
    size = spec.engine.parking.size
    if spec.sharding:  # The KV cache is on the workers.
        return 0
    if size is not None:
        return int(parse_quantity(size))
    if cache_bytes is None:
        return MAX_DEFAULT_BYTES
    return min(_DEFAULT_CACHE_MULTIPLE * cache_bytes, MAX_DEFAULT_BYTES)
