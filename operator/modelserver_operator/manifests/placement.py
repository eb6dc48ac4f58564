"""Builds the tolerations and affinities that decide on which nodes pods run."""

import contextlib
import copy
from collections.abc import Sequence

from modelserver_core import names
from modelserver_core.spec.workload import Pod
from modelserver_operator.state.objects import Object

# Kubernetes takes about 50 s to declare a node lost, and by default leaves its pods there for 300 s more.
_LOST_NODE_TOLERATION_SECONDS = 10
_LOST_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def with_lost_node_tolerations(pod: Pod) -> list[Object]:
    """Return the user's tolerations, and a short one for each lost-node taint that the user's do not cover."""
    tolerations = list(pod.tolerations)
    for taint in _LOST_NODE_TAINTS:
        if not any(_tolerates(toleration, taint) for toleration in pod.tolerations):
            tolerations.append(
                {
                    "key": taint,
                    "operator": "Exists",
                    "effect": "NoExecute",
                    "tolerationSeconds": _LOST_NODE_TOLERATION_SECONDS,
                }
            )
    return tolerations


def on_architectures(pod: Pod, architectures: Sequence[str]) -> Pod:
    """Keep a pod on the nodes that can run our image. Nothing is known about an image that the user names."""
    if pod.image:
        return pod
    platform = [
        {"key": "kubernetes.io/os", "operator": "In", "values": ["linux"]},
        {"key": "kubernetes.io/arch", "operator": "In", "values": list(architectures)},
    ]
    affinity = copy.deepcopy(pod.affinity)
    # A malformed affinity is left as it is, for the API server to explain.
    with contextlib.suppress(AttributeError, TypeError):
        required = affinity.setdefault("nodeAffinity", {}).setdefault(_REQUIRED, {})
        # A node needs to match only one of the terms, so each of them gets the rule.
        for term in required.setdefault("nodeSelectorTerms", [{}]):
            term["matchExpressions"] = term.get("matchExpressions", []) + platform
    return pod.model_copy(update={"affinity": affinity})


def prefer_other_nodes(affinity: Object, labels: dict[str, str]) -> Object:
    """Add a preference for nodes with no pod of these labels, unless the user has an anti-affinity of their own."""
    preference = {"weight": 100, "podAffinityTerm": _same_node_as(labels)}
    return {"podAntiAffinity": {_PREFERRED: [preference]}} | affinity


def require_same_node(affinity: Object, child_name: str) -> Object:
    """Add a rule to run on the node of the model's pods. Elsewhere, a pod would wait forever for their volume."""
    pod_affinity = affinity.get("podAffinity", {})
    terms = [*pod_affinity.get(_REQUIRED, ()), _same_node_as({names.NAME_LABEL: child_name})]
    return affinity | {"podAffinity": pod_affinity | {_REQUIRED: terms}}


def count_canary_as_same_model(affinity: Object, name: str) -> None:
    """Widen the rule of `require_same_node`, in place, for a canary's pod.

    The first pod on a volume can be scheduled only if it matches the rule itself.
    """
    labels = [names.child_name(name), names.canary_label(name)]
    for term in affinity.get("podAffinity", {}).get(_REQUIRED, ()):
        if term == _same_node_as({names.NAME_LABEL: names.child_name(name)}):
            term["labelSelector"] = {
                "matchExpressions": [{"key": names.NAME_LABEL, "operator": "In", "values": labels}]
            }


def _tolerates(toleration: Object, taint: str) -> bool:
    """Return whether the toleration covers a NoExecute taint. An empty key or effect matches every one."""
    return toleration.get("key") in (taint, None, "") and toleration.get("effect", "") in ("NoExecute", "")


def _same_node_as(labels: dict[str, str]) -> Object:
    return {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
