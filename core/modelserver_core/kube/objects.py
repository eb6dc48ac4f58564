"""Kubernetes objects as plain dictionaries: how to identify one, and where the API serves each kind."""

from typing import Any, NamedTuple
from urllib.parse import quote

from modelserver_core import names

Object = dict[str, Any]


class ObjectRef(NamedTuple):
    """Identifies one object."""

    kind: str
    namespace: str
    name: str


class ApiResource(NamedTuple):
    """Where the API serves one kind. The core group's name is empty."""

    group: str
    version: str
    plural: str


API_RESOURCES = {
    names.KIND: ApiResource(names.GROUP, names.VERSION, names.PLURAL),
    "Deployment": ApiResource("apps", "v1", "deployments"),
    "ReplicaSet": ApiResource("apps", "v1", "replicasets"),
    "ControllerRevision": ApiResource("apps", "v1", "controllerrevisions"),
    "Job": ApiResource("batch", "v1", "jobs"),
    "PodDisruptionBudget": ApiResource("policy", "v1", "poddisruptionbudgets"),
    "EndpointSlice": ApiResource("discovery.k8s.io", "v1", "endpointslices"),
    "HorizontalPodAutoscaler": ApiResource("autoscaling", "v2", "horizontalpodautoscalers"),
    "NetworkPolicy": ApiResource("networking.k8s.io", "v1", "networkpolicies"),
    "InferencePool": ApiResource("inference.networking.k8s.io", "v1", "inferencepools"),
    "LimitRange": ApiResource("", "v1", "limitranges"),
    "ResourceQuota": ApiResource("", "v1", "resourcequotas"),
    "Node": ApiResource("", "v1", "nodes"),
    "Lease": ApiResource("coordination.k8s.io", "v1", "leases"),
    "PersistentVolumeClaim": ApiResource("", "v1", "persistentvolumeclaims"),
    "ConfigMap": ApiResource("", "v1", "configmaps"),
    "Event": ApiResource("", "v1", "events"),
    "Secret": ApiResource("", "v1", "secrets"),
    "Service": ApiResource("", "v1", "services"),
    "Pod": ApiResource("", "v1", "pods"),
}


def api_path(kind: str, namespace: str, name: str = "") -> str:
    """Return the URL path of an object or, with no name, of its collection. No namespace means the whole cluster."""
    group, version, plural = API_RESOURCES[kind]
    path = f"/apis/{group}/{version}" if group else f"/api/{version}"
    if namespace:
        path += f"/namespaces/{namespace}"
    path += f"/{plural}"
    if name:
        # A name may come from an annotation, which anyone who can create a pod can write.
        path += f"/{quote(name, safe='')}"
    return path


def ref_of(item: Object) -> ObjectRef:
    return ObjectRef(item["kind"], item["metadata"]["namespace"], item["metadata"]["name"])


def resource_version(item: Object | None) -> int:
    """Return the object's resourceVersion as a number, or 0 if there is no object."""
    return int(item["metadata"]["resourceVersion"]) if item else 0
