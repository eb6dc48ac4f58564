"""What the operator's informer watches and caches, and which ModelServer each change concerns."""

from collections import defaultdict

from modelserver_core import names
from modelserver_core.kube.cache import InformerCache
from modelserver_operator.kube.work_queue import Enqueue, Priority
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
    "HorizontalPodAutoscaler": "",
    "LimitRange": "",
    "ResourceQuota": "",
}
"""The watched kinds, each with its label selector."""


_NAMESPACE_RULES = ("LimitRange", "ResourceQuota")


def make_cache(enqueue: Enqueue) -> InformerCache:
    """Return an informer cache that enqueues a ModelServer whenever something changes that its plan rests on."""
    models_by_namespace: defaultdict[str, set[str]] = defaultdict(set)

    def on_change(old: Object | None, new: Object | None) -> None:
        items = [_trimmed(item) for item in (old, new) if item]
        kind, namespace = items[0]["kind"], items[0]["metadata"]["namespace"]
        is_spec_unchanged = len(items) == 2 and items[0].get("spec") == items[1].get("spec")
        if kind in (*_NAMESPACE_RULES, "HorizontalPodAutoscaler") and is_spec_unchanged:
            return  # Their statuses change all the time.
        if kind in _NAMESPACE_RULES:
            for model in models_by_namespace[namespace]:
                enqueue(Key(namespace, model), Priority.BACKGROUND)
            return
        if kind == names.KIND and new:
            models_by_namespace[namespace].add(new["metadata"]["name"])
        elif kind == names.KIND:
            models_by_namespace[namespace].discard(items[0]["metadata"]["name"])
        is_edit = kind == names.KIND and len(items) == 2 and not is_spec_unchanged
        for item in items:
            if name := _model_name(item):
                enqueue(Key(namespace, name), Priority.URGENT if is_edit else Priority.NORMAL)

    return InformerCache(on_change, transform=_trimmed)


def namespace_rules(cache: InformerCache, kind: str, namespace: str) -> list[Object]:
    """Return a namespace's LimitRanges or its ResourceQuotas. The cache keeps no labels of theirs."""
    return cache.with_label(kind, namespace, "")


def has_external_autoscaler(cache: InformerCache, key: Key) -> bool:
    """Return whether a HorizontalPodAutoscaler targets the ModelServer. KEDA creates one too."""
    return bool(cache.with_label("HorizontalPodAutoscaler", key.namespace, key.name))


def _model_name(item: Object) -> str | None:
    if item["kind"] == names.KIND:
        return str(item["metadata"]["name"])
    if item["kind"] == "HorizontalPodAutoscaler":
        target = item["spec"]["scaleTargetRef"]
        return str(target["name"]) if target["kind"] == names.KIND else None
    return annotation(item, OWNER_ANNOTATION)


def _trimmed(item: Object) -> Object:
    """Return what is worth caching of an object."""
    identity = {name: item["metadata"][name] for name in ("namespace", "name", "uid", "resourceVersion")}
    if item["kind"] in _NAMESPACE_RULES:
        return {"kind": item["kind"], "metadata": identity, "spec": item.get("spec", {})}
    if item["kind"] == "HorizontalPodAutoscaler":
        # Labelled with its target, so that the cache's index finds it.
        metadata = identity | {"labels": {names.NAME_LABEL: _model_name(item) or ""}}
        return {"kind": item["kind"], "metadata": metadata, "spec": {"scaleTargetRef": item["spec"]["scaleTargetRef"]}}
    # managedFields is large, and only needed to take back a field that someone else has set.
    if not reclaim_managed_fields(item):
        item["metadata"].pop("managedFields", None)
    return item
