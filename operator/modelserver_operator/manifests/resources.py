"""Computes containers' requests and limits: the user's where given, and otherwise what the model needs."""

from dataclasses import dataclass, replace

from modelserver_core import names
from modelserver_core.sizing import parking
from modelserver_core.sizing.footprint import Footprint, estimate, mebibytes, proxy, sharded, sidecar_engine
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError, Sizing
from modelserver_core.spec.workload import Resources
from modelserver_operator.manifests.limit_fitting import fit_to_namespace
from modelserver_operator.state.namespace_limits import NamespaceLimits, describe_amounts
from modelserver_operator.state.objects import Object

_EPHEMERAL_STORAGE = "ephemeral-storage"


@dataclass(frozen=True)
class PodResources:
    """The `resources` field of each of a model's containers."""

    server: Object
    fetch: Object
    status: Sizing
    """The server's resources, as the status shows them."""
    worker_or_sidecar: Object
    """Each worker's or the sidecar's. Empty if the model has neither."""
    disk: int
    """The bytes that the weights cache needs."""
    parking_disk: int
    request_memory: int
    """The bytes that the server's open requests may hold."""
    engine_environment: list[Object]
    """Variables for the container that computes: each worker, or else the server."""


def compute_resources(
    spec: Spec, resolution: Resolution, cache_size: float | None, has_ephemeral_cache: bool
) -> PodResources:
    """Compute the resources of a model's containers. Raises ModelServerError if the model cannot fit.

    `cache_size` is the size of the cache claim, if there is one. `has_ephemeral_cache` means that the weights cache
    is on the pod's ephemeral storage.
    """
    worker_or_sidecar: Object = {}
    engine_environment: list[Object] = []
    if spec.remote:
        footprint = proxy(spec)
        has_ephemeral_cache = False
    elif spec.sidecar:
        engine = sidecar_engine(spec, resolution)
        footprint = replace(proxy(spec), fetch_memory=engine.fetch_memory, disk=engine.disk)
        worker_or_sidecar = _container_resources(engine, engine.memory, spec.sidecar.resources, needs_disk=False)
    elif spec.sharding:
        footprint, worker = sharded(spec, resolution)
        worker_or_sidecar = _container_resources(worker, worker.memory, spec.sharding.resources, needs_disk=True)
        engine_environment = _wanted_cores_environment(worker, spec.sharding.resources)
    else:
        footprint = estimate(spec, resolution)
        footprint = _with_parking_within_limit(footprint, spec, has_ephemeral_cache)
        engine_environment = _wanted_cores_environment(footprint, spec.resources)
        if spec.engine.parking.medium == "disk" and footprint.parking_disk != parking.budget(spec, cache_bytes=None):
            engine_environment.append({"name": parking.BUDGET_VARIABLE, "value": str(footprint.parking_disk)})
    _check_disk(footprint.disk, spec.resources, cache_size, has_ephemeral_cache)

    server = _container_resources(footprint, footprint.memory, spec.resources, has_ephemeral_cache)
    # A pod is scheduled by its largest container, so `fetch` may as well have all that the server has.
    fetch_memory = max(footprint.fetch_memory, footprint.memory)
    fetch = _container_resources(footprint, fetch_memory, spec.resources, has_ephemeral_cache)
    sizing = Sizing(context_length=footprint.context_length, **as_strings(server))
    return PodResources(
        server,
        fetch,
        sizing,
        worker_or_sidecar,
        footprint.disk,
        footprint.parking_disk,
        footprint.request_memory,
        engine_environment,
    )


def compute_resources_within(
    rules: NamespaceLimits, spec: Spec, resolution: Resolution, cache_size: float | None, has_ephemeral_cache: bool
) -> PodResources:
    """Like `compute_resources`, for a namespace that may have LimitRanges and ResourceQuotas."""
    computed = compute_resources(spec, resolution, cache_size, has_ephemeral_cache)
    if over := _maximums_exceeded(computed, spec.resources, rules):
        # Sized again as if the user had set those limits, so that the context shrinks to fit.
        capped = spec.resources.model_copy(update={"limits": spec.resources.limits | over})
        try:
            computed = compute_resources(
                spec.model_copy(update={"resources": capped}), resolution, cache_size, has_ephemeral_cache
            )
        except ModelServerError as error:
            cause = f"The namespace's LimitRange allows a container at most {describe_amounts(over)}. {error}"
            raise ModelServerError(error.problem.reason, cause) from None
    server = fit_to_namespace(computed.server, rules, spec.resources)
    worker_or_sidecar = spec.sidecar or spec.sharding
    return replace(
        computed,
        server=server,
        fetch=fit_to_namespace(computed.fetch, rules, spec.resources),
        worker_or_sidecar=fit_to_namespace(
            computed.worker_or_sidecar, rules, worker_or_sidecar.resources if worker_or_sidecar else Resources()
        ),
        status=computed.status.model_copy(update=as_strings(server)),
    )


def _maximums_exceeded(computed: PodResources, given: Resources, rules: NamespaceLimits) -> dict[str, int | str]:
    """Return the namespace's maximums for memory and disk that a computed amount is above."""
    exceeded = {}
    for name in ("memory", _EPHEMERAL_STORAGE):
        if name in rules.maximum and name not in given.requests | given.limits:
            wanted = parse_quantity(computed.fetch["requests"].get(name, 0))
            if wanted > parse_quantity(rules.maximum[name]):
                exceeded[name] = rules.maximum[name]
    return exceeded


def as_strings(resources: Object) -> Object:
    """Return requests and limits with every amount as a string, which is how the status has them."""
    result = {}
    for part in ("requests", "limits"):
        result[part] = {name: str(amount) for name, amount in resources[part].items()}
    return result


def _wanted_cores_environment(footprint: Footprint, given: Resources) -> list[Object]:
    """Let the engine use more cores than a computed request has, if it lands on a node with room for them."""
    user_chose_cpu = "cpu" in given.requests or "cpu" in given.limits
    if user_chose_cpu or footprint.wanted_cores <= footprint.cores:
        return []
    return [{"name": names.WANTED_CORES_VARIABLE, "value": str(footprint.wanted_cores)}]


def _with_parking_within_limit(footprint: Footprint, spec: Spec, has_ephemeral_cache: bool) -> Footprint:
    """Under the user's own amount of ephemeral storage, parking gets what the weights leave."""
    given = spec.resources.requests.get(_EPHEMERAL_STORAGE, spec.resources.limits.get(_EPHEMERAL_STORAGE))
    if given is None:
        return footprint
    left = int(parse_quantity(given)) - (footprint.disk if has_ephemeral_cache else 0)
    return replace(footprint, parking_disk=max(0, min(footprint.parking_disk, left)))


def _check_disk(needed: int, given: Resources, cache_size: float | None, has_ephemeral_cache: bool) -> None:
    available = cache_size
    if has_ephemeral_cache and _EPHEMERAL_STORAGE in given.limits:
        available = parse_quantity(given.limits[_EPHEMERAL_STORAGE])
    if available is not None and available < needed:
        field = f"spec.resources.limits.{_EPHEMERAL_STORAGE}" if has_ephemeral_cache else "the size of spec.storage"
        raise ModelServerError("InsufficientStorage", f"This model needs {mebibytes(needed)} of disk: raise {field}.")


def _container_resources(footprint: Footprint, memory: int, given: Resources, needs_disk: bool) -> Object:
    """Return one container's requests and limits, with the user's values over the computed ones."""
    # Always set requests: where the user gives only a limit, Kubernetes would make the request equal to it.
    requests = {"memory": _capped(memory, given.limits.get("memory"))}
    if "cpu" not in given.limits:
        requests["cpu"] = str(footprint.cores or "100m")
    if disk := footprint.parking_disk + footprint.scratch_disk + (footprint.disk if needs_disk else 0):
        requests[_EPHEMERAL_STORAGE] = _capped(disk, given.limits.get(_EPHEMERAL_STORAGE))
    limits = {}
    if footprint.sets_memory_limit:
        limits["memory"] = max(mebibytes(memory), given.requests.get("memory", 0), key=parse_quantity)
    resources: Object = {"requests": requests | given.requests, "limits": limits | given.limits}
    if given.claims:
        resources["claims"] = [claim.as_given() for claim in given.claims]
    return resources


def _capped(size: int, limit: int | str | None) -> int | str:
    """Return a size in bytes as a quantity, or the limit if that is lower."""
    if limit is None:
        return mebibytes(size)
    return min(limit, mebibytes(size), key=parse_quantity)
