"""Explains why a pod is not ready. What a container reports about itself is untrusted."""

import re

from pydantic import ValidationError

from modelserver_core.spec.status import Problem
from modelserver_operator.state import pods
from modelserver_operator.state.capacity import lacking_requests
from modelserver_operator.state.namespace_limits import describe_amounts
from modelserver_operator.state.objects import Object, condition, parse_time

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_SETUP_REASONS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_PLACEMENT_REASONS = ("Unschedulable", "ClaimNotShareable", "QuotaExceeded")
_NO_CAPACITY = re.compile("Insufficient|Too many pods|anti-affinity|topology spread|free ports|exceeded quota")


def pod_problem(pod: Object) -> Problem | None:
    """Return why the pod cannot start or keeps failing, if its status says."""
    # The resolve Job's pod has no readiness probe, so it is ready whenever it runs.
    if pods.is_ready(pod) and not pods.find_container(pod, "resolve"):
        return None
    if pods.is_unschedulable(pod):
        scheduled = condition(pod, "PodScheduled")
        cause = "No node has room for the pod"
        if lacking := lacking_requests(pod):
            cause += f", which requests {describe_amounts(lacking)} (see spec.resources.requests)"
        return Problem.of("Unschedulable", f"{cause}: {scheduled.get('message', '')}")
    container = pods.current_container(pod)
    waiting = pods.waiting_state(container)
    if waiting.get("reason") in _IMAGE_REASONS:
        return Problem.of(
            "ImageUnavailable",
            f"The node cannot get {container.get('image')}: push it to a registry and set the chart's image.registry, "
            "or load it onto the node.",
        )
    if secret := re.fullmatch(r'secret "(.+)" not found', waiting.get("message", "")):
        return Problem.of("SecretNotFound", f"There is no Secret {secret[1]} here: create it, and the model goes on.")
    if waiting.get("reason") in _SETUP_REASONS:
        return Problem.of("ContainerSetupFailed", f"The container cannot start: {waiting.get('message', '')}")
    terminated = pods.last_termination(container)
    return _termination_problem(container["name"], terminated) if terminated else None


def crash_problem(pod: Object) -> Problem:
    """Return why a pod that had been ready was restarted, even if it is ready again."""
    container = pods.current_container(pod)
    cause = _termination_problem(container.get("name", "server"), pods.last_termination(container) or {})
    return Problem.of("Crashed", f"{pod['metadata']['name']} crashed after it was ready. {cause.message}")


def eviction_problem(pod: Object) -> Problem:
    """Return why a pod was evicted. A kubelet evicts pods before its disk is completely full."""
    message = pod["status"].get("message", "")
    if "ephemeral" in message or "DiskPressure" in message:
        return Problem.of("DiskFull", f"The node's disk has too little room, so give the model spec.storage: {message}")
    return Problem.of("Evicted", f"The node evicted a pod: {message}")


def oom_killed_at(pod: Object) -> float | None:
    """Return when the `fetch` or `server` container ran out of memory, if that is how it last ended."""
    for container in pods.containers(pod):
        terminated = pods.last_termination(container)
        if container["name"] not in ("fetch", "server") or not terminated:
            continue
        if _termination_problem(container["name"], terminated).reason == "OOMKilled":
            # Never 0, so that a kill with no timestamp is still true.
            return parse_time(terminated.get("finishedAt")) or 1
    return None


def is_lack_of_capacity(problem: Problem) -> bool:
    """Return whether stopping another pod could solve the problem. It cannot if no node matches at all."""
    return problem.reason in _PLACEMENT_REASONS and bool(_NO_CAPACITY.search(problem.message))


def _termination_problem(name: str, terminated: Object) -> Problem:
    """Return why the container with this name ended: an OOM kill, its own report, or else its exit code."""
    if terminated.get("reason") == "OOMKilled" and terminated.get("exitCode"):
        field = {"engine": "spec.sidecar", "worker": "spec.sharding"}.get(name, "spec")
        message = f"The {name} container ran out of memory: raise {field}.resources.limits.memory."
        return Problem.of("OOMKilled", message)
    try:
        return Problem.model_validate_json(terminated.get("message", ""))
    except ValidationError:
        message = f"The {name} container exited with status {terminated.get('exitCode')}: see `kubectl logs -c {name}`."
        return Problem.of("ContainerFailed", message)
