"""What the operator's informer watches and caches, and which ModelServer each change concerns."""

from collections.abc import Callable

from modelserver_core import names
from modelserver_core.kube.cache import InformerCache
from modelserver_operator.manifests.drift import reclaim_managed_fields
from modelserver_operator.manifests.wake_endpoints import SLICE_MANAGER_LABEL
from modelserver_operator.state.objects import OWNER_ANNOTATION, Key, Object, annotation

SELECTORS = {
    names.KIND: "",
    "Deployment": names.NAME_LABEL,
    "ReplicaSet": names.NAME_LABEL,
    "Pod": names.NAME_LABEL,
    "Service": names.NAME_LABEL,
    "Job": names.NAME_LABEL,
    "ControllerRevision": names.NAME_LABEL,
    "ConfigMap": names.NAME_LABEL,
    "PodDisruptionBudget": names.NAME_LABEL,
    "NetworkPolicy": names.NAME_LABEL,
    "EndpointSlice": f"{SLICE_MANAGER_LABEL}={names.GROUP}",
}
"""The watched kinds, each with its label selector."""


def make_cache(enqueue: Callable[[Key], None]) -> InformerCache:
    """Return an informer cache that enqueues a ModelServer whenever it or one of its objects changes."""

    def on_change(old: Object | None, new: Object | None) -> None:
        for item in (old, new):
            owner = _owner_key(item) if item else None
            if owner:
                enqueue(owner)

    return InformerCache(on_change, transform=_drop_managed_fields)


def _owner_key(item: Object) -> Key | None:
    name = item["metadata"]["name"] if item["kind"] == names.KIND else annotation(item, OWNER_ANNOTATION)
    return Key(item["metadata"]["namespace"], name) if name else None


def _drop_managed_fields(item: Object) -> Object:
    """Save memory: managedFields is large, and only needed to take back a field that someone else has set."""
    if not reclaim_managed_fields(item):
        item["metadata"].pop("managedFields", None)
    return item
