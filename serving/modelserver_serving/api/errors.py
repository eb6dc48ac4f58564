"""Turns errors into HTTP responses, in the shape of the API that the client speaks."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Scope

from modelserver_core.protocol import internal
from modelserver_core.protocol.errors import (
    NotStoredHereError,
    ReplicaError,
    RequestError,
    error_body,
    error_headers,
    unknown_route,
)
from modelserver_serving.api.request_context import context_of

EXPECTED_ERRORS = (RequestError, HTTPException, ClientDisconnect)


def error_response(error: RequestError, scope: Scope) -> JSONResponse:
    """Return the response for an error, and make the error's code the request's outcome."""
    context = context_of(scope)
    context.fail(error)
    headers = error_headers(error)
    if context.sender.is_peer and isinstance(error, ReplicaError):
        headers[internal.RETRY_HEADER] = "1"
    if context.sender.is_peer and isinstance(error, NotStoredHereError):
        headers[internal.NOT_STORED_HEADER] = "1"
    # A client can provoke a refusal after the work is done, by asking for a reply that outgrows its memory.
    has_done_work = context.usage.completion_tokens > 0 or context.model.spec.remote is not None
    if context.sender.is_peer and error.status < 500 and has_done_work:
        headers[internal.USED_TOKENS_HEADER] = str(context.usage.total_tokens)
    body = error_body(error, context.path, Headers(scope=scope), context.id)
    return JSONResponse(body, error.status, headers)


async def handle_expected_error(request: Request, error: Exception) -> JSONResponse:
    """Answer one of `EXPECTED_ERRORS` that a route has raised."""
    scope = request.scope
    if isinstance(error, RequestError):
        return error_response(error, scope)
    if isinstance(error, HTTPException):  # A 404 or a 405.
        response = error_response(unknown_route(request.method, scope["path"], error.status_code), scope)
        response.headers.update(error.headers or {})
        return response
    return error_response(RequestError("The request was cut off.", "client_left"), scope)
