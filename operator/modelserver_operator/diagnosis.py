"""Reads what a pod is doing, and why it is stuck. What a container reports is untrusted."""

from typing import Literal

from pydantic import ValidationError

from modelserver_core.status import Problem, Resolved
from modelserver_operator.observed import Object, condition

Stage = Literal["Pending", "Downloading", "Loading", "Ready"]

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_SETUP_REASONS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


def stage(pod: Object) -> Stage:
    if condition(pod, "Ready").get("status") == "True":
        return "Ready"
    fetch = _container(pod, "fetch")
    if _has_succeeded(fetch):
        return "Loading"
    return "Downloading" if "running" in fetch.get("state", {}) else "Pending"


def resolved(pod: Object) -> Resolved | None:
    fetch = _container(pod, "fetch")
    try:
        return Resolved.model_validate_json(fetch["state"]["terminated"]["message"]) if _has_succeeded(fetch) else None
    except (KeyError, ValidationError):
        return None


def problem(pod: Object) -> Problem | None:
    if stage(pod) == "Ready":
        return None
    if (scheduled := condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        return Problem.of("Unschedulable", f"No node has room for the pod: {scheduled.get('message', '')}")
    container = _container(pod, "server" if stage(pod) == "Loading" else "fetch")
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _IMAGE_REASONS:
        return Problem.of(
            "ImageUnavailable",
            f"The node cannot get {container.get('image')}: push it to a registry and set the chart's image.registry, "
            "or load it onto the node.",
        )
    if waiting.get("reason") in _SETUP_REASONS:
        return Problem.of("ContainerSetupFailed", f"The container cannot start: {waiting.get('message', '')}")
    # The last failure stands while the next try runs, so that the status does not flap.
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    return _failure(container["name"], ended) if ended else None


def _failure(name: str, ended: Object) -> Problem:
    if ended.get("reason") == "OOMKilled":
        return Problem.of("OOMKilled", f"The {name} container ran out of memory: raise spec.resources.limits.memory.")
    try:
        return Problem.model_validate_json(ended.get("message", ""))
    except ValidationError:
        message = f"The {name} container exited with status {ended.get('exitCode')}: see `kubectl logs -c {name}`."
        return Problem.of("ContainerFailed", message)


def _container(pod: Object, name: str) -> Object:
    status = pod.get("status", {})
    statuses = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    return next((item for item in statuses if item["name"] == name), {})


def _has_succeeded(container: Object) -> bool:
    return bool(container.get("state", {}).get("terminated", {}).get("exitCode") == 0)
