"""Remediation for pods that a container restart has not fixed: a higher memory limit, or a new pod."""

import copy
import math
from typing import NamedTuple

from modelserver_core import names
from modelserver_core.sizing.footprint import mebibytes
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.status import Problem
from modelserver_operator.manifests.resources import as_strings
from modelserver_operator.rollout.revisions import Revision, RevisionPods, RevisionStatus
from modelserver_operator.state.events import Event
from modelserver_operator.state.hashing import digest
from modelserver_operator.state.objects import REVISION_ANNOTATION, Object
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pod_problems import oom_killed_at, pod_problem
from modelserver_operator.state.pods import consecutive_failures, is_ready, stage_of

CRASH_LOOP_FAILURES = 3
_MEMORY_RAISE_FACTOR = 1.5
_MAX_MEMORY_RAISES = 3
# A pod that ran out of memory is soon ready again, and the user should still get to see why it restarted.
_OOM_VISIBLE_SECONDS = 3600
_MIN_BACKOFF_SECONDS = 60
_MAX_BACKOFF_SECONDS = 3600
_BACKOFF_RESET_SECONDS = 6 * 3600
# With one of these, a new pod would only download the same weights and fail in the same way.
_REASONS_A_NEW_POD_CANNOT_FIX = (
    "OOMKilled",
    "InsufficientMemory",
    "UnsupportedArchitecture",
    "UnsupportedQuantization",
    "UnsupportedTask",
    "UnsupportedTokenizer",
    "NotAModel",
    "InvalidSpec",
    "InvalidTemplate",
    "ContextTooLong",
    "EngineExposed",
)


class PodReplacement(NamedTuple):
    """The pods to delete so that the Deployment replaces them, and the revision with that recorded."""

    revision: Revision
    pods: list[Object]
    events: list[Event]


def raise_memory_limit(pods: RevisionPods) -> RevisionPods:
    """Return the pods with one more raise of our containers' memory limit.

    The engine still sizes its KV cache by the original limit, which is in the manifest, so the raise is all headroom.
    """
    template = copy.deepcopy(pods.template)
    for container in _engine_containers(template):
        resources = container["resources"]
        old_limit = resources["limits"]["memory"]
        resources["limits"]["memory"] = _raised(old_limit)
        if resources["requests"]["memory"] == old_limit:
            resources["requests"]["memory"] = _raised(old_limit)
    template["metadata"]["annotations"][REVISION_ANNOTATION] = digest(template)
    sizing = pods.sizing
    if sizing:
        sizing = sizing.model_copy(update=as_strings(template["spec"]["containers"][0]["resources"]))
    return pods.model_copy(update={"template": template, "sizing": sizing, "memory_raises": pods.memory_raises + 1})


def may_raise_memory(pods: RevisionPods, observed: Observed) -> bool:
    if not pods.has_computed_memory_limit or pods.memory_raises >= _MAX_MEMORY_RAISES:
        return False
    maximum = observed.namespace_limits.maximum.get("memory")
    if maximum is None:
        return True
    raised = _engine_containers(raise_memory_limit(pods).template)
    return all(parse_quantity(item["resources"]["limits"]["memory"]) <= parse_quantity(maximum) for item in raised)


def revision_with_more_memory(revision: Revision, observed: Observed) -> Revision | None:
    """Return a successor with a higher memory limit, if a pod ran out of memory and we may raise the limit."""
    if not any(map(oom_killed_at, observed.pods_of_revision(revision.id))):
        return None
    if not may_raise_memory(revision.pods, observed):
        return None
    old = revision.status
    status = RevisionStatus(intent_hash=old.intent_hash, resolution_name=old.resolution_name, purpose=old.purpose)
    return Revision(raise_memory_limit(revision.pods), status)


def memory_raised_event(raised: Revision) -> Event:
    return Event("Warning", "MemoryRaised", f"A pod ran out of memory, so the limit is now {_memory_limit(raised)}.")


def out_of_memory_problem(revision: Revision, pods: list[Object], now: float) -> Problem | None:
    """Return advice on the memory limit, if one of these pods ran out of memory lately or is still down from it."""
    if not any(_has_visible_oom_kill(pod, now) for pod in pods):
        return None
    limit = _memory_limit(revision)
    if limit is None:
        return Problem.of("OOMKilled", "A pod ran out of its node's memory: raise spec.resources.requests.memory.")
    cause = f"A pod ran out of memory at {limit}"
    if revision.pods.memory_raises >= _MAX_MEMORY_RAISES:
        cause += ", the most that the operator gives by itself"
    remedy = f"set spec.resources.limits.memory to {_raised(limit)}"
    sizing = revision.pods.sizing
    if sizing and sizing.context_length:
        # Otherwise the engine would spend the added memory on a longer context.
        remedy += f", and spec.contextLength to {sizing.context_length}"
    return Problem.of("OOMKilled", f"{cause}: {remedy}.")


def replace_crash_looping_pods(revision: Revision, observed: Observed) -> PodReplacement:
    """Choose the pods to replace, with exponential backoff. Only a new pod runs `fetch`, which verifies the weights."""
    pods = observed.pods_of_revision(revision.id)
    if any(map(is_ready, pods)):
        revision = revision.with_status(last_problem=None)
    seconds_since_last = observed.now - revision.status.replaced_at
    replacements = revision.status.replacements if seconds_since_last < _BACKOFF_RESET_SECONDS else 0
    if replacements and seconds_since_last < _backoff_seconds(replacements):
        return PodReplacement(revision, [], [])

    crash_looping = []
    problems = []
    events = []
    for pod in pods:
        if problem := _crash_loop_problem(pod):
            crash_looping.append(pod)
            problems.append(problem)
            events.append(Event("Warning", "PodReplaced", f"{pod['metadata']['name']}: {problem.message}"))
    if problems:
        revision = revision.with_status(
            replacements=replacements + 1, replaced_at=observed.now, last_problem=problems[0]
        )
    return PodReplacement(revision, crash_looping, events)


def _engine_containers(template: Object) -> list[Object]:
    """Return the containers that are sized for our engine."""
    containers = [*template["spec"].get("initContainers", ()), *template["spec"]["containers"]]
    return [item for item in containers if item["name"] not in ("engine", names.ADAPTER_SYNC_CONTAINER)]


def _backoff_seconds(replacements: int) -> float:
    doubled: int = _MIN_BACKOFF_SECONDS * 2 ** (replacements - 1)
    return min(doubled, _MAX_BACKOFF_SECONDS)


def _crash_loop_problem(pod: Object) -> Problem | None:
    """Return why the pod keeps failing to load the model, if a new pod might do better."""
    problem = pod_problem(pod)
    if problem is None or problem.reason in _REASONS_A_NEW_POD_CANNOT_FIX or stage_of(pod) != "Loading":
        return None
    if problem.reason == "WeightsDamaged" or consecutive_failures(pod) >= CRASH_LOOP_FAILURES:
        return problem
    return None


def _has_visible_oom_kill(pod: Object, now: float) -> bool:
    killed_at = oom_killed_at(pod)
    if killed_at is None:
        return False
    return not is_ready(pod) or now < killed_at + _OOM_VISIBLE_SECONDS


def _raised(limit: int | str) -> str:
    return mebibytes(math.ceil(parse_quantity(limit) * _MEMORY_RAISE_FACTOR))


def _memory_limit(revision: Revision) -> str | None:
    server = revision.pods.template["spec"]["containers"][0]
    limit = server["resources"].get("limits", {}).get("memory")
    return None if limit is None else str(limit)
