"""`modelserver plan`: estimates a model's resources with the operator's own arithmetic, without a cluster."""

from typing import Any

from modelserver_cli.terminal.output import format_bytes, print_data, print_table
from modelserver_cli.terminal.output_format import OutputFormat
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.resource import ModelServer, Spec
from modelserver_operator.manifests import resolve_job
from modelserver_operator.manifests.resources import compute_resources
from modelserver_operator.state.objects import Object
from modelserver_serving.weights.resolve import resolve

# This node has so many cores that the model alone decides the CPU request. It lacks bfloat16, which would save memory.
_GENERIC_NODE = {"node_cores": 64, "node_has_bfloat16": False}


def show_plan(resources: list[ModelServer], output: OutputFormat) -> None:
    """Print what one replica of each model needs."""
    estimates = [_estimate(resource) for resource in resources]
    if output != OutputFormat.text:
        print_data(estimates[0] if len(estimates) == 1 else estimates, output)
        return
    for estimate in estimates:
        _print_estimate(estimate)


def resolve_for_generic_node(spec: Spec) -> Resolution:
    """Do the resolve Job's work here, with a result that does not depend on this machine's processor."""
    if spec.remote:
        return resolve_job.REMOTE
    # What the user's own image can load is as unknown here as what a sidecar can.
    has_own_engine = spec.sidecar is not None or spec.pod.image is not None
    resolution = resolve(spec.for_weights, for_sidecar=has_own_engine)
    resolution.check_task(spec.task)
    return resolution.model_copy(update=_GENERIC_NODE)


def _estimate(resource: ModelServer) -> dict[str, Any]:
    """Return what one replica needs, in the form of `--output json`."""
    spec = resource.spec
    resolution = resolve_for_generic_node(spec)
    volume_bytes = parse_quantity(spec.storage.size) if spec.storage and spec.storage.size else None
    needs = compute_resources(spec, resolution, volume_bytes, has_ephemeral_cache=False)
    parts_with_resources = [part for part in (spec, spec.sidecar, spec.sharding) if part is not None]
    estimate: dict[str, Any] = {
        "name": resource.metadata.name,
        "backend": "sidecar" if spec.sidecar else resolution.resolved.backend,
        "revision": resolution.resolved.pin,
        "converts": resolution.converts,
        "downloadBytes": resolution.download_bytes,
        "diskBytes": needs.disk,
        "parkingDiskBytes": needs.parking_disk,
        "contextLength": needs.status.context_length,
        **_memory_and_cores(needs.server),
        "fetchMemoryBytes": _memory_and_cores(needs.fetch)["memoryBytes"],
        "usesGpu": any(part.resources.wants_gpu for part in parts_with_resources),
    }
    if spec.sharding:
        estimate["workers"] = _memory_and_cores(needs.worker_or_sidecar) | {"count": spec.sharding.workers}
    if spec.sidecar:
        estimate["engine"] = _memory_and_cores(needs.worker_or_sidecar)
    return estimate


def _memory_and_cores(resources: Object) -> dict[str, float]:
    """Return what a container reserves: its requests, or its limits where it has no request."""
    reserved = resources["limits"] | resources["requests"]
    return {"memoryBytes": int(parse_quantity(reserved["memory"])), "cores": parse_quantity(reserved["cpu"])}


def _print_estimate(estimate: dict[str, Any]) -> None:
    conversion = ", after conversion" if estimate["converts"] else ""
    print(f"{estimate['name']}, on {estimate['backend']}{conversion}. Each replica needs:")

    memory = format_bytes(estimate["memoryBytes"])
    if estimate["usesGpu"]:
        memory += ", besides the GPU's, which is not estimated"
    rows = [("memory", memory)]
    if estimate["fetchMemoryBytes"] > estimate["memoryBytes"]:
        rows.append(("while fetching", format_bytes(estimate["fetchMemoryBytes"])))
    if workers := estimate.get("workers"):
        rows.append((f"each of {workers['count']} workers", _format_memory_and_cores(workers)))
    elif engine := estimate.get("engine"):
        rows.append(("its engine", _format_memory_and_cores(engine)))
    rows.append(("cores", f"{estimate['cores']:g}"))
    disk = format_bytes(estimate["diskBytes"])
    download = format_bytes(estimate["downloadBytes"])
    rows.append(("disk", f"{disk}, for a download of {download}"))
    if estimate["parkingDiskBytes"]:
        rows.append(("parking", f"{format_bytes(estimate['parkingDiskBytes'])} of disk, for idle conversations"))
    if estimate["contextLength"]:
        rows.append(("context", f"{estimate['contextLength']} tokens"))
    # The empty first column indents the table.
    print_table(("", label, value) for label, value in rows)


def _format_memory_and_cores(container: dict[str, float]) -> str:
    return f"{format_bytes(container['memoryBytes'])}, {container['cores']:g} cores"
