"""Reads a pod's status: how far it has come, and what its containers are doing."""

import contextlib
import json
from typing import Literal

from modelserver_core import names
from modelserver_core.spec.status import FetchProgress
from modelserver_operator.state.objects import Object, condition, parse_time, phase_of

Stage = Literal["Pending", "Downloading", "Loading", "Ready"]

_OUR_CONTAINERS = ("resolve", "open-cache", "fetch", "engine", "server", names.ADAPTER_SYNC_CONTAINER, "worker")
_LONG_RUNNING_CONTAINERS = ("engine", "server", "worker")
# A container that ran for this long before it failed is not in a crash loop.
_STABLE_RUN_SECONDS = 600


def is_ready(pod: Object) -> bool:
    return condition(pod, "Ready").get("status") == "True"


def is_unschedulable(pod: Object) -> bool:
    return condition(pod, "PodScheduled").get("reason") == "Unschedulable"


def has_finished(pod: Object) -> bool:
    return phase_of(pod) in ("Succeeded", "Failed")


def is_waiting_for_sandbox(pod: Object) -> bool:
    """Return whether the pod has a node, but not yet its volumes and network."""
    return condition(pod, "PodReadyToStartContainers").get("status") == "False" and phase_of(pod) == "Pending"


def is_retrying_image_pull(pod: Object) -> bool:
    return any(waiting_state(item).get("reason") in ("ErrImagePull", "ImagePullBackOff") for item in containers(pod))


def stage_of(pod: Object) -> Stage:
    if is_ready(pod):
        return "Ready"
    fetch = find_container(pod, "fetch")
    has_nothing_to_fetch = not fetch and find_container(pod, "server")
    if _has_succeeded(fetch) or has_nothing_to_fetch:
        return "Loading"
    return "Downloading" if _is_running(fetch) else "Pending"


def success_message(pod: Object, container_name: str) -> str:
    """Return the termination message of a container that has succeeded, or an empty string."""
    container = find_container(pod, container_name)
    if not _has_succeeded(container):
        return ""
    return str(container["state"]["terminated"].get("message", ""))


def consecutive_failures(pod: Object) -> int:
    """Return how often the current container has failed: 0 while it runs, and 1 if its last run was a long one."""
    container = current_container(pod)
    terminated = last_termination(container)
    if _is_running(container) or not terminated:
        return 0
    run_seconds = parse_time(terminated.get("finishedAt")) - parse_time(terminated.get("startedAt"))
    if run_seconds >= _STABLE_RUN_SECONDS:
        return 1
    return int(container.get("restartCount", 0)) + 1


def restart_count(pod: Object) -> int:
    """Return how often the pod's containers have been restarted, or are about to be."""
    count = 0
    for container in containers(pod):
        if container["name"] in _LONG_RUNNING_CONTAINERS:
            is_down = last_termination(container) is not None and not _is_running(container)
            count += container.get("restartCount", 0) + (1 if is_down else 0)
    return count


def download_progress(log: bytes) -> FetchProgress | None:
    """Return the last valid progress line of a `fetch` container's log, which is untrusted."""
    for line in reversed(log.splitlines()):
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            return FetchProgress.model_validate(json.loads(line)["download"])
    return None


def containers(pod: Object) -> list[Object]:
    """Return the statuses of the pod's containers, in the order in which they start."""
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def find_container(pod: Object, name: str) -> Object:
    """Return the status of the container with this name, or an empty dictionary."""
    return next((item for item in containers(pod) if item["name"] == name), {})


def current_container(pod: Object) -> Object:
    """Return the status of the container that best explains the pod's state, or an empty dictionary.

    A sidecar runs beside the server, so this is the first unfinished container with an error, else the first of all.
    """
    unfinished = [item for item in containers(pod) if item["name"] in _OUR_CONTAINERS and not _is_done(item)]
    # While the server is down, the sidecar's probe fails too, so the sidecar's termination explains nothing.
    for container in unfinished:
        if container["name"] == "server" and last_termination(container) and not _is_running(container):
            return container
    for container in unfinished:
        if last_termination(container) or waiting_state(container).get("reason") not in (None, "PodInitializing"):
            return container
    return unfinished[0] if unfinished else {}


def last_termination(container: Object) -> Object | None:
    """Return how the container last ended. This stays while the next attempt runs, so the status does not flap."""
    current: Object | None = container.get("state", {}).get("terminated")
    previous: Object | None = container.get("lastState", {}).get("terminated")
    return current or previous


def waiting_state(container: Object) -> Object:
    """Return why the container is waiting, or an empty dictionary."""
    waiting: Object = container.get("state", {}).get("waiting", {})
    return waiting


def _is_running(container: Object) -> bool:
    return "running" in container.get("state", {})


def _is_done(container: Object) -> bool:
    return container["name"] not in _LONG_RUNNING_CONTAINERS and _has_succeeded(container)


def _has_succeeded(container: Object) -> bool:
    return bool(container.get("state", {}).get("terminated", {}).get("exitCode") == 0)
