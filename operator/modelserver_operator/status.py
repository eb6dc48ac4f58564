"""Computes a ModelServer's status from its observed state and its plan. Pure."""

from modelserver_core import names
from modelserver_core.spec.status import (
    AutoscalingStatus,
    DownloadStatus,
    Phase,
    Problem,
    Resolved,
    RolloutStatus,
    Status,
)
from modelserver_operator.plan import Plan
from modelserver_operator.rollout import summary
from modelserver_operator.rollout.revision_problems import job_problem, revision_problem
from modelserver_operator.settings import Settings
from modelserver_operator.spec_warnings import spec_warnings
from modelserver_operator.state.auth import auth_problem
from modelserver_operator.state.conditions import ConditionValue, build_condition, degraded_value, outcome_conditions
from modelserver_operator.state.kstatus import Outcome, has_waited_for, outcome_of_problem
from modelserver_operator.state.objects import Object, is_owned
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


def make_status(observed: Observed, plan: Plan, apply_problem: Problem | None, settings: Settings) -> Status:
    """Compute the status. `apply_problem` is why one of the plan's objects could not be written."""
    problem = plan.blocking_problem or apply_problem or _job_or_pod_problem(observed, plan)
    degradation = _rollback_problem(plan) or problem
    # A failed adapter needs attention, but holds up no rollout.
    needs_attention = degradation or plan.adapters.problem
    phase, ready = _phase_and_readiness(observed, plan, problem, is_degraded=needs_attention is not None)
    service_name = names.child_name(observed.key.name)
    last_good = plan.rollout.history.last_good
    warnings = spec_warnings(observed, plan.spec, settings) if plan.spec else []
    scaling = observed.scaling
    rollout = summary.rollout_status(plan.rollout, observed, plan.spec) if plan.spec else None
    progressing = _progressing(observed, plan, rollout, degradation)
    obstacle = _rollback_problem(plan) or plan.blocking_problem or apply_problem or _problem_of_spec(observed, plan)
    conditions = [
        build_condition(observed, "Ready", ready),
        build_condition(observed, "Progressing", progressing),
        build_condition(observed, "Degraded", degraded_value(needs_attention)),
        *outcome_conditions(observed, _outcome(observed, plan, progressing, obstacle)),
    ]
    if unenforced := auth_problem(observed):
        # The Degraded condition is left alone: it would hide the cause, and make a sound rollout look failed.
        value = ConditionValue(True, "OldPodsServe", unenforced.message)
        conditions.insert(0, build_condition(observed, unenforced.reason, value))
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
        readiness=f"{_count_ready(observed.service_pods)}/{_desired_replicas(plan)}",
        selector=f"{names.NAME_LABEL}={service_name}",
        resolved=_resolved(plan),
        sizing=plan.sizing,
        adapters=list(plan.adapters.statuses) or None,
        shards=shard_placement(observed) or None,
        download=_download(observed, plan),
        autoscaling=AutoscalingStatus(replicas=scaling.replicas, wake_port=scaling.wake_port) if scaling else None,
        inference_pool=_inference_pool_name(observed, plan),
        adopted_from=observed.resource.get("status", {}).get("adoptedFrom"),
    )


def make_deleting_status(observed: Observed) -> Status:
    """Compute the status of a ModelServer whose deletion a finalizer holds up."""
    metadata = observed.resource["metadata"]
    ready = _count_ready(observed.service_pods)
    message = f"It is being deleted, and waits for its finalizers: {', '.join(metadata.get('finalizers', ()))}."
    conditions = [
        build_condition(observed, "Ready", ConditionValue(ready > 0, "Deleting", message)),
        build_condition(observed, "Progressing", ConditionValue(True, "Deleting", message)),
        build_condition(observed, "Degraded", degraded_value(None)),
        *outcome_conditions(observed, Outcome("Reconciling", "Deleting", message)),
    ]
    stored = observed.resource.get("status", {})
    return Status(
        observed_generation=metadata["generation"],
        phase="Terminating",
        conditions=conditions,
        url=stored.get("url"),
        replicas=len(observed.service_pods),
        ready_replicas=ready,
        readiness=f"{ready}/0",
        selector=stored.get("selector"),
        adopted_from=stored.get("adoptedFrom"),
    )


def _outcome(observed: Observed, plan: Plan, progressing: ConditionValue, obstacle: Problem | None) -> Outcome:
    is_overdue = plan.spec is not None and has_waited_for(observed, plan.spec.rollout.deadline_seconds)
    if plan.is_paused:
        return Outcome("Reconciling", progressing.reason, progressing.message)
    if obstacle:
        return outcome_of_problem(obstacle, is_overdue)
    if progressing.is_true:
        return Outcome("Reconciling", progressing.reason, progressing.message)
    if plan.job or plan.is_resolve_queued or not _is_up_to_date(observed, plan):
        return Outcome("Reconciling", "RollingOut", "Pods of an earlier spec have a problem, and are being replaced.")
    for adapter in plan.adapters.statuses:
        if adapter.reason:
            cause = Problem.of(adapter.reason, f"The adapter {adapter.name} has failed. {adapter.message}")
            return outcome_of_problem(cause, is_overdue)
        if adapter.state == "Loading":
            return Outcome("Reconciling", "LoadingAdapters", f"The adapter {adapter.name} is being loaded.")
    return Outcome("Reconciled", progressing.reason, progressing.message)


def _inference_pool_name(observed: Observed, plan: Plan) -> str | None:
    """Return the pool's name for as long as one may exist. Pools are not watched, so this is how one is remembered."""
    if plan.spec is None:
        stored: str | None = observed.resource.get("status", {}).get("inferencePool")
        return stored
    exists = observed.inference_pool is not None and is_owned(observed.inference_pool, observed.resource)
    is_wanted = plan.spec.inference_pool is not None and observed.serves_inference_pools
    return names.child_name(observed.key.name) if exists or is_wanted else None


def _job_or_pod_problem(observed: Observed, plan: Plan) -> Problem | None:
    problem = job_problem(observed, plan.job) if plan.job else None
    if problem or plan.running is None or _is_resolving_first_model(plan):
        return problem
    problem = summary.check_failure_or_obstacle(plan.rollout, observed) or revision_problem(observed, plan.running)
    behind_service = plan.rollout.history.behind_service
    if problem is None and behind_service and behind_service is not plan.running:
        return revision_problem(observed, behind_service)
    return problem


def _problem_of_spec(observed: Observed, plan: Plan) -> Problem | None:
    """Leave out the problems of an earlier spec's pods, which this spec may be the fix for."""
    if plan.job:
        return job_problem(observed, plan.job)
    if plan.running is None or plan.running.id != plan.target_revision_id:
        return None
    # A model whose replicas all run the spec has got where it should, whatever happened to a pod on the way.
    if _is_up_to_date(observed, plan):
        return None
    return summary.check_failure_or_obstacle(plan.rollout, observed) or revision_problem(observed, plan.running)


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
) -> tuple[Phase, ConditionValue]:
    desired = _desired_replicas(plan)
    ready = _count_ready(observed.service_pods)
    if ready and desired:
        serving = ConditionValue(True, "Serving", f"{min(ready, desired)} of {desired} replicas answer.")
        return "Degraded" if is_degraded else "Ready", serving
    if problem:
        phase: Phase = "Pending" if problem.reason in _PENDING_REASONS else "Failed"
        return phase, ConditionValue(False, problem.reason, problem.message)
    if not desired:
        message = "A request will wake it." if observed.scaling else "spec.replicas is 0."
        return "Sleeping", ConditionValue(False, "ScaledToZero", message)

    if plan.rollout.check_run:
        return "Loading", ConditionValue(False, "Checking", "The model is running spec.rollout.checks.")

    stages = [stage_of(pod) for pod in _current_pods(observed, plan)]
    awaits_resolution = plan.job is not None or plan.running is None
    if _is_resolving_first_model(plan) or (awaits_resolution and not stages):
        return "Pending", ConditionValue(False, "Resolving", "A Job is reading the model's headers.")
    furthest: Stage = next((stage for stage in _STAGE_MESSAGES if stage in stages), "Pending")
    return furthest, ConditionValue(False, furthest, _STAGE_MESSAGES[furthest])


def _progressing(
    observed: Observed, plan: Plan, rollout: RolloutStatus | None, degradation: Problem | None
) -> ConditionValue:
    reason, message = _progress(observed, plan, rollout, degradation)
    return ConditionValue(reason in _PROGRESSING_REASONS, reason, message)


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
    if not desired and (plan.job or plan.is_resolve_queued):
        return "RollingOut", "It has no replicas, and a Job checks that the model can be found and served."
    if not _is_up_to_date(observed, plan):
        updated = _count_updated(observed, plan)
        if not desired:
            return "RollingOut", "It is scaling to zero, and its pods are stopping."
        if updated > desired:
            return "RollingOut", f"It is scaling down from {updated} replicas to {desired}."
        return "RollingOut", f"{updated} of {desired} replicas are ready with the current spec."
    if delay := plan.rollout.upgrade_delay:
        return delay, _UPGRADE_MESSAGES[delay]
    return "UpToDate", "Every replica runs the current spec."


def _is_up_to_date(observed: Observed, plan: Plan) -> bool:
    """Return whether the model has exactly the wanted pods, all ready and running the spec."""
    return _count_updated(observed, plan) == len(observed.pods) == _desired_replicas(plan)


def _count_updated(observed: Observed, plan: Plan) -> int:
    if plan.target_revision_id is None:  # Until the spec has a revision, no pod runs it.
        return 0
    return _count_ready([pod for pod in _current_pods(observed, plan) if not observed.is_canary(pod)])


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
