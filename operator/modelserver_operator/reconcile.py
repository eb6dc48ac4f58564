"""Reconciles one ModelServer: observe, plan, apply, and write the status."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pydantic import ValidationError

from modelserver_core.kube.client import ApiError
from modelserver_core.protocol.credentials import credential_for
from modelserver_core.spec.manifest import describe
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError, Problem, Status
from modelserver_operator import metrics
from modelserver_operator.autoscaling.autoscaler import Autoscaler
from modelserver_operator.kube.check_runner import CheckRunner
from modelserver_operator.kube.cluster import Cluster
from modelserver_operator.manifests import volumes
from modelserver_operator.manifests.event import build_event
from modelserver_operator.plan import Plan, make_plan, plan_standstill
from modelserver_operator.settings import Settings
from modelserver_operator.state import api_problems
from modelserver_operator.state.events import status_change_events
from modelserver_operator.state.objects import Key, Object
from modelserver_operator.state.observed import Observed
from modelserver_operator.status import make_status

# The informer reports most changes. Requeueing covers a download's progress, deadlines, and what is not watched.
_FAST_REQUEUE_SECONDS = 3
_SLOW_REQUEUE_SECONDS = 10
_RESYNC_SECONDS = 300
# A name conflict on one of these kinds stops the rest of the plan.
_ESSENTIAL_KINDS = ("Service", "Deployment", "ControllerRevision")


class _ApplyResult(NamedTuple):
    """The outcome of applying a plan."""

    problem: Problem | None = None
    """Why the first object that could not be written was not written."""
    rejected_kind: str | None = None
    """That object's kind, if it was the API server that rejected it."""


class Reconciler:
    """Reconciles ModelServers, and limits how many are upgraded at the same time."""

    def __init__(
        self,
        cluster: Cluster,
        autoscaler: Autoscaler,
        checks: CheckRunner,
        settings: Settings,
        upgrading: Iterable[Key],
    ) -> None:
        self._cluster = cluster
        self._autoscaler = autoscaler
        self._checks = checks
        self._settings = settings
        self._upgrading = set(upgrading)

    async def reconcile(self, key: Key) -> float | None:
        """Bring one ModelServer's objects and status in line with its spec. Returns the seconds until a requeue."""
        with metrics.RECONCILE_SECONDS.time(), metrics.RECONCILE_ERRORS.count_exceptions():
            return await self._reconcile(key)

    async def _reconcile(self, key: Key) -> float | None:
        resource = self._cluster.get_resource(key)
        if resource is None:
            self._upgrading.discard(key)
            self._autoscaler.forget(key)
            self._checks.forget(key)
            return None
        observed, plan = await self._observe_and_plan(key, resource)
        result = await self._apply(plan)
        history = plan.rollout.history
        if result.rejected_kind == "Deployment" and plan.spec and history.last_good and history.candidate:
            # Plan again with that knowledge, which rolls the candidate back.
            stored_revisions = self._cluster.observe_cached(resource).revisions
            observed = replace(observed, deployment_problem=result.problem, revisions=stored_revisions)
            plan = self._plan(observed, plan.spec)
            result = await self._apply(plan)
        self._run_checks(observed, plan)
        status = make_status(observed, plan, result.problem, self._settings)
        await self._cluster.write_status(observed, status)
        await self._record_events(observed, plan, status)
        return _requeue_seconds(observed, plan, status)

    async def _observe_and_plan(self, key: Key, resource: Object) -> tuple[Observed, Plan]:
        try:
            spec = Spec.model_validate(resource["spec"])
        except ValidationError as error:
            observed = self._cluster.observe_cached(resource)
            plan = Plan(blocking_problem=Problem.of("InvalidSpec", describe(error)))
            return observed, plan_standstill(plan, observed)
        autoscaling = spec.autoscaling
        if autoscaling and await self._cluster.has_external_autoscaler(key):
            autoscaling = None
        claim_names = volumes.claim_names(key.name, spec) + volumes.adapter_claim_names(key.name, spec)
        observed = await self._cluster.observe(resource, claim_names, is_remote=spec.remote is not None)
        observed = replace(observed, check_report=self._checks.report(key))
        if autoscaling:
            scaling = self._autoscaler.track(observed, autoscaling)
            observed = replace(observed, scaling=scaling)
            spec = spec.model_copy(update={"replicas": scaling.replicas})
        else:
            self._autoscaler.forget(key)
        return observed, self._plan(observed, spec)

    def _plan(self, observed: Observed, spec: Spec) -> Plan:
        """Make the plan, and take or free an upgrade slot. Nothing is awaited, so two models never take one slot."""
        self._upgrading.discard(observed.key)
        may_upgrade = len(self._upgrading) < self._settings.concurrent_upgrades
        plan = make_plan(replace(observed, may_upgrade=may_upgrade), spec, self._settings)
        candidate = plan.rollout.history.candidate
        # Only while it waits for pods or checks: one model's long soak or canary must not hold up all the others.
        if candidate and candidate.status.purpose == "upgrade" and candidate.status.started_at and not plan.is_paused:
            self._upgrading.add(observed.key)
        return plan

    def _run_checks(self, observed: Observed, plan: Plan) -> None:
        if run := plan.rollout.check_run:
            credential = credential_for(self._settings.peer_secret, observed.resource["metadata"]["uid"])
            self._checks.start(observed.key, run, credential)
        else:
            self._checks.forget(observed.key)

    async def _apply(self, plan: Plan) -> _ApplyResult:
        """Write the plan's changes, then delete its removals. One rejected object does not hold up the others."""
        failures = []
        for item in plan.changes:
            kind = item["kind"]
            try:
                await self._cluster.apply(item)
            except ModelServerError as error:
                if kind in _ESSENTIAL_KINDS:
                    return _ApplyResult(error.problem)
                failures.append(_ApplyResult(error.problem))
            except ApiError as error:
                if not _is_rejection(error):
                    raise
                failures.append(_ApplyResult(api_problems.rejected_object(kind, str(error)), kind))
                if kind == "ControllerRevision":  # The rest of the plan assumes that it is stored.
                    return failures[0]
        for item in plan.removals:
            await self._cluster.delete(item)
        return failures[0] if failures else _ApplyResult()

    async def _record_events(self, observed: Observed, plan: Plan, status: Status) -> None:
        for event in (*plan.rollout.events, *status_change_events(observed.resource, status)):
            if event.reason in metrics.REMEDIATION_REASONS:
                metrics.REMEDIATIONS.labels(event.reason).inc()
            with contextlib.suppress(ApiError):  # A namespace that is being deleted accepts no events.
                await self._cluster.create(build_event(observed.resource, event, observed.now))


def _is_rejection(error: ApiError) -> bool:
    """Return whether the API server objects to the object itself, so that a retry cannot help."""
    # Server-side apply reports a misspelt field of spec.pod as a 500.
    return error.status in (400, 403, 422) or "failed to create typed patch object" in str(error)


def _requeue_seconds(observed: Observed, plan: Plan, status: Status) -> float:
    history = plan.rollout.history
    is_rolling_out = history.last_good and history.candidate and plan.spec and plan.spec.replicas
    if is_rolling_out or plan.rollout.upgrade_delay == "UpgradeQueued" or observed.fetch_logs:
        return _FAST_REQUEUE_SECONDS
    if plan.adapters.is_changing:
        return _FAST_REQUEUE_SECONDS
    is_degraded = any(item.type == "Degraded" and item.status == "True" for item in status.conditions)
    if is_degraded or plan.job or observed.stuck_objects or observed.canary_deployment:
        return _SLOW_REQUEUE_SECONDS
    # No watched object changes when a head reassigns its shards, or when an upstream fails.
    has_unready_remote_pod = plan.spec and plan.spec.remote and status.ready_replicas < status.replicas
    awaits_adapter = any(adapter.state == "Loading" for adapter in plan.adapters.statuses)
    if observed.worker_objects or has_unready_remote_pod or awaits_adapter:
        return _SLOW_REQUEUE_SECONDS
    return _RESYNC_SECONDS
