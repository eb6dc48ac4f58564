"""Errors in each protocol's own shape."""

from typing import Literal

from starlette.responses import JSONResponse
from starlette.types import Scope
from typing_extensions import TypedDict

from modelserver_serving.chat.request import Refusal

# With no hint, the SDKs spend both their retries in a second and a half.
_RETRY_AFTER = {429: "1", 503: "5"}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_OPENAI_TYPES = _TYPES | {500: "server_error", 503: "server_error"}


class OpenAIErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: OpenAIErrorDetail


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str


def openai_error(refusal: Refusal) -> OpenAIError:
    kind = _OPENAI_TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}


def anthropic_error(refusal: Refusal, request_id: str) -> AnthropicError:
    kind = _ANTHROPIC_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}, "request_id": request_id}


def is_anthropic_path(path: str) -> bool:
    return path.startswith("/v1/messages")


def error_response(refusal: Refusal, scope: Scope) -> JSONResponse:
    exchange = scope["exchange"]
    exchange.outcome = refusal.code
    anthropic = is_anthropic_path(scope["path"]) or any(name == b"anthropic-version" for name, _ in scope["headers"])
    headers = {"retry-after": _RETRY_AFTER[refusal.status]} if refusal.status in _RETRY_AFTER else {}
    if refusal.status == 401:
        headers["www-authenticate"] = "Bearer"
    body = anthropic_error(refusal, exchange.id) if anthropic else openai_error(refusal)
    return JSONResponse(body, refusal.status, headers)
