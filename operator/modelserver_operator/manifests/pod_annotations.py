"""Annotates live pods with what changes as a model scales. In the template, such a change would replace every pod."""

from modelserver_operator.manifests.child import annotate_pod
from modelserver_operator.state.objects import Object, annotation
from modelserver_operator.state.observed import Observed

_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_EVICTABLE_ANNOTATION = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


def set_deletion_costs(observed: Observed, replicas: int) -> list[tuple[Object, Object]]:
    """Return a (desired, live) pair for each pod if the autoscaler is about to remove some of them, but not all.

    Kubernetes then removes the least busy one.
    """
    if not observed.scaling or not observed.deployment:
        return []
    if not 0 < replicas < observed.deployment["spec"]["replicas"]:
        return []
    pairs = []
    for pod in observed.pods:
        requests = observed.scaling.requests_by_pod.get(pod["metadata"]["name"], 0)
        pairs.append((annotate_pod(pod, {_COST_ANNOTATION: str(requests)}), pod))
    return pairs


def allow_node_scale_down(observed: Observed, template: Object, replicas: int) -> list[tuple[Object, Object]]:
    """Return (desired, live) pairs that let the cluster autoscaler move a pod, as long as it is not the only replica.

    By default it never drains a node with a pod that has an emptyDir, and ours all do.
    """
    if annotation(template, _EVICTABLE_ANNOTATION) is not None:  # The user has decided.
        return []
    pairs = []
    for pod in observed.service_pods:
        volumes = [volume["name"] for volume in pod["spec"].get("volumes", ()) if _is_our_local_volume(volume)]
        wanted = ",".join(volumes) if replicas > 1 else ""
        if wanted != (annotation(pod, _EVICTABLE_ANNOTATION) or ""):
            pairs.append((annotate_pod(pod, {_EVICTABLE_ANNOTATION: wanted}), pod))
    return pairs


def _is_our_local_volume(volume: Object) -> bool:
    is_local = "emptyDir" in volume or "hostPath" in volume
    return is_local and volume["name"].startswith(("modelserver-", "engine-"))
