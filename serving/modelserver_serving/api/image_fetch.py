"""Fetches the images that a request gives by address, from the hosts that the spec allows and from no others."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from modelserver_core import __version__
from modelserver_core.protocol.errors import RequestError
from modelserver_core.sizing.images import MAX_IMAGE_BYTES
from modelserver_serving.chat.content import image_too_large, media_type
from modelserver_serving.chat.request import Conversation, Image

_FETCH_SECONDS = 30
_MAX_REDIRECTS = 5
_AT_ONCE = 4
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"user-agent": f"modelserver/{__version__}", "accept": "image/png,image/jpeg,image/webp,image/gif"}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")

HoldBytes = Callable[[int], None]
"""Is told of the bytes as they arrive. It raises if the request has no memory for them."""


async def with_fetched_images(
    conversation: Conversation, allowed_hosts: Sequence[str], hold: HoldBytes
) -> Conversation:
    """Return the conversation with the bytes of each image. Raises RequestError."""
    addresses = dict.fromkeys(image.url for image in conversation.images if image.url)
    slots = asyncio.Semaphore(_AT_ONCE)

    async def fetch(address: str) -> bytes:
        async with slots:
            return await _fetch(address, allowed_hosts, hold)

    try:
        async with asyncio.timeout(_FETCH_SECONDS), asyncio.TaskGroup() as tasks:
            fetches = {address: tasks.create_task(fetch(address)) for address in addresses}
    except TimeoutError:
        raise _not_fetched(f"it took more than {_FETCH_SECONDS} seconds") from None
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None

    def filled(image: Image) -> Image:
        return replace(image, data=fetches[image.url].result()) if image.url else image

    messages = [replace(message, images=list(map(filled, message.images))) for message in conversation.messages]
    return replace(conversation, messages=messages)


async def _fetch(address: str, allowed_hosts: Sequence[str], hold: HoldBytes) -> bytes:
    try:
        url = URL(address)
        for _ in range(_MAX_REDIRECTS + 1):
            # Each hop is checked afresh, so aiohttp must not follow any by itself.
            connector = aiohttp.TCPConnector(resolver=_resolver_for(url, allowed_hosts))
            async with (
                aiohttp.ClientSession(connector=connector, headers=_HEADERS) as session,
                session.get(url, allow_redirects=False) as response,
            ):
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    return await _read(response, hold)
                url = url.join(URL(response.headers["location"]))
    except ValueError:
        raise _not_fetched("its address is not valid") from None
    except (aiohttp.ClientError, OSError) as error:
        raise _not_fetched(f"the connection failed with {type(error).__name__}") from None
    raise _not_fetched(f"it was redirected more than {_MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse, hold: HoldBytes) -> bytes:
    if response.status != 200:
        raise _not_fetched(f"{response.url.host} answered with status {response.status}")
    if (response.content_length or 0) > MAX_IMAGE_BYTES:
        raise image_too_large()
    data = bytearray()
    async for part in response.content.iter_chunked(2**16):
        if len(data) + len(part) > MAX_IMAGE_BYTES:
            raise image_too_large()
        hold(len(part))
        data += part
    media_type(bytes(data[:16]))
    return bytes(data)


def _resolver_for(url: URL, allowed_hosts: Sequence[str]) -> aiohttp.ThreadedResolver:
    """Return the resolver that the address must go through. Raises RequestError if its host is not allowed."""
    host = (url.raw_host or "").removesuffix(".")
    if url.scheme not in ("http", "https") or not host:
        raise _not_fetched("its address is not an http(s) one")
    if any(_is_named(host, url, entry) for entry in allowed_hosts):
        return aiohttp.ThreadedResolver()
    # aiohttp asks no resolver about a numeric address.
    is_numeric = ":" in host or host.replace(".", "").isdigit()
    if "*" in allowed_hosts and url.is_default_port() and (not is_numeric or is_public(host)):
        return _PublicResolver()
    raise _not_allowed(url.host_port_subcomponent or host)


def _is_named(host: str, url: URL, entry: str) -> bool:
    """Whether an entry of `allowedHosts` names this host. Without a port, it stands for those of http and https."""
    allowed = URL(f"//{entry.removeprefix('*.')}") if entry != "*" else URL()
    name = (allowed.raw_host or "").removesuffix(".")
    has_name = host.endswith(f".{name}") if entry.startswith("*.") else host == name
    return has_name and (url.port == allowed.explicit_port if allowed.explicit_port else url.is_default_port())


def is_public(address: str) -> bool:
    """Whether an IP address lies outside the cluster, the node and its private networks."""
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv6Address) and (parsed.ipv4_mapped or parsed in _NAT64):
        parsed = ipaddress.IPv4Address(parsed.packed[-4:])
    return parsed.is_global and not parsed.is_multicast


class _PublicResolver(aiohttp.ThreadedResolver):
    """Checks the very addresses that are then connected to, so a name cannot change its mind in between."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        public = [found for found in await super().resolve(host, port, family) if is_public(found["host"])]
        if not public:
            raise _not_allowed(host)
        return public


def _not_allowed(host: str) -> RequestError:
    message = f"Images may not be fetched from {host[:260]}: send a data URL, or add it to spec.images.allowedHosts."
    return RequestError(message, "image_host_not_allowed")


def _not_fetched(cause: str) -> RequestError:
    return RequestError(f"An image could not be fetched: {cause}.", "image_not_fetched")
