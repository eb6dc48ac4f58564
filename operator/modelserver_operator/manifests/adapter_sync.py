"""Builds what a model's pods need to follow `spec.adapters`: a container that fetches them, and its volumes.

The server reads requests from anyone, so it gets neither the download's credentials nor the right to write the cache.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath

from modelserver_core import names
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.workload import Pod
from modelserver_operator.manifests import pod_base, volumes
from modelserver_operator.manifests.limit_fitting import fit_to_namespace
from modelserver_operator.settings import Settings
from modelserver_operator.state.namespace_limits import NamespaceLimits
from modelserver_operator.state.objects import Object

_LIST_VOLUME = "modelserver-adapters"
_SYNC_VOLUME = "modelserver-adapters-tmp"
# It mostly waits, and only a download takes it near its limits.
_REQUESTS = {"cpu": "5m", "memory": "32Mi"}
_LIMITS = {"cpu": "250m", "memory": "384Mi"}


def add_adapter_sync(
    pod_spec: Object, name: str, spec: Spec, pod: Pod, claims: Sequence[str], rules: NamespaceLimits, settings: Settings
) -> None:
    """Add the container beside the server. `claims` are those that the pod mounts only for its adapters."""
    [server] = pod_spec["containers"]
    # Optional, since a model gets its ConfigMap only with its first adapter.
    config_map = {"name": names.adapter_list_name(name), "optional": True}
    pod_spec["volumes"] += [{"name": _LIST_VOLUME, "configMap": config_map}, {"name": _SYNC_VOLUME, "emptyDir": {}}]
    list_folder = str(PurePosixPath(names.ADAPTER_LIST_FILE).parent)
    list_mount = {"name": _LIST_VOLUME, "mountPath": list_folder, "readOnly": True}
    server["volumeMounts"] += [
        list_mount,
        {"name": _SYNC_VOLUME, "mountPath": names.ADAPTER_SYNC_FOLDER, "readOnly": True},
    ]

    _, source_mounts = volumes.source_volumes(spec, has_cache_volume=True)
    mounts = [*source_mounts, {"name": volumes.CACHE_VOLUME, "mountPath": names.CACHE_FOLDER}, list_mount]
    for index, claim in enumerate(claims):
        volume_name = f"modelserver-adapters-{index}"
        pod_spec["volumes"].append(
            {"name": volume_name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
        )
        mounts.append({"name": volume_name, "mountPath": volumes.claim_folder(name, spec, claim), "readOnly": True})

    container = pod_base.build_container(
        names.ADAPTER_SYNC_CONTAINER, "sync-adapters", pod, server["image"], settings, mounts, tmp_volume=_SYNC_VOLUME
    )
    container |= pod_base.download_environment(spec, pod, settings)
    container["resources"] = fit_to_namespace(_resources(server["resources"]), rules)
    pod_spec["containers"].append(container)


def _resources(server: Object) -> Object:
    """Follow the server, so that the pod keeps its QoS class, and passes a quota that asks for a CPU limit."""
    if "cpu" not in server["limits"]:
        return {"requests": dict(_REQUESTS), "limits": {"memory": _LIMITS["memory"]}}
    limits = {name: server["limits"].get(name, 0) for name in _LIMITS}
    is_guaranteed = all(
        parse_quantity(server["requests"].get(name, limit)) == parse_quantity(limit) for name, limit in limits.items()
    )
    return {"requests": dict(_LIMITS if is_guaranteed else _REQUESTS), "limits": dict(_LIMITS)}
