"""Tells people what the operator does, in Events and in its log."""

import contextlib
import logging
import time
from collections.abc import Sequence

from modelserver_core.kube.client import ApiError
from modelserver_operator import metrics
from modelserver_operator.kube.cluster import Cluster
from modelserver_operator.manifests.event import build_event
from modelserver_operator.state.events import Event, Write, write_events
from modelserver_operator.state.objects import Object, key_of

log = logging.getLogger(__name__)


async def record_writes(cluster: Cluster, resource: Object, writes: Sequence[Write]) -> None:
    for write in writes:
        level = logging.WARNING if write.action in ("Recreated", "Reverted") else logging.INFO
        log.log(level, "%s %s %s", *write, extra={"fields": {"model": str(key_of(resource))}})
    for event in write_events(writes):
        await _post(cluster, resource, event)


async def record_events(cluster: Cluster, resource: Object, events: Sequence[Event]) -> None:
    for event in events:
        if event.reason in metrics.REMEDIATION_REASONS:
            metrics.REMEDIATIONS.labels(event.reason).inc()
        level = logging.WARNING if event.type == "Warning" else logging.INFO
        # The message is a field, and so quoted: it may hold what a tenant's container has said.
        log.log(level, "%s", event.reason, extra={"fields": {"model": str(key_of(resource)), "detail": event.message}})
        await _post(cluster, resource, event)


async def _post(cluster: Cluster, resource: Object, event: Event) -> None:
    with contextlib.suppress(ApiError):  # A namespace that is being deleted accepts no events.
        await cluster.create(build_event(resource, event, time.time()))
