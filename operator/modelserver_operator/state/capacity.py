"""Works out what a pod asks of a node, and whether stopping an old pod could ever make room for it."""

import re
from collections import defaultdict

from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.status import Problem
from modelserver_operator.state.objects import Object, condition

# Since Kubernetes 1.33, the scheduler ends its message like this if the pod is larger than every node.
_NO_NODE_COULD_HOLD_IT = re.compile(r"preemption: [^:]*: \d+ Preemption is not helpful for scheduling\.?$")
_QUOTA_AMOUNTS = re.compile(r"requested: (?P<requested>\S+), used: \S+, limited: (?P<limited>\S+)")


def lacking_requests(pod: Object) -> dict[str, int | str]:
    """Return the largest container's request for each resource that the scheduler finds too little of."""
    lacking = {}
    for name in re.findall(r"Insufficient ([\w./-]*\w)", condition(pod, "PodScheduled").get("message", "")):
        containers = [*pod["spec"].get("initContainers", ()), *pod["spec"].get("containers", ())]
        amounts = [_requests(container)[name] for container in containers if name in _requests(container)]
        if amounts:
            lacking[name] = max(amounts, key=parse_quantity)
    return lacking


def is_too_large(pod: Object, nodes: list[Object]) -> bool:
    """Return whether an unschedulable pod would not fit on these nodes if empty. With none, the scheduler says."""
    if not nodes:
        return bool(_NO_NODE_COULD_HOLD_IT.search(condition(pod, "PodScheduled").get("message", "")))
    needed = _pod_requests(pod)
    for node in nodes:
        allocatable = node["status"]["allocatable"]
        if all(amount <= parse_quantity(allocatable.get(name, 0)) for name, amount in needed.items()):
            return False
    return True


def exceeds_whole_quota(problem: Problem) -> bool:
    """Return whether the API server has refused a pod that would be over the quota even as the only one."""
    amounts = _QUOTA_AMOUNTS.search(problem.message)
    if amounts is None:
        return False
    requested, limited = (dict(re.findall(r"([^,=]+)=([^,]+)", text)) for text in amounts.groups())
    return any(parse_quantity(requested[name]) > parse_quantity(limited[name]) for name in requested.keys() & limited)


def _pod_requests(pod: Object) -> dict[str, float]:
    """Add up the containers that run together. Any other init container runs alone, before them."""
    init_containers = pod["spec"].get("initContainers", ())
    sidecars = [container for container in init_containers if container.get("restartPolicy") == "Always"]
    total: defaultdict[str, float] = defaultdict(float)
    for container in (*sidecars, *pod["spec"].get("containers", ())):
        for name, amount in _requests(container).items():
            total[name] += parse_quantity(amount)
    for container in init_containers:
        for name, amount in _requests(container).items():
            total[name] = max(total[name], parse_quantity(amount))
    return total


def _requests(container: Object) -> dict[str, int | str]:
    requests: dict[str, int | str] = container.get("resources", {}).get("requests", {})
    return requests
