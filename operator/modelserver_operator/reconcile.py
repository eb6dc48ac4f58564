"""Observe, plan, apply, write the status."""

from datetime import UTC, datetime

from pydantic import ValidationError

from modelserver_core.manifest import describe
from modelserver_core.resource import Spec
from modelserver_core.status import Problem
from modelserver_operator import diagnosis, storage
from modelserver_operator.cluster import ApiError, Cluster
from modelserver_operator.observed import Key, Observed
from modelserver_operator.plan import Plan, make_plan
from modelserver_operator.settings import Settings
from modelserver_operator.status import make_status

# Watches bring most changes. These cover a download's progress, what we do not watch, and an event lost in a gap.
_DOWNLOAD_SECONDS = 3
_OBSTACLE_SECONDS = 10
_RESYNC_SECONDS = 300


async def reconcile(key: Key, cluster: Cluster, settings: Settings) -> float | None:
    """Bring one ModelServer's objects and status in line with its spec. Returns when to look again."""
    resource = await cluster.resource(key)
    if resource is None:
        return None
    try:
        spec = Spec.model_validate(resource["spec"])
    except ValidationError as error:
        observed = await cluster.observe(resource, [])
        plan = Plan(obstacle=Problem.of("InvalidSpec", describe(error)))
    else:
        observed = await cluster.observe(resource, storage.claim_names(key.name, spec))
        plan = make_plan(observed, spec, settings)
    refusal = await _carry_out(plan, cluster)
    await cluster.write_status(observed, make_status(observed, plan, refusal, datetime.now(UTC)))
    return _next_look(observed, plan, refusal)


async def _carry_out(plan: Plan, cluster: Cluster) -> Problem | None:
    """One refused object does not hold up the others."""
    refusal = None
    for item in plan.changes:
        try:
            await cluster.apply(item)
        except ApiError as error:
            # Server-side apply reports a misspelt field of spec.pod as a 500.
            if error.status not in (400, 403, 422) and "failed to create typed patch object" not in str(error):
                raise
            refusal = refusal or diagnosis.refusal(item["kind"], str(error))
    for item in plan.removals:
        await cluster.delete(item)
    return refusal


def _next_look(observed: Observed, plan: Plan, refusal: Problem | None) -> float:
    if plan.obstacle or refusal:
        return _OBSTACLE_SECONDS
    if any(item["kind"] == "ControllerRevision" for item in plan.changes):
        return 0
    if any(diagnosis.stage(pod) == "Downloading" for pod in observed.pods):
        return _DOWNLOAD_SECONDS
    return _OBSTACLE_SECONDS if plan.job or observed.stuck else _RESYNC_SECONDS
