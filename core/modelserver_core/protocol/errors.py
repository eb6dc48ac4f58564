"""HTTP errors for clients, and their bodies and headers in each API's own shape."""

import math
from collections.abc import Mapping
from typing import Literal

from typing_extensions import TypedDict

MAX_BODY_BYTES = 16 * 2**20
# Seconds, by status. With no hint, the SDKs spend both their retries in a second and a half.
_DEFAULT_RETRY_AFTER = {429: "1", 503: "5"}
_SHARED_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = {
    **_SHARED_TYPES,
    413: "request_too_large",
    500: "api_error",
    502: "api_error",
    503: "overloaded_error",
}
_OLLAMA_CHANGES = {
    "pull": "add it to a manifest, or run `modelserver pull`",
    "create": "write a manifest, whose `defaults` and `adapters` do what a Modelfile does",
    "blobs": "name the file in a manifest's `model`",
    "copy": "add the new name to the manifest's `aliases`",
    "push": "upload its files to a hub or a registry",
    "delete": "remove it from the manifest, and run `modelserver cache remove`",
}
"""Ollama's routes that change a model, and what to do instead."""
_OPENAI_TYPES = {**_SHARED_TYPES, 500: "server_error", 502: "server_error", 503: "server_error"}


class RequestError(Exception):
    """An HTTP error for a client. Each API words it in its own error shape."""

    def __init__(
        self, message: str, code: str = "invalid_request", status: int = 400, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.param = param


class ReplicaError(RequestError):
    """An error of this replica alone, so the gateway may try the request on another."""


class NotStoredHereError(RequestError):
    """This replica lacks a stored response, which another may have."""


class RetryLaterError(RequestError):
    """An error that tells the client how many seconds to wait."""

    def __init__(self, message: str, code: str, status: int, seconds: float) -> None:
        super().__init__(message, code, status)
        self.retry_after = max(1, math.ceil(seconds))


def too_large() -> RequestError:
    return RequestError(f"The request is larger than {MAX_BODY_BYTES // 2**20} MiB.", "request_too_large", 413)


def missing_key(where: str = "`Authorization: Bearer KEY` or `x-api-key: KEY`") -> RequestError:
    return RequestError(f"A valid API key is needed, as {where}.", "invalid_api_key", 401)


def unknown_route(method: str, path: str, status: int = 404) -> RequestError:
    action = path.removeprefix("/api/").partition("/")[0]
    if action in _OLLAMA_CHANGES:
        message = f"Models here are changed by their manifests, not through the API: {_OLLAMA_CHANGES[action]}."
        return RequestError(message, "unsupported_feature", 405)
    message = (
        f"There is no route {method} {path[:200]}; GET / lists them. "
        "OpenAI clients need /v1 at the end of their base URL, and Anthropic's and Ollama's must not have it."
    )
    return RequestError(message, "unknown_route", status)


class OpenAIErrorDetail(TypedDict):
    """What went wrong, in OpenAI's shape."""

    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    """The body of an error in OpenAI's APIs."""

    error: OpenAIErrorDetail


class AnthropicErrorDetail(TypedDict):
    """What went wrong, in Anthropic's shape."""

    type: str
    message: str


class AnthropicError(TypedDict):
    """The body of an error in Anthropic's API."""

    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str


class OllamaError(TypedDict):
    """The body of an error in Ollama's API."""

    error: str


def openai_error(error: RequestError) -> OpenAIError:
    error_type = _OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": error_type, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError, request_id: str) -> AnthropicError:
    error_type = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": str(error)}, "request_id": request_id}


def is_anthropic_path(path: str) -> bool:
    return path.startswith("/v1/messages")


def is_ollama_path(path: str) -> bool:
    return path.startswith("/api/")


def error_body(
    error: RequestError, path: str, request_headers: Mapping[str, str], request_id: str
) -> OpenAIError | AnthropicError | OllamaError:
    """Return the body of an error response, in the shape of the API that the client speaks."""
    if is_ollama_path(path):
        return {"error": str(error)}
    if is_anthropic_path(path) or "anthropic-version" in request_headers:
        return anthropic_error(error, request_id)
    return openai_error(error)


def error_headers(error: RequestError) -> dict[str, str]:
    """Return the headers that go with an error: when to retry, or how to authenticate."""
    if isinstance(error, RetryLaterError):
        return {"retry-after": str(error.retry_after)}
    if error.status == 401:
        return {"www-authenticate": "Bearer"}
    if error.status in _DEFAULT_RETRY_AFTER:
        return {"retry-after": _DEFAULT_RETRY_AFTER[error.status]}
    return {}
