"""What ails a revision or a resolve Job as a whole, and whether waiting could mend it."""

from modelserver_core.resource import Spec
from modelserver_core.status import Problem
from modelserver_operator import diagnosis, healing, storage
from modelserver_operator.observed import REVISION_ANNOTATION, Object, Observed, annotation, condition, seconds
from modelserver_operator.revisions import Revision

# These often end with no change to the spec, so only the deadline ends the wait.
_PASSING = (
    *("Unschedulable", "Unreachable", "SecretNotFound", "AccessDenied", "DiskFull", "VolumeUnwritable"),
    *("StorageFailed", "WeightsDamaged"),
)
_UNSTARTED = ("ImageUnavailable", "ContainerSetupFailed")
_UNSTARTED_SECONDS = 30


def of_revision(observed: Observed, revision: Revision) -> Problem | None:
    pods, deployment = observed.revision_pods(revision.id), observed.deployment
    if deployment and annotation(deployment["spec"]["template"], REVISION_ANNOTATION) == revision.id:
        failure = condition(deployment, "ReplicaFailure")
        if failure.get("status") == "True":
            return diagnosis.refusal("Pod", failure.get("message", ""))
    # A download that moves has got past whatever ended its last try.
    stuck = [pod for pod in pods if not diagnosis.transfer(observed.fetch_logs.get(pod["metadata"]["name"], b""))]
    problem = _first(observed, stuck)
    if memory := healing.memory_problem(revision, pods, observed.now):
        return memory if problem is None or problem.reason == "OOMKilled" else problem
    if problem or any(map(diagnosis.is_ready, pods)) or not (deployment and deployment["spec"]["replicas"]):
        return problem
    evicted = [pod for pod in observed.evicted_pods if annotation(pod, REVISION_ANNOTATION) == revision.id]
    return diagnosis.eviction(evicted[-1]) if evicted else revision.verdict.last_failure


def of_job(observed: Observed, job: Object) -> Problem | None:
    return _first(observed, [job, *observed.pods_of(job)])


def lasting(pods: list[Object], now: float) -> Problem | None:
    """A failure that has come three times in a row, or a container that has had long enough to be created."""
    for pod in pods:
        if (problem := diagnosis.problem(pod)) and problem.reason not in _PASSING:
            age = now - seconds(pod.get("status", {}).get("startTime"))
            if diagnosis.failures(pod) >= 3 or (problem.reason in _UNSTARTED and age >= _UNSTARTED_SECONDS):
                return problem
    return None


def overdue(since: float, problem: Problem | None, spec: Spec, now: float) -> Problem | None:
    deadline = spec.rollout.deadline_seconds
    if now < since + deadline:
        return None
    cause = (
        f"{problem.reason}: {problem.message}" if problem else "Raise spec.rollout.deadlineSeconds if it needs more."
    )
    return Problem.of("DeadlineExceeded", f"No new pod was ready within {deadline} s. {cause}")


def _first(observed: Observed, watched: list[Object]) -> Problem | None:
    uids = [item["metadata"].get("uid") for item in (*watched, *observed.claims.values()) if item]
    events = [event for event in observed.warnings if event["involvedObject"]["uid"] in uids]
    found = next(filter(None, [*map(diagnosis.problem, watched), *map(diagnosis.warning, events)]), None)
    return found and storage.explained(found, observed.claims)
