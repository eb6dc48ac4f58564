"""Builds the OpenAPI document from the endpoints. That happens on first request, to keep start-up quick."""

import inspect
from typing import Any

from pydantic import TypeAdapter

from modelserver_core import __version__
from modelserver_core.protocol.errors import AnthropicError, OllamaError, OpenAIError, is_anthropic_path, is_ollama_path
from modelserver_core.protocol.frames import stream_type_for_path
from modelserver_core.protocol.routes import CLIENT_ROUTES, HEALTH_PATHS, UPLOAD_PATHS
from modelserver_serving.api.endpoint import Endpoint
from modelserver_serving.api.field_types import Json
from modelserver_serving.api.middleware.access import OPEN_PATHS
from modelserver_serving.api.routes import ENDPOINTS

_DESCRIPTION = """A language model behind the OpenAI, Anthropic and Ollama APIs.

In a request, null means absent and unknown keys are ignored.

The WebSocket `/ws/generate` takes `{prompt, max_tokens}`, sends `{content, logprobs}` for each token,
and ends with `{status: "done"}` or `{error}`."""
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}

_FILE_FIELD = {"properties": {"file": {"type": "string", "format": "binary"}}, "required": ["file"]}
SchemasByType = dict[Any, Json]


def document(needs_key: bool) -> Json:
    """Return the OpenAPI document of the routes that clients may call."""
    endpoints = [endpoint for endpoint in ENDPOINTS if endpoint.route in CLIENT_ROUTES]
    schemas, definitions = _json_schemas(endpoints)
    paths: dict[str, Json] = {}
    for endpoint in endpoints:
        operations = paths.setdefault(endpoint.route.path, {})
        operations[endpoint.route.method.lower()] = _operation(endpoint, schemas, needs_key)
    return {
        "openapi": "3.1.0",
        "info": {"title": "ModelServer", "version": __version__, "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": definitions, "securitySchemes": _SECURITY_SCHEMES},
    }


def _json_schemas(endpoints: list[Endpoint]) -> tuple[SchemasByType, Json]:
    """Return the schema of each request, reply and error type, and the definitions that those refer to."""
    body_types: set[Any] = {OpenAIError, AnthropicError, OllamaError}
    for endpoint in endpoints:
        body_types.add(endpoint.reply_type)
        if endpoint.request_type:
            body_types.add(endpoint.request_type)
    schemas, definitions = TypeAdapter.json_schemas(
        [(body_type, "validation", TypeAdapter(body_type)) for body_type in body_types],
        ref_template="#/components/schemas/{model}",
    )
    return {body_type: schema for (body_type, _), schema in schemas.items()}, definitions["$defs"]


def _operation(endpoint: Endpoint, schemas: SchemasByType, needs_key: bool) -> Json:
    route = endpoint.route
    operation: Json = {
        "operationId": endpoint.handler.__name__,
        "summary": inspect.getdoc(endpoint.handler),
        "responses": _responses(endpoint, schemas),
    }
    if route.path in UPLOAD_PATHS:
        form = {"allOf": [_FILE_FIELD, schemas[endpoint.request_type]]}
        operation["requestBody"] = {"required": True, "content": {"multipart/form-data": {"schema": form}}}
    elif route.method == "POST":
        operation["requestBody"] = {"required": True, "content": _json_content(schemas[endpoint.request_type])}
    elif endpoint.request_type:
        fields = endpoint.request_type.model_json_schema()["properties"]
        operation["parameters"] = [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
    if "{id}" in route.path:
        in_path = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [in_path, *operation.get("parameters", ())]
    if needs_key and route.path not in OPEN_PATHS:
        operation["security"] = [{name: []} for name in _SECURITY_SCHEMES]
    return operation


def _responses(endpoint: Endpoint, schemas: SchemasByType) -> Json:
    path = endpoint.route.path
    reply_schema = schemas[endpoint.reply_type]
    reply_content = _json_content(reply_schema)
    if endpoint.can_stream:
        reply_content[stream_type_for_path(path)] = {}
    responses = {
        "200": {"description": "The reply.", "content": reply_content},
        "default": {
            "description": "An error. 429 and 503 carry Retry-After.",
            "content": _json_content(schemas[_error_type(path)]),
        },
    }
    if path in HEALTH_PATHS:
        responses["503"] = {"description": "Not in that state.", "content": _json_content(reply_schema)}
    return responses


def _error_type(path: str) -> type:
    if is_ollama_path(path):
        return OllamaError
    return AnthropicError if is_anthropic_path(path) else OpenAIError


def _json_content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
