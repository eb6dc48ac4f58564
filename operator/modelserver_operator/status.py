"""Computes a ModelServer's status from its observed state and its plan. Pure."""

from typing import NamedTuple

from modelserver_core import names
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import (
    AutoscalingStatus,
    Condition,
    DownloadStatus,
    Phase,
    Problem,
    Resolved,
    RolloutStatus,
    Status,
)
from modelserver_operator.manifests import volumes
from modelserver_operator.plan import Plan
from modelserver_operator.rollout import summary
from modelserver_operator.rollout.revision_problems import job_problem, revision_problem
from modelserver_operator.settings import Settings
from modelserver_operator.state.auth import auth_problem
from modelserver_operator.state.objects import Object, condition, format_time
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pods import Stage, is_ready, stage_of
from modelserver_operator.state.shards import shard_placement

# With one of these problems the phase is Pending, not Failed.
_PENDING_REASONS = ("Unschedulable", "ClaimPending")
# From the most advanced stage to the least.
_STAGE_MESSAGES: dict[Stage, str] = {
    "Loading": "The model is loading.",
    "Downloading": "The weights are being fetched, verified and, if need be, converted.",
    "Pending": "Waiting for a pod to start.",
}
_PROGRESSING_REASONS = ("RollingOut", "Checking", "Canary", "CanaryPaused", "Soaking", "UpgradeQueued")
_UPGRADE_MESSAGES = {
    "UpgradeQueued": "The operator or its settings have changed, and models get new pods a few at a time.",
    "UpgradeHeld": "The operator or its settings have changed, but new pods cannot start beside the old ones. "
    f"To replace them all the same, set the annotation {names.RESTART_ANNOTATION} to a new value.",
}


class _ConditionValue(NamedTuple):
    """A condition without its type and timestamps."""

    is_true: bool
    reason: str
    message: str


def make_status(observed: Observed, plan: Plan, apply_problem: Problem | None, settings: Settings) -> Status:
    """Compute the status. `apply_problem` is why one of the plan's objects could not be written."""
    problem = plan.blocking_problem or apply_problem or _job_or_pod_problem(observed, plan)
    degradation = _rollback_problem(plan) or problem
    # A failed adapter needs attention, but holds up no rollout.
    needs_attention = degradation or plan.adapters.problem
    phase, ready = _phase_and_readiness(observed, plan, problem, is_degraded=needs_attention is not None)
    service_name = names.child_name(observed.key.name)
    last_good = plan.rollout.history.last_good
    warnings = _autoscaling_warnings(observed, plan.spec, settings) if plan.spec else []
    scaling = observed.scaling
    rollout = summary.rollout_status(plan.rollout, observed, plan.spec) if plan.spec else None
    conditions = [
        _build_condition(observed, "Ready", ready),
        _build_condition(observed, "Progressing", _progressing(observed, plan, rollout, degradation)),
        _build_condition(observed, "Degraded", _degraded(needs_attention)),
    ]
    if unenforced := auth_problem(observed):
        # The Degraded condition is left alone: it would hide the cause, and make a sound rollout look failed.
        value = _ConditionValue(True, "OldPodsServe", unenforced.message)
        conditions.insert(0, _build_condition(observed, unenforced.reason, value))
        warnings.insert(0, unenforced)
        phase = "Degraded"
    return Status(
        observed_generation=observed.resource["metadata"]["generation"],
        phase=phase,
        conditions=conditions,
        warnings=warnings or None,
        url=f"http://{service_name}.{observed.key.namespace}.svc/v1",
        service_name=service_name,
        current_revision=last_good.id if last_good else None,
        target_revision=plan.target_revision_id,
        rollout=rollout,
        replicas=len(observed.service_pods),
        ready_replicas=_count_ready(observed.service_pods),
        selector=f"{names.NAME_LABEL}={service_name}",
        resolved=_resolved(plan),
        sizing=plan.sizing,
        adapters=list(plan.adapters.statuses) or None,
        shards=shard_placement(observed) or None,
        download=_download(observed, plan),
        autoscaling=AutoscalingStatus(replicas=scaling.replicas, wake_port=scaling.wake_port) if scaling else None,
    )


def _job_or_pod_problem(observed: Observed, plan: Plan) -> Problem | None:
    problem = job_problem(observed, plan.job) if plan.job else None
    if problem or plan.running is None or _is_resolving_first_model(plan):
        return problem
    problem = summary.check_failure_or_obstacle(plan.rollout, observed) or revision_problem(observed, plan.running)
    behind_service = plan.rollout.history.behind_service
    if problem is None and behind_service and behind_service is not plan.running:
        return revision_problem(observed, behind_service)
    return problem


def _is_resolving_first_model(plan: Plan) -> bool:
    """Return whether a Job runs and no revision has ever served. Any pods then say nothing about the new model."""
    return plan.job is not None and plan.rollout.history.last_good is None


def _rollback_problem(plan: Plan) -> Problem | None:
    cause = plan.rollout.rollback_cause
    if cause is None:
        return None
    lead = "The last good revision stays until the spec changes. The new one failed with"
    return Problem.of("RolledBack", f"{lead} {cause.reason}: {cause.message}")


def _phase_and_readiness(
    observed: Observed, plan: Plan, problem: Problem | None, is_degraded: bool
) -> tuple[Phase, _ConditionValue]:
    desired = _desired_replicas(plan)
    ready = _count_ready(observed.service_pods)
    if ready and desired:
        serving = _ConditionValue(True, "Serving", f"{ready} of {desired} replicas answer.")
        return "Degraded" if is_degraded else "Ready", serving
    if problem:
        phase: Phase = "Pending" if problem.reason in _PENDING_REASONS else "Failed"
        return phase, _ConditionValue(False, problem.reason, problem.message)
    if not desired:
        message = "A request will wake it." if observed.scaling else "spec.replicas is 0."
        return "Sleeping", _ConditionValue(False, "ScaledToZero", message)

    if plan.rollout.check_run:
        return "Loading", _ConditionValue(False, "Checking", "The model is running spec.rollout.checks.")

    stages = [stage_of(pod) for pod in _current_pods(observed, plan)]
    awaits_resolution = plan.job is not None or plan.running is None
    if _is_resolving_first_model(plan) or (awaits_resolution and not stages):
        return "Pending", _ConditionValue(False, "Resolving", "A Job is reading the model's headers.")
    furthest: Stage = next((stage for stage in _STAGE_MESSAGES if stage in stages), "Pending")
    return furthest, _ConditionValue(False, furthest, _STAGE_MESSAGES[furthest])


def _progressing(
    observed: Observed, plan: Plan, rollout: RolloutStatus | None, degradation: Problem | None
) -> _ConditionValue:
    reason, message = _progress(observed, plan, rollout, degradation)
    return _ConditionValue(reason in _PROGRESSING_REASONS, reason, message)


def _progress(
    observed: Observed, plan: Plan, rollout: RolloutStatus | None, degradation: Problem | None
) -> tuple[str, str]:
    """Return the reason and the message of the Progressing condition."""
    if plan.is_paused:
        return "Paused", f"Nothing is changed until the annotation {names.PAUSED_ANNOTATION} is removed."
    if degradation:
        return degradation.reason, degradation.message
    desired = _desired_replicas(plan)
    if desired and rollout and plan.spec and (stage := summary.describe_progress(rollout, plan.spec)):
        return stage
    promoted = [pod for pod in _current_pods(observed, plan) if not observed.is_canary(pod)]
    # Until the spec has a revision, no pod runs it.
    updated = _count_ready(promoted) if plan.target_revision_id else 0
    if not updated == len(observed.pods) == desired:
        return "RollingOut", f"{updated} of {desired} replicas are ready with the current spec."
    if delay := plan.rollout.upgrade_delay:
        return delay, _UPGRADE_MESSAGES[delay]
    return "UpToDate", "Every replica runs the current spec."


def _degraded(degradation: Problem | None) -> _ConditionValue:
    if degradation:
        return _ConditionValue(True, degradation.reason, degradation.message)
    return _ConditionValue(False, "Healthy", "Nothing needs attention.")


def _build_condition(observed: Observed, condition_type: str, value: _ConditionValue) -> Condition:
    previous = condition(observed.resource, condition_type)
    is_unchanged = previous.get("status") == str(value.is_true)
    return Condition(
        type=condition_type,
        status="True" if value.is_true else "False",
        reason=value.reason,
        message=value.message,
        last_transition_time=previous["lastTransitionTime"] if is_unchanged else format_time(observed.now),
        observed_generation=observed.resource["metadata"]["generation"],
    )


def _autoscaling_warnings(observed: Observed, spec: Spec, settings: Settings) -> list[Problem]:
    """Return the ways in which `spec.autoscaling` probably does not work as the user intends."""
    if spec.autoscaling is None:
        return []
    if observed.scaling is None:
        message = "A HorizontalPodAutoscaler sets spec.replicas, so spec.autoscaling does nothing: remove one of them."
        return [Problem.of("ExternalAutoscaler", message)]
    warnings = []
    if observed.scaling.is_load_unknown:
        message = (
            "A pod does not tell its load, so none is removed: let the operator's namespace reach port "
            f"{names.PORT} of the model's pods, which must be of this release."
        )
        warnings.append(Problem.of("LoadUnknown", message))
    may_sleep = spec.autoscaling.min_replicas == 0
    if may_sleep and not observed.scaling.gateway_addresses:
        message = "No gateway is there to wake this model, so it is not put to sleep: see the chart's gateway.enabled."
        warnings.append(Problem.of("NoGateway", message))
    if may_sleep and not volumes.weights_outlive_pods(spec, settings):
        message = "Each waking downloads the weights again: set spec.storage, or the chart's nodeCache.enabled."
        warnings.append(Problem.of("NoLastingCache", message))
    return warnings


def _resolved(plan: Plan) -> Resolved | None:
    """Return what the running revision serves or, before there is one, the backend if the spec alone decides it."""
    if plan.running and plan.running.pods.resolved:
        return plan.running.pods.resolved
    backend = plan.spec.known_backend if plan.spec else None
    return Resolved(backend=backend) if backend else None


def _download(observed: Observed, plan: Plan) -> DownloadStatus | None:
    for pod in _current_pods(observed, plan):
        if progress := observed.download_progress_of(pod):
            return DownloadStatus(**progress.model_dump(), summary=progress.in_words())
    return None


def _current_pods(observed: Observed, plan: Plan) -> list[Object]:
    """Return the pods of the running revision."""
    return observed.pods_of_revision(plan.running.id) if plan.running else []


def _desired_replicas(plan: Plan) -> int:
    return plan.spec.replicas if plan.spec else 1


def _count_ready(pods: list[Object]) -> int:
    return len([pod for pod in pods if is_ready(pod)])
