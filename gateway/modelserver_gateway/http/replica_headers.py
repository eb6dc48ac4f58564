"""Decides the status and headers with which a replica's response goes to the client.

A pod may run its tenant's own code, and its response appears on the gateway's origin, where users type their keys into
the playground. So no header passes as it is, and nothing that a pod sends can be a page, a script or a login prompt.
"""

import re

from modelserver_core.protocol.frames import EVENT_STREAM
from modelserver_gateway.proxy.messages import ReplicaResponse

INERT_HEADERS = {
    "content-security-policy": "sandbox; default-src 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}
"""Keep a browser from running or reinterpreting a response. Every response but the playground has them."""

_STREAM_HEADERS = {
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",
}
_BODY_TYPES = {"application/json": "application/json", "text/vtt": "text/vtt; charset=utf-8"}
_REQUEST_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_PASSED_IF_THEY_MATCH = {
    "retry-after": re.compile(r"[0-9]{1,6}"),
    "x-request-id": _REQUEST_ID,
    "request-id": _REQUEST_ID,
}


def client_status(response: ReplicaResponse) -> int:
    """Return the status. A redirect or a switch of protocols is no answer, and could mislead a proxy in front."""
    if 200 <= response.status < 300 or 400 <= response.status < 600:
        return response.status
    return 502


def client_headers(response: ReplicaResponse, stream_type: str = EVENT_STREAM) -> dict[str, str]:
    headers = {}
    for name, pattern in _PASSED_IF_THEY_MATCH.items():
        value = response.headers.get(name, "")
        if pattern.fullmatch(value):
            headers[name] = value
    if response.body is None:
        return headers | _STREAM_HEADERS | {"content-type": f"{stream_type}; charset=utf-8"}
    media_type = response.headers.get("content-type", "").partition(";")[0].partition(",")[0]
    headers["content-type"] = _BODY_TYPES.get(media_type, "text/plain; charset=utf-8")
    if response.status == 401:
        headers["www-authenticate"] = "Bearer"
    return headers
