"""The spans within a request at the gateway: each wait for a replica, and each attempt on one."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from opentelemetry.trace import Span, SpanKind

from modelserver_core.process import tracing
from modelserver_gateway.proxy.messages import ProxyRequest
from modelserver_gateway.routing.catalog import Model
from modelserver_gateway.routing.load_balancer import Replica


@dataclass(frozen=True)
class ProxySpans:
    tracing: tracing.Tracing
    request_span: Span

    def waiting(self, model: Model) -> contextlib.AbstractContextManager[Span]:
        is_waking = model.facts.wake_port is not None and model.facts.is_asleep
        return _ending(self.tracing.start_child(self.request_span, "wake up" if is_waking else "wait for replica"))

    def attempt(self, request: ProxyRequest, replica: Replica) -> contextlib.AbstractContextManager[Span]:
        """Also makes the attempt the parent of the replica's spans."""
        span = self.tracing.start_child(self.request_span, "attempt", SpanKind.CLIENT)
        span.set_attributes(
            {"url.full": replica.url + request.path, "modelserver.resumes": request.resume_log.has_frames}
        )
        tracing.pass_on(span, request.headers)
        return _ending(span)


@contextlib.contextmanager
def _ending(span: Span) -> Iterator[Span]:
    """End a span with its block. Of an error only the type is kept, since a message may quote the request."""
    try:
        yield span
    except Exception as error:
        tracing.mark_failed(span, type(error).__name__.lstrip("_"))
        raise
    finally:
        span.end()
