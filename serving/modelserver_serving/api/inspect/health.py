"""Serves /, /health, /livez, /readyz and /logs."""

from typing import Literal, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict

from modelserver_core import __version__
from modelserver_core.protocol.routes import CLIENT_ROUTES
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.backends.base import State


class Slots(TypedDict):
    total: int
    busy: int


class Shard(TypedDict):
    worker: str
    layers: str


class UpstreamHealth(TypedDict):
    url: str
    state: Literal["starting", "healthy", "resting", "dead"]
    requests: int
    errors: int
    age_seconds: int
    last_error: str | None


class ProbeResult(TypedDict):
    status: State


class Health(ProbeResult):
    model: NotRequired[str]
    backend: NotRequired[str]
    device: NotRequired[str]
    threads: NotRequired[int]
    kernels: NotRequired[dict[str, str]]
    context_length: NotRequired[int]
    cache_tokens: NotRequired[int]
    cache_used_tokens: NotRequired[int]
    slots: NotRequired[Slots]
    queue: NotRequired[int]
    restarts: NotRequired[int]
    last_error: NotRequired[str | None]
    shards: NotRequired[list[Shard]]
    upstreams: NotRequired[list[UpstreamHealth]]


class ServiceDescription(TypedDict):
    service: Literal["modelserver"]
    version: str
    description: str
    routes: list[str]


class LogsQuery(RequestSchema):
    lines: int = Field(100, ge=0)


class Logs(TypedDict):
    logs: list[str]
    total_lines: int
    returned_lines: int


async def describe(context: RequestContext) -> ServiceDescription:
    """Describe the service."""
    return {
        "service": "modelserver",
        "version": __version__,
        "description": "A language model behind the OpenAI, Anthropic and Ollama APIs. See /docs, /ui and /metrics.",
        "routes": [str(route) for route in CLIENT_ROUTES],
    }


async def livez(context: RequestContext) -> ProbeResult:
    """The liveness probe: 503 once the engine cannot be restarted, so that Kubernetes restarts the container."""
    context.status = 503 if context.model.problem else 200
    return {"status": context.model.state}


async def readyz(context: RequestContext) -> ProbeResult:
    """The readiness probe: 200 only while the model can serve."""
    context.status = 200 if context.model.state == "ok" else 503
    return {"status": context.model.state}


async def health(context: RequestContext) -> Health:
    """Like /readyz, with details for callers who have a key."""
    readiness = await readyz(context)
    if not context.has_key:
        return {"status": readiness["status"]}
    return cast(Health, {**readiness, "model": context.model.name, **context.model.details()})


async def logs(query: LogsQuery, context: RequestContext) -> Logs:
    """Return the latest lines of the log, oldest first. Lines about another key's requests are left out."""
    kept = context.app.recent_logs.lines_for(context.log_owner)
    latest = kept[max(0, len(kept) - query.lines) :]
    return {"logs": latest, "total_lines": len(kept), "returned_lines": len(latest)}
