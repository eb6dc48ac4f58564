"""Finds what is wrong with a revision or a resolve Job as a whole, and whether waiting could still fix it."""

from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import Problem
from modelserver_operator.rollout import remediation
from modelserver_operator.rollout.revisions import Revision
from modelserver_operator.state import api_problems
from modelserver_operator.state.claims import attribute_to_claim
from modelserver_operator.state.objects import REVISION_ANNOTATION, Object, annotation, condition, parse_time
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pod_problems import eviction_problem, pod_problem
from modelserver_operator.state.pods import consecutive_failures, is_ready, is_retrying_image_pull

# These often end with no change to the spec, so only the rollout's deadline ends the wait.
_TRANSIENT_REASONS = (
    "Unschedulable",
    "Unreachable",
    "RateLimited",
    "SecretNotFound",
    "AccessDenied",
    "DiskFull",
    "VolumeUnwritable",
    "StorageFailed",
    "WeightsDamaged",
)
# With these the container never starts, so there are no restarts to count.
_CANNOT_START_REASONS = ("ImageUnavailable", "ContainerSetupFailed")
_CANNOT_START_SECONDS = 30
_MAX_FAILED_PULLS = 3


def revision_problem(observed: Observed, revision: Revision) -> Problem | None:
    """Return the problem that best explains why a revision's pods are not all healthy."""
    pods = observed.pods_of_revision(revision.id)
    if problem := _pod_creation_problem(observed, revision, pods):
        return problem
    # A download that makes progress has got past whatever ended its last attempt.
    without_progress = [pod for pod in pods if not observed.download_progress_of(pod)]
    problem = _first_problem(observed, [*without_progress, *observed.workers_of(*pods)])
    problem = problem or _upstream_problem(observed, pods)
    if problem is None or problem.reason == "OOMKilled":
        # Prefer this problem, because its message includes the memory figures.
        problem = remediation.out_of_memory_problem(revision, pods, observed.now) or problem
    if problem:
        return problem

    wants_pods = any(live and live["spec"]["replicas"] for live in (observed.deployment, observed.canary_deployment))
    if not wants_pods or any(map(is_ready, pods)):
        return None
    # Until a pod is ready, show what ended the previous one.
    evicted = [pod for pod in observed.evicted_pods if annotation(pod, REVISION_ANNOTATION) == revision.id]
    return eviction_problem(evicted[-1]) if evicted else revision.status.last_problem


def job_problem(observed: Observed, job: Object) -> Problem | None:
    return _first_problem(observed, [job, *observed.pods_of_job(job)])


def permanent_problem(observed: Observed, pods: list[Object]) -> Problem | None:
    """Return a problem of these pods or their workers that has lasted too long to be worth more waiting."""
    for pod in (*pods, *observed.workers_of(*pods)):
        problem = pod_problem(pod)
        if problem and _is_permanent(observed, pod, problem):
            return problem
    return None


def deadline_problem(since: float, cause: Problem | None, spec: Spec, now: float) -> Problem | None:
    """Return a DeadlineExceeded problem if the rollout's deadline, counted from `since`, has passed."""
    deadline = spec.rollout.deadline_seconds
    if now < since + deadline:
        return None
    detail = f"{cause.reason}: {cause.message}" if cause else "Raise spec.rollout.deadlineSeconds if it needs more."
    return Problem.of("DeadlineExceeded", f"No new pod was ready within {deadline} s. {detail}")


def _pod_creation_problem(observed: Observed, revision: Revision, pods: list[Object]) -> Problem | None:
    """Return why the revision's ReplicaSet, or one of its workers' Deployments, cannot create pods."""
    # Not the model's Deployment, which also repeats the failure of an earlier revision's ReplicaSet.
    creators = observed.replica_sets_of_revision(revision.id)
    for pod in pods:
        creators += observed.worker_deployments_of(pod)
    for creator in creators:
        replica_failure = condition(creator, "ReplicaFailure")
        if replica_failure.get("status") == "True":
            return api_problems.rejected_object("Pod", replica_failure.get("message", ""))
    return None


def _upstream_problem(observed: Observed, pods: list[Object]) -> Problem | None:
    for pod in pods:
        load = observed.loads.get(pod["metadata"]["name"])
        if load and load.upstream_error:
            return Problem.of("UpstreamUnavailable", f"No upstream can serve: {load.upstream_error}")
    return None


def _first_problem(observed: Observed, items: list[Object]) -> Problem | None:
    """Return the first problem in these objects' statuses, else in the Events about them or the model's claims."""
    uids = [item["metadata"].get("uid") for item in (*items, *observed.claims.values()) if item]
    events = [event for event in observed.warning_events if event["involvedObject"]["uid"] in uids]
    for problem in (*map(pod_problem, items), *map(api_problems.event_problem, events)):
        if problem:
            return attribute_to_claim(problem, observed.claims)
    return None


def _is_permanent(observed: Observed, pod: Object, problem: Problem) -> bool:
    if problem.reason in _TRANSIENT_REASONS:
        return False
    if is_retrying_image_pull(pod):
        return _failed_pulls(observed, pod) >= _MAX_FAILED_PULLS
    if problem.reason in _CANNOT_START_REASONS:
        return observed.now >= parse_time(pod.get("status", {}).get("startTime")) + _CANNOT_START_SECONDS
    return consecutive_failures(pod) >= remediation.CRASH_LOOP_FAILURES


def _failed_pulls(observed: Observed, pod: Object) -> int:
    count = 0
    for event in observed.warning_events:
        if event["involvedObject"]["uid"] == pod["metadata"]["uid"] and "to pull image" in event.get("message", ""):
            count += event.get("count", 1)
    return count
