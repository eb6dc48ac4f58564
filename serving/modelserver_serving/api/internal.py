"""The routes that only the gateway, the operator and the kubelet call."""

from collections.abc import AsyncIterator

from fastapi import Response
from starlette.exceptions import HTTPException

from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.internal import Load
from modelserver_serving.api.inspect.websocket import GenerateMessage, start_generation
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.streaming import EventStream, data_frame
from modelserver_serving.backends.base import ServedModel

_MAX_UPSTREAM_ERROR_CHARACTERS = 600


class LoadQuery(RequestSchema):
    after: int | None = None
    """How many prefixes the caller has had. Without it, none are sent."""


async def report_load(query: LoadQuery, context: RequestContext) -> Response:
    """Report the replica's load, for autoscaling and load balancing."""
    _require_peer(context)
    app, model = context.app, context.model
    is_loaded = model.ready.is_set() and not model.problem
    info = model.info() if is_loaded else None
    load = Load(
        requests=model.load,
        begun=app.requests_begun,
        slots=info.concurrency if info else 1,
        cache_tokens=info.cache_tokens + model.details().get("parked_tokens", 0) if info else 0,
        shards=info.layout.shards if info else [],
        upstream_error=_upstream_error(model),
        prefixes=[] if query.after is None else app.prefixes.after(query.after),
        prefixes_seen=app.prefixes.total,
        finished=app.outcomes.finished,
        server_errors=app.outcomes.server_errors,
        first_token_counts=app.outcomes.first_token_counts,
        engine_restarts=model.engine_restarts,
        description=model.describe() if is_loaded else None,
    )
    return Response(load.model_dump_json(), media_type="application/json")


async def report_adapters(context: RequestContext) -> Response:
    """Report how far the replica is with each adapter."""
    _require_peer(context)
    return Response(context.model.adapter_report().model_dump_json(), media_type="application/json")


async def engine_liveness(context: RequestContext) -> Response:
    """Answer a sidecar container's liveness probe: 503 if its engine is hung."""
    return Response(status_code=503 if context.model.is_hung else 200)


async def generate_stream(body: GenerateMessage, context: RequestContext) -> EventStream:
    """Answer one message of a gateway's WebSocket as server-sent events, so that it fails over like any stream."""
    _require_peer(context)
    replies = await start_generation(body, context)

    async def frames() -> AsyncIterator[bytes]:
        async for reply in replies:
            yield data_frame(reply)

    def error_frame(error: RequestError) -> bytes:
        return data_frame({"error": str(error)})

    return EventStream(frames(), error_frame)


def _require_peer(context: RequestContext) -> None:
    """Hide a route from callers without the peer token."""
    if not context.sender.is_peer:
        raise HTTPException(404)


def _upstream_error(model: ServedModel) -> str | None:
    """Return each upstream's last error, if none of them can serve."""
    if model.state != "unavailable":
        return None
    errors = [f"{upstream['url']}: {upstream['last_error']}" for upstream in model.details().get("upstreams", ())]
    return "; ".join(errors)[:_MAX_UPSTREAM_ERROR_CHARACTERS]
