"""A pod's requests and limits: the user's, and for the rest what the model needs."""

from dataclasses import dataclass

from modelserver_core.footprint import estimate, mebibytes
from modelserver_core.quantity import parse_quantity
from modelserver_core.resolution import Resolution
from modelserver_core.resource import Spec
from modelserver_core.status import Failure, Sizing
from modelserver_operator.observed import Object

_DISK = "ephemeral-storage"


@dataclass(frozen=True)
class Allotment:
    server: Object
    fetch: Object
    status: Sizing


def allot(spec: Spec, model: Resolution, cache_size: float | None, has_own_cache: bool) -> Allotment:
    """Raises Failure if the model cannot fit. `has_own_cache` is true where the cache lies on the pod's own disk."""
    needs, given = estimate(spec, model), spec.resources
    room = parse_quantity(given.limits[_DISK]) if has_own_cache and _DISK in given.limits else cache_size
    if room is not None and room < needs.disk:
        where = f"spec.resources.limits.{_DISK}" if has_own_cache else "the size of spec.storage"
        raise Failure("InsufficientStorage", f"This model needs {mebibytes(needs.disk)} of disk: raise {where}.")

    def resources(memory: int) -> Object:
        # Where the user has given only a limit, Kubernetes would make the request equal to it.
        requests = {"memory": _at_most(memory, given.limits.get("memory"))}
        requests |= {} if "cpu" in given.limits else {"cpu": str(needs.cores)}
        requests |= {_DISK: _at_most(needs.disk, given.limits.get(_DISK))} if has_own_cache else {}
        limit = max(mebibytes(memory), given.requests.get("memory", 0), key=parse_quantity)
        limits = {"memory": limit} if needs.is_bound else {}
        return {"requests": requests | given.requests, "limits": limits | given.limits}

    server = resources(needs.memory)
    shown = {part: {name: str(amount) for name, amount in amounts.items()} for part, amounts in server.items()}
    # A pod is placed by its larger container, so `fetch` may as well have all that the server has.
    fetch = resources(max(needs.fetch_memory, needs.memory))
    return Allotment(server, fetch, Sizing(context_length=needs.context_length, **shown))


def _at_most(size: int, limit: int | str | None) -> int | str:
    return mebibytes(size) if limit is None else min(limit, mebibytes(size), key=parse_quantity)
