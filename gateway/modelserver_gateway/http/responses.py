"""The responses that the gateway writes itself: errors, its description and the lists of models."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from modelserver_core import __version__
from modelserver_core.protocol import ollama
from modelserver_core.protocol.errors import RequestError, error_body, error_headers
from modelserver_core.protocol.routes import PUBLIC_ROUTES
from modelserver_gateway.routing.catalog import Model

MaySeeDetails = Callable[[Model], bool]
"""A model that needs a key shows only its names, until the caller's key has been checked."""


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def error_response(error: RequestError, path: str, request_headers: Mapping[str, str], request_id: str) -> web.Response:
    headers = {**error_headers(error), "x-request-id": request_id, "request-id": request_id}
    return json_response(error_body(error, path, request_headers, request_id), error.status, headers)


def preflight_response(request_headers: Mapping[str, str]) -> web.Response:
    """Answer a CORS preflight request whose origin has been checked."""
    headers = {
        "access-control-allow-methods": "GET, POST, DELETE",
        "access-control-allow-headers": request_headers.get("access-control-request-headers", ""),
    }
    return web.Response(headers=headers)


def description() -> dict[str, object]:
    """Return the body of `GET /`."""
    post_routes_first = sorted(PUBLIC_ROUTES, key=lambda route: route.method != "POST")
    return {
        "service": "modelserver-gateway",
        "version": __version__,
        "description": "One address for every model. Each route is also under /models/{namespace}/{name}.",
        "routes": [str(route) for route in post_routes_first],
    }


def model_entry(name: str, model: Model, may_see_details: MaySeeDetails) -> dict[str, object]:
    """Describe a model in the fields of both OpenAI and Anthropic. This uses only the resource, and wakes nothing."""
    facts = model.facts
    entry: dict[str, object] = {
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "owned_by": "modelserver",
        "created": facts.created,
        "created_at": datetime.fromtimestamp(facts.created, UTC).isoformat(),
        "lifecycle": "active",
    }
    if facts.adapter_named(name):
        entry["parent"] = facts.id
    if not may_see_details(model):
        return entry
    if model.description:
        entry |= model.description.model_list_fields()
    elif facts.context_length:
        entry["context_window"] = facts.context_length
    return entry


def ollama_list(
    models: Mapping[str, Model], may_see_details: MaySeeDetails, only_loaded: bool
) -> ollama.OllamaModelList:
    """Return the body of /api/tags, or of /api/ps. Two names that differ only by the default tag count as one."""
    entries = {}
    for name, model in sorted(models.items()):
        description = model.description if may_see_details(model) else None
        if not only_loaded:
            entry = ollama.listed_model(name, model.facts.created, description)
        elif model.replicas:
            entry = ollama.loaded_model(name, model.facts.created, description, model.sleeps_at)
        else:
            continue
        entries[entry["name"]] = entry
    return {"models": list(entries.values())}


def model_list(models: Mapping[str, Model], may_see_details: MaySeeDetails) -> dict[str, object]:
    names = sorted(models)
    return {
        "object": "list",
        "data": [model_entry(name, models[name], may_see_details) for name in names],
        "has_more": False,
        "first_id": names[0] if names else None,
        "last_id": names[-1] if names else None,
    }
