"""Follows what one request uses, for its log line and the usage metrics. Neither gets a key or any of its text."""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, field

from opentelemetry.trace import INVALID_SPAN, Span

from modelserver_core.process import tracing
from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.frames import count_events
from modelserver_core.protocol.request_ids import new_request_id
from modelserver_gateway.auth.callers import Client
from modelserver_gateway.auth.token_meter import Ending, TokenMeter
from modelserver_gateway.proxy.messages import ResponsePart
from modelserver_gateway.routing.catalog import Model

log = logging.getLogger(__name__)


@dataclass
class UsageRecord:
    """What has become known of an HTTP request, or of a WebSocket message."""

    client: Client
    route: str = ""
    """A path from the table of routes, and so never a client's own text."""
    model: Model | None = None
    meter: TokenMeter = field(default_factory=TokenMeter)
    request_id: str = field(default_factory=new_request_id)
    span: Span = INVALID_SPAN
    status: int | None = None
    """None if no response was begun."""
    outcome: str = "client_left"
    """`ok`, or an error's code. A disconnect cancels the handler, which leaves this as it is."""
    started_at: float = field(default_factory=time.perf_counter)

    @property
    def key_name(self) -> str:
        return self.client.holder.entry.name if self.client.holder else ""

    def record_error(self, error: RequestError) -> None:
        self.outcome = error.code
        if self.status is None:
            self.status = error.status


async def metered(parts: AsyncIterator[ResponsePart], record: UsageRecord) -> AsyncGenerator[ResponsePart]:
    """Pass a response on, with the request's tokens reserved meanwhile, and settled however it ends."""
    meter = record.meter
    ending = Ending.ABANDONED
    is_success = False
    meter.reserve()
    try:
        async for part in parts:
            if isinstance(part, bytes):
                meter.record_events(count_events(record.route, part))
            else:
                is_success = part.status == 200
                if part.body is None:
                    meter.record_events(0)
            yield part
        ending = Ending.ANSWERED if is_success else Ending.FAILED
        record.outcome = "ok" if is_success else "replica_error"
    except RequestError as error:
        # A client can have its answers thrown away at will, by filling its share of the memory.
        if error.code != "overloaded":
            ending = Ending.FAILED
        raise
    finally:
        meter.settle(ending)


def log_usage(record: UsageRecord) -> None:
    fields = {
        "id": record.request_id,
        "key": record.key_name,
        "address": record.client.address,
        "model": record.model.facts.id if record.model else "",
        "route": record.route,
        "status": record.status,
        "outcome": record.outcome,
        "tokens": record.meter.charged,
        "estimated": record.meter.is_estimated,
        "seconds": round(time.perf_counter() - record.started_at, 3),
        **tracing.log_fields(record.span),
    }
    log.info("usage", extra={"fields": fields})


def end_span(record: UsageRecord) -> None:
    span = record.span
    if not span.is_recording():
        return
    span.set_attribute("http.route", record.route)
    if record.model:
        span.set_attribute("modelserver.model", record.model.facts.id)
    tracing.end_request(span, record.request_id, record.status, record.outcome)
