"""Turns away foreign pages and callers without a key, before a body is read."""

import ipaddress
from collections.abc import Callable, Sequence
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from modelserver_serving.api.errors import error_response
from modelserver_serving.api.exchange import PROBES
from modelserver_serving.api.keys import Keys
from modelserver_serving.chat.request import Refusal

OPEN_PATHS = (*PROBES, "/", "/docs", "/redoc", "/openapi.json")
KEY_SUBPROTOCOL = "bearer"

Check = Callable[[Scope, Headers], Refusal | None]


class Guard:
    def __init__(self, app: ASGIApp, check: Check) -> None:
        self._app = app
        self._check = check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope, Headers(scope=scope))
        await (error_response(refusal, scope) if refusal else self._app)(scope, receive, send)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_origin(allowed: Sequence[str], loopback_only: bool) -> Check:
    def check(scope: Scope, headers: Headers) -> Refusal | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        # A page whose name has been pointed at 127.0.0.1 looks like our own origin, but for this.
        if loopback_only and not is_loopback(host if host.endswith("]") else host.rsplit(":", 1)[0]):
            message = "This server answers only to localhost. To serve other names, start it with --host 0.0.0.0."
            return Refusal(message, "host_not_allowed", 403)
        if origin is None or "*" in allowed or origin in allowed or origin.lower().partition("://")[2] == host:
            return None
        return Refusal("Requests from this origin are refused: add it to spec.corsOrigins.", "origin_not_allowed", 403)

    return check


def check_key(keys: Keys) -> Check:
    def check(scope: Scope, headers: Headers) -> Refusal | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        # A browser cannot set a WebSocket's headers, but it can name subprotocols.
        if (protocols := scope.get("subprotocols", []))[:1] == [KEY_SUBPROTOCOL]:
            offered += [unquote(key, "latin-1") for key in protocols[1:2]]
        scope["exchange"].has_key = keys.admit(offered)
        if scope["exchange"].has_key or scope["path"] in OPEN_PATHS:
            return None
        message = "A valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        return Refusal(message, "invalid_api_key", 401)

    return check
