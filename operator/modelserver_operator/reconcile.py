"""Reconciles one ModelServer: observe, plan, apply, and write the status."""

import logging
import random
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pydantic import ValidationError

from modelserver_core.kube.client import ApiError
from modelserver_core.protocol.credentials import credential_for
from modelserver_core.protocol.internal import identity_of
from modelserver_core.spec.manifest import describe
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError, Problem, Status
from modelserver_operator import metrics
from modelserver_operator.autoscaling.autoscaler import Autoscaler
from modelserver_operator.kube.check_runner import CheckRunner
from modelserver_operator.kube.cluster import Cluster
from modelserver_operator.kube.recorder import record_events, record_writes
from modelserver_operator.kube.resolve_slots import ResolveSlots
from modelserver_operator.manifests import volumes
from modelserver_operator.manifests.sibling_secret import build_sibling_secret
from modelserver_operator.plan import Plan, make_plan, plan_standstill
from modelserver_operator.settings import Settings
from modelserver_operator.state import api_problems
from modelserver_operator.state.events import Write, status_change_events
from modelserver_operator.state.objects import Key, Object, is_deleting
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.orphans import former_identity, orphans_of
from modelserver_operator.status import make_deleting_status, make_status

log = logging.getLogger(__name__)

# The informer reports most changes. Requeueing covers a download's progress, deadlines, and what is not watched.
_FAST_REQUEUE_SECONDS = 3
_SLOW_REQUEUE_SECONDS = 10
_RESYNC_SECONDS = 300
# All that a sleeping model's plan rests on is watched, but for its claims.
_SLEEPING_RESYNC_SECONDS = 3600
_INFERENCE_POOL_RESYNC_SECONDS = 60
_ALREADY_EXISTS = 409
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
        resolve_slots: ResolveSlots,
        settings: Settings,
        upgrading: Iterable[Key],
    ) -> None:
        self._cluster = cluster
        self._autoscaler = autoscaler
        self._checks = checks
        self._settings = settings
        self._upgrading = set(upgrading)
        self._resolve_slots = resolve_slots
        self._services_with_secret: dict[Key, str] = {}
        """The uid of each Service whose sibling Secret is known to exist."""

    async def reconcile(self, key: Key) -> float | None:
        """Bring one ModelServer's objects and status in line with its spec. Returns the seconds until a requeue."""
        with metrics.RECONCILE_SECONDS.time(), metrics.RECONCILE_ERRORS.count_exceptions():
            return await self._reconcile(key)

    async def _reconcile(self, key: Key) -> float | None:
        resource = self._cluster.get_resource(key)
        if resource is None or is_deleting(resource):
            await self._let_go(key, resource)
            return None
        observed, spec = await self._observe(resource)
        if await self._adopt_orphans(observed, spec):
            return _FAST_REQUEUE_SECONDS

        writes: list[Write] = []
        try:
            observed, plan, problem = await self._carry_out(observed, spec, writes)
        finally:
            await record_writes(self._cluster, resource, writes)
        self._run_checks(observed, plan)
        status = make_status(observed, plan, problem, self._settings)
        # A Job that fails is retried forever, and must not hold up the others, unless they would fail alike.
        if _is_degraded(status) and not any(item.reason == "RateLimited" for item in status.conditions):
            self._resolve_slots.release(key)
        await self._cluster.write_status(observed, status)
        await record_events(self._cluster, resource, [*plan.rollout.events, *status_change_events(resource, status)])
        return _requeue_seconds(observed, plan, status)

    async def _let_go(self, key: Key, resource: Object | None) -> None:
        """Stop managing a ModelServer that is gone or being deleted. Owner references remove its objects."""
        self._upgrading.discard(key)
        self._autoscaler.forget(key)
        self._checks.forget(key)
        self._resolve_slots.release(key)
        self._services_with_secret.pop(key, None)
        if resource:
            observed = self._cluster.observe_cached(resource)
            status = make_deleting_status(observed)
            await self._cluster.write_status(observed, status)
            await record_events(self._cluster, resource, status_change_events(resource, status))

    async def _observe(self, resource: Object) -> tuple[Observed, Spec | Problem]:
        """Return the model's state, and its spec or what is wrong with that."""
        try:
            spec = Spec.model_validate(resource["spec"])
        except ValidationError as error:
            return self._cluster.observe_cached(resource), Problem.of("InvalidSpec", describe(error))
        observed = await self._cluster.observe(resource, spec)
        return replace(observed, check_report=self._checks.report(observed.key)), spec

    async def _adopt_orphans(self, observed: Observed, spec: Spec | Problem) -> bool:
        """Take over what an earlier ModelServer of this name has left. Returns whether `observed` is now stale."""
        resource = observed.resource
        own_claim = None
        if isinstance(spec, Spec) and spec.storage and spec.storage.size:
            own_claim = volumes.cache_claim_name(observed.key.name, spec)
        if orphans := orphans_of(observed, own_claim):
            await record_writes(self._cluster, resource, await self._cluster.adopt(resource, orphans))
            return True
        identity = former_identity(observed)
        if identity and "adoptedFrom" not in resource.get("status", {}):
            await self._cluster.set_former_identity(resource, identity)
            return True
        return False

    async def _carry_out(
        self, observed: Observed, spec: Spec | Problem, writes: list[Write]
    ) -> tuple[Observed, Plan, Problem | None]:
        """Plan and apply. Returns what the plan rests on, the plan, and why one of its objects was not written."""
        if isinstance(spec, Problem):
            self._resolve_slots.release(observed.key)
            plan = plan_standstill(Plan(blocking_problem=spec), observed)
            return observed, plan, (await self._apply(observed, plan, writes)).problem

        if spec.autoscaling and not self._cluster.has_external_autoscaler(observed.key):
            scaling = self._autoscaler.track(observed, spec.autoscaling)
            observed = replace(observed, scaling=scaling)
            spec = spec.model_copy(update={"replicas": scaling.replicas})
        else:
            self._autoscaler.forget(observed.key)
        plan = self._plan(observed, spec)
        await self._create_sibling_secret(observed, plan, writes)
        result = await self._apply(observed, plan, writes)
        history = plan.rollout.history
        if result.rejected_kind == "Deployment" and history.last_good and history.candidate:
            # Plan again with that knowledge, which rolls the candidate back.
            stored_revisions = self._cluster.observe_cached(observed.resource).revisions
            observed = replace(observed, deployment_problem=result.problem, revisions=stored_revisions)
            plan = self._plan(observed, spec)
            result = await self._apply(observed, plan, writes)
        return observed, plan, result.problem

    def _plan(self, observed: Observed, spec: Spec) -> Plan:
        """Make the plan, and take or free its slots. Nothing is awaited, so two models never take one slot."""
        self._upgrading.discard(observed.key)
        may_upgrade = len(self._upgrading) < self._settings.concurrent_upgrades
        may_resolve = self._resolve_slots.has_room_for(observed.key)
        plan = make_plan(replace(observed, may_upgrade=may_upgrade, may_resolve=may_resolve), spec, self._settings)
        if plan.is_resolve_queued:
            self._resolve_slots.wait(observed.key)
        elif plan.job and not spec.replicas:
            self._resolve_slots.hold(observed.key)
        else:
            self._resolve_slots.release(observed.key)
        candidate = plan.rollout.history.candidate
        # Only while it waits for pods or checks: one model's long soak or canary must not hold up all the others.
        if candidate and candidate.status.purpose == "upgrade" and candidate.status.started_at and not plan.is_paused:
            self._upgrading.add(observed.key)
        return plan

    def _run_checks(self, observed: Observed, plan: Plan) -> None:
        if run := plan.rollout.check_run:
            credential = credential_for(self._settings.peer_secret, str(observed.key), identity_of(observed.resource))
            self._checks.start(observed.key, run, credential)
        else:
            self._checks.forget(observed.key)

    async def _create_sibling_secret(self, observed: Observed, plan: Plan, writes: list[Write]) -> None:
        """Make sure that pods which are about to start can ask each other for the weights."""
        service = observed.service
        if service is None or plan.spec is None or plan.running is None or plan.is_paused:
            return
        if not plan.spec.replicas or not volumes.is_downloaded(plan.spec):
            return
        if self._services_with_secret.get(observed.key) == service["metadata"]["uid"]:
            return
        secret = build_sibling_secret(observed.resource, service, self._settings.peer_secret)
        try:
            await self._cluster.create(secret)
            writes.append(Write("Created", "Secret", secret["metadata"]["name"]))
        except ApiError as error:
            if error.status != _ALREADY_EXISTS:
                log.warning("The pods of %s cannot share their weights, for lack of a Secret: %s", observed.key, error)
                return
            if observed.key in self._services_with_secret:  # That is the former Service's, and is about to go.
                return
        self._services_with_secret[observed.key] = service["metadata"]["uid"]

    async def _apply(self, observed: Observed, plan: Plan, writes: list[Write]) -> _ApplyResult:
        """Write the plan's changes, then delete its removals, and add each to `writes`.

        One rejected object does not hold up the others.
        """
        failures = []
        for item in plan.changes:
            kind = item["kind"]
            try:
                if write := await self._cluster.apply(item, observed.resource):
                    writes.append(write)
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
            if write := await self._cluster.delete(item):
                writes.append(write)
        return failures[0] if failures else _ApplyResult()


def _is_degraded(status: Status) -> bool:
    return any(item.type == "Degraded" and item.status == "True" for item in status.conditions)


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
    if _is_degraded(status) or plan.job or observed.stuck_objects or observed.canary_deployment:
        return _SLOW_REQUEUE_SECONDS
    # No watched object changes when a head reassigns its shards, or when an upstream fails.
    has_unready_remote_pod = plan.spec and plan.spec.remote and status.ready_replicas < status.replicas
    awaits_adapter = any(adapter.state == "Loading" for adapter in plan.adapters.statuses)
    if observed.worker_objects or has_unready_remote_pod or awaits_adapter:
        return _SLOW_REQUEUE_SECONDS
    if plan.spec and plan.spec.inference_pool:
        return _INFERENCE_POOL_RESYNC_SECONDS
    # Spread out, so that a fleet that was first reconciled together does not come due together.
    return random.uniform(0.8, 1) * (_SLEEPING_RESYNC_SECONDS if status.phase == "Sleeping" else _RESYNC_SECONDS)
