"""Works out a ModelServer's status, with no I/O."""

from datetime import datetime

from modelserver_core.names import NAME_LABEL, child_name
from modelserver_core.status import Condition, DownloadStatus, Phase, Problem, Resolved, Status
from modelserver_operator import diagnosis, storage
from modelserver_operator.observed import REVISION_ANNOTATION, Object, Observed, annotation, condition
from modelserver_operator.plan import Plan

_WAITS = ("Unschedulable", "ClaimPending")
_STAGES: dict[diagnosis.Stage, str] = {
    "Loading": "The model is loading.",
    "Downloading": "The weights are being fetched, verified and, if need be, converted.",
    "Pending": "Waiting for a pod to start.",
}


def make_status(observed: Observed, plan: Plan, refusal: Problem | None, now: datetime) -> Status:
    """`refusal` is what the API server said, if it would not take the planned objects."""
    pods, wanted = observed.pods, plan.spec.replicas if plan.spec else 1
    current = [pod for pod in pods if annotation(pod, REVISION_ANNOTATION) == plan.revision]
    stages = [diagnosis.stage(pod) for pod in current]
    ready = sum(diagnosis.stage(pod) == "Ready" for pod in pods)
    transfers = [diagnosis.transfer(observed.fetch_logs.get(pod["metadata"]["name"], b"")) for pod in current]
    transfer = next(filter(None, transfers), None)
    # A download that moves has got past whatever ended its last try.
    troubled = [pod for pod, progress in zip(current, transfers, strict=True) if progress is None]
    problem = plan.obstacle or refusal or _problem(observed, plan, troubled)
    evicted = [pod for pod in observed.evicted_pods if annotation(pod, REVISION_ANNOTATION) == plan.revision]
    if evicted and wanted and not problem and "Ready" not in stages:
        problem = diagnosis.eviction(evicted[-1])
    stage: diagnosis.Stage = next((item for item in _STAGES if item in stages), "Pending")
    is_settled = stages.count("Ready") == len(pods) == wanted

    phase: Phase
    if ready and wanted:
        phase, why = "Degraded" if problem else "Ready", ("Serving", f"{ready} of {wanted} replicas answer.")
    elif problem:
        phase, why = "Pending" if problem.reason in _WAITS else "Failed", (problem.reason, problem.message)
    elif wanted and plan.revision is None:
        phase, why = "Pending", ("Resolving", "A Job is reading the model's headers.")
    elif wanted:
        phase, why = stage, (stage, _STAGES[stage])
    else:
        phase, why = "Sleeping", ("ScaledToZero", "spec.replicas is 0.")
    if problem:
        progress = problem.reason, problem.message
    elif is_settled:
        progress = "UpToDate", "Every replica runs the current spec."
    else:
        progress = "RollingOut", f"{stages.count('Ready')} of {wanted} replicas are ready with the current spec."
    health = (problem.reason, problem.message) if problem else ("Healthy", "Nothing needs attention.")

    namespace, name = observed.key
    backend = plan.spec.known_backend if plan.spec else None
    return Status(
        observed_generation=observed.resource["metadata"]["generation"],
        phase=phase,
        conditions=[
            _condition(observed, "Ready", bool(ready and wanted), *why, now),
            _condition(observed, "Progressing", not is_settled and not problem, *progress, now),
            _condition(observed, "Degraded", problem is not None, *health, now),
        ],
        url=f"http://{child_name(name)}.{namespace}.svc/v1",
        replicas=len(pods),
        ready_replicas=ready,
        selector=f"{NAME_LABEL}={child_name(name)}",
        resolved=plan.resolved or (Resolved(backend=backend) if backend else None),
        sizing=plan.sizing,
        download=DownloadStatus(**transfer.model_dump(), summary=transfer.in_words()) if transfer else None,
    )


def _problem(observed: Observed, plan: Plan, pods: list[Object]) -> Problem | None:
    failure = condition(observed.deployment or {}, "ReplicaFailure")
    if failure.get("status") == "True" and plan.revision:
        return diagnosis.refusal("Pod", failure.get("message", ""))
    watched = [plan.job, *observed.pods_of(plan.job)] if plan.job else pods
    uids = [item["metadata"].get("uid") for item in (*watched, *observed.claims.values()) if item]
    events = [event for event in observed.warnings if event["involvedObject"]["uid"] in uids]
    found = next(filter(None, [*map(diagnosis.problem, watched), *map(diagnosis.warning, events)]), None)
    return found and storage.explained(found, observed.claims)


def _condition(observed: Observed, kind: str, holds: bool, reason: str, message: str, now: datetime) -> Condition:
    before = condition(observed.resource, kind)
    unchanged = before.get("status") == str(holds)
    return Condition(
        type=kind,
        status="True" if holds else "False",
        reason=reason,
        message=message,
        last_transition_time=before["lastTransitionTime"] if unchanged else f"{now:%Y-%m-%dT%H:%M:%SZ}",
        observed_generation=observed.resource["metadata"]["generation"],
    )
