"""Observe, plan, apply, write the status."""

from datetime import UTC, datetime

from modelserver_core.status import Problem
from modelserver_operator.cluster import ApiError, Cluster
from modelserver_operator.observed import Key, Object
from modelserver_operator.plan import make_plan
from modelserver_operator.settings import Settings
from modelserver_operator.status import make_status

# Watches bring every change. These cover an event lost in a gap, and obstacles that we do not watch.
_RESYNC_SECONDS = 300
_OBSTACLE_SECONDS = 10


async def reconcile(key: Key, cluster: Cluster, settings: Settings) -> float | None:
    """Bring one ModelServer's objects and status in line with its spec. Returns when to look again."""
    observed = await cluster.observe(key)
    if observed is None:
        return None
    plan = make_plan(observed, settings)
    refusal = await _apply(plan.changes, cluster)
    await cluster.write_status(observed, make_status(observed, plan, refusal, datetime.now(UTC)))
    return _OBSTACLE_SECONDS if plan.obstacle or refusal else _RESYNC_SECONDS


async def _apply(changes: tuple[Object, ...], cluster: Cluster) -> Problem | None:
    for item in changes:
        try:
            await cluster.apply(item)
        except ApiError as error:
            # Server-side apply reports a misspelt field of spec.pod as a 500.
            if error.status not in (400, 403, 422) and "failed to create typed patch object" not in str(error):
                raise
            return Problem.of("ObjectRefused", f"Kubernetes refuses the {item['kind']}: {error}")
    return None
