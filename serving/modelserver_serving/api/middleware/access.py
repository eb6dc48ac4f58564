"""Rejects requests from foreign origins and requests without an API key, before their bodies are read."""

from collections.abc import Sequence
from dataclasses import replace

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from modelserver_core.keys.key_file import KeyEntry
from modelserver_core.keys.store import KeyStore
from modelserver_core.protocol.access import check_origin, offered_keys
from modelserver_core.protocol.errors import RequestError, missing_key
from modelserver_core.protocol.routes import Route
from modelserver_serving.api.access_log import PROBE_PATHS
from modelserver_serving.api.errors import error_response
from modelserver_serving.api.request_context import context_of

OPEN_PATHS = (
    *PROBE_PATHS,
    Route.WEIGHTS.path,
    Route.WEIGHTS_FILE.path,
    Route.DESCRIBE.path,
    "/docs",
    "/redoc",
    "/openapi.json",
)
"""The paths that need no API key."""


class OriginMiddleware:
    """Answers 403 to a browser page whose origin is neither our own nor in `allowed`."""

    def __init__(self, app: ASGIApp, allowed: Sequence[str], loopback_only: bool) -> None:
        self._app = app
        self._allowed = allowed
        self._loopback_only = loopback_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_origin(Headers(scope=scope), self._allowed, self._loopback_only)
        except RequestError as error:
            await error_response(error, scope)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


class ApiKeyMiddleware:
    """Answers 401 to a request without a valid key, unless its path is open."""

    def __init__(self, app: ASGIApp, keys: KeyStore) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)
        key = self._find_key(Headers(scope=scope))
        context.sender = replace(context.sender, key=key)
        context.has_key = key is not None
        # The operator has the credential, but none of the model's keys.
        is_operators_check = context.path == Route.CHECK.path and context.sender.has_credential
        if context.has_key or context.path in OPEN_PATHS or is_operators_check:
            await self._app(scope, receive, send)
        else:
            await error_response(missing_key(), scope)(scope, receive, send)

    def _find_key(self, headers: Headers) -> KeyEntry | None:
        for key in offered_keys(headers):
            # Starlette decodes headers as Latin-1, so this gives back the bytes that the client sent.
            if entry := self._keys.find(key.encode("latin-1", "replace")):
                return entry
        return None
