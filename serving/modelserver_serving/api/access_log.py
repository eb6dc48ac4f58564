"""Records a finished request in the log, its trace and the metrics. The log and the metrics get none of its text."""

import logging
import time

from modelserver_core.process import tracing
from modelserver_core.protocol.routes import HEALTH_PATHS, Route
from modelserver_serving.api.request_context import RequestContext

log = logging.getLogger(__name__)

PROBE_PATHS = (*HEALTH_PATHS, Route.METRICS.path, Route.LOAD.path, Route.ADAPTERS.path, Route.ENGINE.path)
"""The paths that machines poll. Their requests are not counted, and are logged only at the debug level."""
_MAX_PATH_CHARACTERS = 200


def record_request(context: RequestContext, method: str, status: int | None) -> None:
    """Log and count a request. `status` is None if no response was begun."""
    seconds = time.perf_counter() - context.started_at
    usage = context.usage
    fields = {
        "id": context.id,
        "method": method,
        "path": context.path[:_MAX_PATH_CHARACTERS],
        "status": status,
        "outcome": context.outcome,
        "seconds": round(seconds, 3),
        **tracing.log_fields(context.spans.span),
    }
    context.spans.end(context.id, status, context.outcome, usage)
    if usage.prompt_tokens:
        fields.update(vars(usage))
        fields["tokens_per_second"] = round(usage.completion_tokens / seconds, 1)
    if context.is_judged and context.outcome == "client_left":
        context.record_abandoned_wait()
    elif context.is_judged:
        context.app.outcomes.count_end(context.error_status)
    if context.path in PROBE_PATHS:
        log.debug("request", extra={"fields": fields})
    else:
        context.app.metrics.count_request(context.route_label, context.outcome, usage)
        log.info("request", extra={"fields": fields, "owner": context.log_owner})
