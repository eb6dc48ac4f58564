"""Decides which objects to write and delete for one ModelServer, given its observed state. Pure."""

from dataclasses import dataclass, field, replace

from modelserver_core import names
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError, Problem, Sizing
from modelserver_operator.adapters import AdapterPlan, plan_adapters
from modelserver_operator.manifests import drift, resolve_job, shard_workers, volumes
from modelserver_operator.manifests.canary import build_canary_deployment, build_canary_service
from modelserver_operator.manifests.deployment import build_deployment
from modelserver_operator.manifests.disruption_budget import build_disruption_budget
from modelserver_operator.manifests.inference_pool import build_inference_pool
from modelserver_operator.manifests.pod_annotations import allow_node_scale_down, set_deletion_costs
from modelserver_operator.manifests.service import build_service
from modelserver_operator.manifests.wake_endpoints import build_wake_slice
from modelserver_operator.rollout import remediation, revisions, stages, strategy, verdicts
from modelserver_operator.rollout.desired_revision import build_desired_revision, hash_attempt, hash_intent
from modelserver_operator.rollout.replicas import divide_replicas
from modelserver_operator.rollout.revision_problems import deadline_problem, job_problem, permanent_problem
from modelserver_operator.rollout.revisions import History, Rejection, Revision
from modelserver_operator.rollout.strategy import RolloutState
from modelserver_operator.settings import Settings
from modelserver_operator.state import api_problems
from modelserver_operator.state.claims import missing_claim_problem, source_access_scope
from modelserver_operator.state.objects import Object, annotation, is_owned, parse_time, phase_of
from modelserver_operator.state.observed import Observed

_DesiredAndLive = tuple[Object, Object | None]


@dataclass(frozen=True)
class Plan:
    """What one reconcile writes and deletes, and the facts that the status needs."""

    spec: Spec | None = None
    """None if the spec is not valid."""
    changes: tuple[Object, ...] = ()
    """The desired objects that differ from the live ones, in the order in which they must be written."""
    removals: tuple[Object, ...] = ()
    blocking_problem: Problem | None = None
    """What keeps the spec from being carried out."""
    job: Object | None = None
    """The resolve Job, while the plan is waiting for it."""
    is_resolve_queued: bool = False
    """Whether the resolve Job has to wait for a slot."""
    rollout: RolloutState = field(default_factory=RolloutState)
    target_revision_id: str | None = None
    """The revision that the spec asks for."""
    is_paused: bool = False
    adapters: AdapterPlan = field(default_factory=AdapterPlan)

    @property
    def running(self) -> Revision | None:
        return self.rollout.history.running

    @property
    def sizing(self) -> Sizing | None:
        return self.running.pods.sizing if self.running else None

    def with_changes(self, *pairs: _DesiredAndLive) -> "Plan":
        """Add each desired object that differs from its live one."""
        changes = [desired for desired, live in pairs if not drift.is_up_to_date(desired, live)]
        return replace(self, changes=(*self.changes, *changes))

    def with_removals(self, *items: Object) -> "Plan":
        return replace(self, removals=(*self.removals, *items))


def make_plan(observed: Observed, spec: Spec, settings: Settings) -> Plan:
    """Plan one reconcile: the Service and the claim, then resolving, the rollout's decisions, and the pods."""
    resource = observed.resource
    pairs: list[_DesiredAndLive] = [(build_service(resource, spec), observed.service)]
    # The claims as they will be once this plan is applied.
    claims = dict(observed.claims)
    if claim_name := volumes.cache_claim_name(observed.key.name, spec):
        live_claim = claims[claim_name]
        if claim := volumes.build_cache_claim(resource, spec, settings, claim_name, live_claim):
            pairs.append((claim, live_claim))
            claims[claim_name] = claim
    for live in (observed.deployment, *(live for _, live in pairs)):
        if live is not None and not is_owned(live, resource):
            return plan_standstill(Plan(spec, blocking_problem=api_problems.name_conflict(live)), observed)

    intent_hash = hash_intent(observed, spec)
    attempt_hash = hash_attempt(intent_hash, spec)
    rollout = strategy.mark_good_if_proved(_load_history(observed, spec, intent_hash), observed, spec, attempt_hash)
    resolution = resolve_job.stored_resolution(observed, spec)
    adapters = plan_adapters(observed, spec, resolution)
    if annotation(resource, names.PAUSED_ANNOTATION) not in (None, "false"):
        return plan_standstill(
            Plan(spec, rollout=rollout, is_paused=True, adapters=AdapterPlan(statuses=adapters.statuses)), observed
        )

    missing_claim = missing_claim_problem({name: claims[name] for name in volumes.claim_names(observed.key.name, spec)})
    plan = Plan(spec, blocking_problem=missing_claim, rollout=rollout, adapters=adapters)
    plan = plan.with_changes(*pairs, *adapters.objects)
    plan = _plan_inference_pool(plan, observed, spec)
    plan = _plan_resolve_job(plan, observed, spec, settings, resolution, attempt_hash)
    desired = None
    if resolution and not plan.blocking_problem:
        with_claims = replace(observed, claims=claims)
        try:
            desired = build_desired_revision(with_claims, spec, resolution, settings, intent_hash, rollout.history)
        except ModelServerError as error:
            plan = _handle_unfit_model(plan, error.problem, intent_hash, attempt_hash)
    plan = _plan_rollout(plan, desired, observed, spec, attempt_hash)

    # A volume that only one pod can mount must be released for the resolve Job to read it.
    job_needs_volume = plan.job and source_access_scope(spec, claims) == "pod"
    return _plan_workload(plan, observed, spec, replicas=0 if job_needs_volume else spec.replicas)


def plan_standstill(plan: Plan, observed: Observed) -> Plan:
    """Plan the one thing that is kept up even while nothing else may change: a sleeping model's way to the gateway.

    Gateway pods come and go, and a stale address would send requests and their keys to whichever pod has it now.
    """
    if observed.wake_slice is None:
        return plan
    return _sync_optional(plan, observed, build_wake_slice(observed), observed.wake_slice)


def _load_history(observed: Observed, spec: Spec, intent_hash: str) -> History:
    history = revisions.read_history(observed)
    if observed.deployment and not history.all:
        is_resolved = resolve_job.stored_resolution(observed, spec) is not None
        return revisions.adopt_deployment(observed, intent_hash, is_resolved)
    return history


def _plan_inference_pool(plan: Plan, observed: Observed, spec: Spec) -> Plan:
    if not observed.serves_inference_pools:
        return plan
    pool = build_inference_pool(observed.resource, spec.inference_pool) if spec.inference_pool else None
    return _sync_optional(plan, observed, pool, observed.inference_pool)


def _plan_resolve_job(
    plan: Plan, observed: Observed, spec: Spec, settings: Settings, resolution: Resolution | None, attempt_hash: str
) -> Plan:
    """Run the resolve Job if the spec needs one, and remove every other Job.

    It runs even for a model with no replicas, so that a fault shows now and not when the model is needed.
    """
    jobs = observed.owned(observed.jobs)
    if stored := observed.stored_revision(resolve_job.resolution_name(observed.resource, spec)):
        plan = plan.with_changes((resolve_job.with_current_metadata(observed.resource, stored), stored))
    if resolution or plan.blocking_problem or plan.rollout.is_spec_rejected:
        return plan.with_removals(*jobs)
    desired = resolve_job.build_job(observed, spec, settings)
    live = next((job for job in jobs if job["metadata"]["name"] == desired["metadata"]["name"]), None)
    plan = plan.with_removals(*(job for job in jobs if job is not live))
    if live is None and not spec.replicas and not observed.may_resolve:
        return replace(plan, is_resolve_queued=True)
    if live is None:
        return replace(plan.with_changes((desired, None)), job=desired)
    return _follow_resolve_job(plan, observed, spec, live, attempt_hash)


def _follow_resolve_job(plan: Plan, observed: Observed, spec: Spec, job: Object, attempt_hash: str) -> Plan:
    """Store the Job's result, go on waiting for it, or reject an edit whose model cannot be resolved."""
    pods = observed.pods_of_job(job)
    if resolution := resolve_job.reported_resolution(pods):
        # Stored now and used by the next reconcile: pods must never run on a result that could still be lost.
        stored = resolve_job.build_stored_resolution(observed.resource, spec, resolution)
        return replace(plan.with_changes((stored, None)), job=job)

    no_report = None
    if job.get("status", {}).get("succeeded"):
        if not pods:  # The result went with the pod, so run the Job again.
            return plan.with_removals(job)
        if all(phase_of(pod) == "Succeeded" for pod in pods):
            message = "The resolve Job left no report. If spec.pod.image is set, it must be of this release."
            no_report = Problem.of("ContainerFailed", message)

    last_good = plan.rollout.history.last_good
    if last_good and last_good.status.resolution_name != resolve_job.resolution_name(observed.resource, spec):
        created_at = parse_time(job["metadata"].get("creationTimestamp"))
        cause = (
            no_report
            or permanent_problem(observed, pods)
            or deadline_problem(created_at, job_problem(observed, job), spec, observed.now)
        )
        if cause:
            return _reject_spec(plan, attempt_hash, cause).with_removals(job)
    return replace(plan, blocking_problem=no_report, job=job)


def _handle_unfit_model(plan: Plan, problem: Problem, intent_hash: str, attempt_hash: str) -> Plan:
    """Reject an edit under which the model cannot fit. With no edit to undo, only report the problem."""
    last_good = plan.rollout.history.last_good
    if last_good and last_good.status.intent_hash != intent_hash:
        return _reject_spec(plan, attempt_hash, problem)
    return replace(plan, blocking_problem=problem)


def _reject_spec(plan: Plan, attempt_hash: str, problem: Problem) -> Plan:
    if plan.rollout.is_spec_rejected:
        return plan
    return replace(
        plan, rollout=strategy.roll_back(plan.rollout, Rejection(attempt_hash=attempt_hash, problem=problem))
    )


def _plan_rollout(plan: Plan, desired: Revision | None, observed: Observed, spec: Spec, attempt_hash: str) -> Plan:
    allowed = None if plan.rollout.is_spec_rejected else desired
    if _edit_waits_for_soak(plan, allowed, observed, spec):
        return replace(plan, target_revision_id=desired.id if desired else None)
    rollout = strategy.select_candidate(plan.rollout, allowed, observed, spec)
    rollout = stages.advance(rollout, observed, spec, attempt_hash)
    rollout = strategy.roll_back_if_failed(rollout, observed, spec, attempt_hash)
    return replace(plan, rollout=rollout, target_revision_id=desired.id if desired else None)


def _edit_waits_for_soak(plan: Plan, desired: Revision | None, observed: Observed, spec: Spec) -> bool:
    """Return whether a soaking revision stays although the spec has been edited again.

    While an edit is resolved, checked or tried as a canary, the last good revision serves. Going back to it for
    that helps nobody, unless the soaking one has failed.
    """
    history = plan.rollout.history
    candidate = history.candidate
    progress = candidate.status.progress if candidate else None
    is_soaking = progress and progress.stage == "promoting" and progress.stopwatch.is_running
    if not candidate or not is_soaking or verdicts.reason_to_roll_back(candidate, observed, spec):
        return False
    if plan.job:
        return True
    is_new = desired is not None and all(revision.id != desired.id for revision in history.all)
    has_trial = bool(spec.rollout.checks or spec.rollout.canary)
    return is_new and has_trial and history.last_good is not None


def _plan_workload(plan: Plan, observed: Observed, spec: Spec, replicas: int) -> Plan:
    """Plan the model's Deployment and its canary's, and the objects that go with them."""
    plan = _sync_optional(plan, observed, build_wake_slice(observed), observed.wake_slice)
    if plan.running is None:
        return plan
    replacement = remediation.replace_crash_looping_pods(plan.running, observed)
    history = plan.rollout.history.with_running(replacement.revision)
    events = (*plan.rollout.events, *replacement.events)
    plan = replace(plan, rollout=replace(plan.rollout, history=history, events=events))

    # Revisions are written first, so that the Deployment never runs one that is not stored.
    records = [revisions.build_controller_revision(observed, revision) for revision in history.all]
    for record in records:
        plan = plan.with_changes((record, observed.stored_revision(record["metadata"]["name"])))
    sizes = divide_replicas(history, observed, spec, replicas)
    plan = _plan_deployment(plan, observed, spec, sizes.service)
    plan = _plan_canary(plan, observed, sizes.canary)
    plan = _plan_workers(plan, observed)
    plan = plan.with_removals(*replacement.pods, *_unused_controller_revisions(observed, spec, history, records))

    needs_budget = replicas > 1 and spec.rollout.disruption_budget
    budget = build_disruption_budget(observed.resource) if needs_budget else None
    return _sync_optional(plan, observed, budget, observed.disruption_budget)


def _plan_deployment(plan: Plan, observed: Observed, spec: Spec, replicas: int) -> Plan:
    """Plan the model's own Deployment. There is none until a first revision has passed its checks."""
    history = plan.rollout.history
    if history.behind_service is None:
        return _sync_optional(plan, observed, None, observed.deployment)
    update_strategy = strategy.choose_update_strategy(history, observed, spec)
    template = history.behind_service.pods.template
    deployment = build_deployment(observed.resource, replicas, template, update_strategy)
    annotations = [*set_deletion_costs(observed, replicas), *allow_node_scale_down(observed, template, replicas)]
    return plan.with_changes(*annotations, (deployment, observed.deployment))


def _plan_canary(plan: Plan, observed: Observed, replicas: int) -> Plan:
    """Plan the canary's Deployment and Service, and remove them when they are no longer needed."""
    resource = observed.resource
    candidate = plan.rollout.history.candidate
    live = observed.canary_deployment
    if replicas and candidate:
        deployment = build_canary_deployment(resource, replicas, candidate.pods.template)
        return plan.with_changes((deployment, live), (build_canary_service(resource), observed.canary_service))
    if live and any(map(observed.is_canary, observed.pods_holding_resources)):
        # Scaled to zero first: without their Deployment, the pods that are draining could no longer be found.
        return plan.with_changes((build_canary_deployment(resource, 0, live["spec"]["template"]), live))
    plan = _sync_optional(plan, observed, None, live)
    return _sync_optional(plan, observed, None, observed.canary_service)


def _unused_controller_revisions(
    observed: Observed, spec: Spec, history: History, records: list[Object]
) -> list[Object]:
    in_use = {record["metadata"]["name"] for record in records}
    in_use.add(resolve_job.resolution_name(observed.resource, spec))
    # A resolution stays as long as a revision uses it, so that undoing a bad edit brings back the same weights.
    in_use.update(revision.status.resolution_name for revision in history.all)
    return [item for item in observed.owned(observed.revisions) if item["metadata"]["name"] not in in_use]


def _plan_workers(plan: Plan, observed: Observed) -> Plan:
    """Plan the workers of each head that has an address, and the NetworkPolicy that protects them."""
    sharded = [revision for revision in plan.rollout.history.all if revision.pods.worker_template]
    policy = shard_workers.build_network_policy(observed) if sharded or observed.worker_objects else None
    plan = _sync_optional(plan, observed, policy, observed.network_policy)
    plan = plan.with_changes(*shard_workers.scale_down_orphaned_workers(observed))
    live = {(item["kind"], item["metadata"]["name"]): item for item in observed.worker_objects}
    for revision in sharded:
        template = revision.pods.worker_template or {}
        heads = [pod for pod in observed.pods_of_revision(revision.id) if pod["status"].get("podIP")]
        for head in heads:
            for item in shard_workers.build_worker_group(observed, head, template, revision.pods.workers):
                plan = plan.with_changes((item, live.get((item["kind"], item["metadata"]["name"]))))
    return plan


def _sync_optional(plan: Plan, observed: Observed, desired: Object | None, live: Object | None) -> Plan:
    """Write an object that a model needs only sometimes, or remove ours if it is not desired now."""
    if desired:
        return plan.with_changes((desired, live))
    if live:
        return plan.with_removals(*observed.owned([live]))
    return plan
