"""Asks a model's pod for its load or its adapters. Its address comes from the kubelet. Its reply is untrusted."""

import contextlib
from typing import TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError

from modelserver_core import names
from modelserver_core.protocol import internal
from modelserver_core.protocol.adapters import ADAPTERS_PATH, AdapterReport
from modelserver_operator.state.objects import Object

_Reply = TypeVar("_Reply", bound=BaseModel)

_TIMEOUT = aiohttp.ClientTimeout(total=3)
_MAX_LOAD_BYTES = 8192
_MAX_ADAPTER_REPORT_BYTES = 512 * 1024


async def fetch_load(session: aiohttp.ClientSession, pod: Object, token: str) -> internal.Load | None:
    return await _ask(session, pod, token, internal.LOAD_PATH, internal.Load, _MAX_LOAD_BYTES)


async def fetch_adapter_report(session: aiohttp.ClientSession, pod: Object, token: str) -> AdapterReport | None:
    return await _ask(session, pod, token, ADAPTERS_PATH, AdapterReport, _MAX_ADAPTER_REPORT_BYTES)


async def _ask(
    session: aiohttp.ClientSession, pod: Object, token: str, path: str, reply_type: type[_Reply], max_bytes: int
) -> _Reply | None:
    """Return the pod's reply, or None if the pod has no address or gives no valid one in time."""
    address = pod.get("status", {}).get("podIP")
    if not address:
        return None
    url = internal.url(address, names.PORT) + path
    headers = {internal.TOKEN_HEADER: token}
    with contextlib.suppress(aiohttp.ClientError, OSError, ValidationError):
        async with session.get(url, headers=headers, timeout=_TIMEOUT, allow_redirects=False) as reply:
            if reply.status == 200 and 0 < (reply.content_length or 0) <= max_bytes:
                return reply_type.model_validate_json(await reply.read())
    return None
