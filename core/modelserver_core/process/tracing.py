"""Tracing with OpenTelemetry, set up by its standard variables. Without them the SDK is never loaded.

This module needs opentelemetry-api, which is not a base dependency, so nothing else in core may import it.
"""

import logging
import os
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING

from opentelemetry import trace
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, Tracer

from modelserver_core import __version__
from modelserver_core.protocol.routes import Route

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
# The GenAI conventions' name for what each route does.
OPERATIONS = {
    Route.CHAT_COMPLETIONS.path: "chat",
    Route.RESPONSES.path: "chat",
    Route.MESSAGES.path: "chat",
    Route.COMPLETIONS.path: "text_completion",
    Route.GENERATE_WEBSOCKET.path: "text_completion",
    Route.GENERATE_STREAM.path: "text_completion",
    Route.EMBEDDINGS.path: "embeddings",
    Route.OLLAMA_CHAT.path: "chat",
    Route.OLLAMA_GENERATE.path: "text_completion",
    Route.OLLAMA_EMBED.path: "embeddings",
    Route.OLLAMA_EMBEDDINGS.path: "embeddings",
    Route.RERANK.path: "rerank",
    Route.TRANSCRIPTIONS.path: "transcription",
    Route.TRANSLATIONS.path: "translation",
}


class Tracing:
    """Starts a program's spans. While tracing is off, each is a shared one that records nothing."""

    def __init__(self, service_name: str) -> None:
        """`service_name` applies unless the environment names the service."""
        self._provider = _create_provider(service_name) if _is_configured() else None
        self._tracer: Tracer | None = self._provider.get_tracer("modelserver", __version__) if self._provider else None
        self.captures_content = _setting(_CAPTURE_VARIABLE) in ("true", "span_only", "span_and_event")

    def start_request(self, name: str, headers: Mapping[str, str]) -> Span:
        """Start the span of a request that has arrived, in the trace that its headers name."""
        if self._tracer is None:
            return INVALID_SPAN
        from opentelemetry import propagate

        return self._tracer.start_span(name, propagate.extract(headers), SpanKind.SERVER)

    def start_child(
        self, parent: Span, name: str, kind: SpanKind = SpanKind.INTERNAL, start_ns: int | None = None
    ) -> Span:
        if self._tracer is None:
            return INVALID_SPAN
        return self._tracer.start_span(name, trace.set_span_in_context(parent), kind, start_time=start_ns)

    def close(self) -> None:
        """Send the spans that are still waiting."""
        if self._provider:
            self._provider.shutdown()


def pass_on(span: Span, headers: MutableMapping[str, str]) -> None:
    """Make `span` the parent of whatever a request with these headers leads to."""
    if span is not INVALID_SPAN:
        from opentelemetry import propagate

        propagate.inject(headers, trace.set_span_in_context(span))


def mark_failed(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


def end_request(span: Span, request_id: str, status: int | None, outcome: str) -> None:
    """End a request's span. `outcome` is `ok`, `client_left` or an error's code."""
    span.set_attributes({"modelserver.request_id": request_id, "modelserver.outcome": outcome})
    if status is not None:
        span.set_attribute("http.response.status_code", status)
    is_clients_doing = outcome == "client_left" or (status is not None and 400 <= status < 500)
    if outcome != "ok" and not is_clients_doing:
        mark_failed(span, outcome)
    span.end()


def log_fields(span: Span) -> dict[str, str]:
    """Return the field by which a log line leads to its trace, if that is recorded."""
    if not span.is_recording():
        return {}
    return {"trace_id": trace.format_trace_id(span.get_span_context().trace_id)}


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _is_configured() -> bool:
    exporter = _setting("OTEL_TRACES_EXPORTER")
    if _setting("OTEL_SDK_DISABLED") == "true" or exporter == "none":
        return False
    return bool(exporter) or any(map(_setting, _ENDPOINT_VARIABLES))


def _create_provider(service_name: str) -> "TracerProvider":
    """It is not made the global one, or FastAPI would add spans of its own, with clients' text in them."""
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": service_name, "service.version": __version__})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
    for name in (_setting("OTEL_TRACES_EXPORTER") or "otlp").split(","):
        if exporter := _create_exporter(name.strip()):
            provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _create_exporter(name: str) -> "SpanExporter | None":
    protocol = _setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("OTEL_EXPORTER_OTLP_PROTOCOL")
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name == "otlp" and protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if name == "otlp" and protocol in ("", "http/protobuf"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    log.warning("No traces are sent: the exporter must be otlp or console, and the protocol http/protobuf or grpc")
    return None
