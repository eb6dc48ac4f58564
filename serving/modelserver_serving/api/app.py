"""Builds the ASGI application from the middleware and the routes."""

import functools
import os
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from modelserver_core.keys.store import KeyStore
from modelserver_core.process.logs import RecentLogs
from modelserver_core.process.tracing import Tracing
from modelserver_core.protocol.access import EXPOSED_HEADERS, normalize_origins
from modelserver_core.protocol.credentials import DIGEST_VARIABLE
from modelserver_core.protocol.routes import OTHER_PATHS, Route
from modelserver_core.protocol.siblings import SharedWeights
from modelserver_core.request_memory import MemoryLedger
from modelserver_core.sizing.request_budget import BUDGET_VARIABLE, default_budget, ledger_limits
from modelserver_serving.api import openapi
from modelserver_serving.api.allocator import Allocator
from modelserver_serving.api.errors import EXPECTED_ERRORS, handle_expected_error
from modelserver_serving.api.inspect import websocket
from modelserver_serving.api.metrics import Metrics
from modelserver_serving.api.middleware.access import ApiKeyMiddleware, OriginMiddleware
from modelserver_serving.api.middleware.lifecycle import RequestLifecycleMiddleware
from modelserver_serving.api.middleware.playground import PlaygroundMiddleware
from modelserver_serving.api.request_context import AppState, context_of
from modelserver_serving.api.routes import ENDPOINTS
from modelserver_serving.backends.base import ServedModel
from modelserver_serving.response_store.store import ResponseStore


def create_app(
    model: ServedModel,
    recent_logs: RecentLogs,
    keys: KeyStore | None,
    loopback_only: bool,
    response_store: ResponseStore,
    tracing: Tracing,
    upload_folder: Path | None = None,
    shared_weights: SharedWeights | None = None,
) -> FastAPI:
    """Return the application that serves `model`. Without `keys`, it asks for no API key."""
    state = _create_state(model, recent_logs, response_store, tracing)
    state.upload_folder = upload_folder
    state.shared_weights = shared_weights
    app = FastAPI(title="ModelServer", middleware=_middleware(state, keys, loopback_only), redirect_slashes=False)
    for error_type in EXPECTED_ERRORS:
        app.add_exception_handler(error_type, handle_expected_error)
    for endpoint in ENDPOINTS:
        app.add_route(endpoint.router_path, endpoint.respond, [endpoint.route.method])
        for path, route in OTHER_PATHS.items():
            if route is endpoint.route:
                app.add_route(path, endpoint.respond, [route.method])
    app.add_route(Route.METRICS.path, _metrics)
    app.add_api_websocket_route(Route.GENERATE_WEBSOCKET.path, websocket.generate)
    app.openapi = functools.cache(lambda: openapi.document(needs_key=keys is not None))  # type: ignore[method-assign]
    return app


def _create_state(
    model: ServedModel, recent_logs: RecentLogs, response_store: ResponseStore, tracing: Tracing
) -> AppState:
    budget = int(os.environ.get(BUDGET_VARIABLE) or default_budget(model.spec.resources.wants_gpu))
    limits = ledger_limits(budget)
    return AppState(
        model,
        recent_logs,
        Metrics(model),
        response_store=response_store,
        credential_digest=os.environ.get(DIGEST_VARIABLE, ""),
        ledger=MemoryLedger(limits),
        allocator=Allocator(threshold=limits.reserve),
        tracing=tracing,
    )


def _middleware(state: AppState, keys: KeyStore | None, loopback_only: bool) -> list[Middleware]:
    """Return the middleware, outermost first. CORS preflights and the playground carry no key, so keys come last."""
    origins = normalize_origins(state.model.spec.cors_origins)
    middleware = [
        Middleware(RequestLifecycleMiddleware, state=state),
        Middleware(OriginMiddleware, allowed=origins, loopback_only=loopback_only),
    ]
    if origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=EXPOSED_HEADERS,
        )
        middleware.append(cors)
    middleware.append(Middleware(PlaygroundMiddleware))
    if keys is not None:
        middleware.append(Middleware(ApiKeyMiddleware, keys=keys))
    return middleware


async def _metrics(request: Request) -> Response:
    registry = context_of(request.scope).app.metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
