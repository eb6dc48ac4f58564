"""The HTTP client that all sources share. Its error messages never contain a credential."""

import contextlib
import functools
import io
import os
import ssl
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import httpx2

from modelserver_core.names import CA_VARIABLE
from modelserver_core.protocol.retry_after import retry_after
from modelserver_core.spec.reference import UrlReference
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights.errors import source_changed
from modelserver_serving.weights.retry import TransientError, with_retries

STALL_SECONDS = 30.0
_CLUSTER_CONNECT_SECONDS = 2
_MAX_RETRY_AFTER_SECONDS = 600
_MAX_DOCUMENT_BYTES = 32 * 2**20


class HttpStatusError(ModelServerError):
    """The server answered with a status that a retry would not change. A source may give a more specific message."""

    def __init__(self, reason: str, message: str, response: httpx2.Response) -> None:
        super().__init__(reason, message)
        self.status = response.status_code
        self.headers = response.headers


@dataclass(frozen=True)
class Address:
    """A URL and its credentials. As a string, it shows neither the credentials nor the query."""

    url: str = field(repr=False)
    auth_headers: Callable[[], Mapping[str, str]] = field(default=dict, repr=False)
    """Called for each request, since a token may expire."""
    access_hint: str = "check the credentials in spec.model"
    """What to tell the user if access is denied."""
    rate_limit_hint: str = "try again later"
    fresh_url: Callable[[], str] | None = field(default=None, repr=False)
    """Called for each request, for a URL whose signature may expire."""
    is_in_cluster: bool = False
    """Whether it is one of our own pods, which no proxy leads to, and which answers at once if it is there."""

    def __str__(self) -> str:
        return str(UrlReference(self.url))


class Document(NamedTuple):
    """A small response that has been read in full."""

    body: bytes
    response: httpx2.Response


@functools.cache
def _client() -> httpx2.Client:
    """Return the process's one client, which also trusts the chart's CA bundle."""
    tls = httpx2.create_ssl_context()
    try:
        if ca_bundle := os.environ.get(CA_VARIABLE):
            tls.load_verify_locations(cadata=ca_bundle)
    except (ssl.SSLError, TypeError):
        raise ModelServerError(
            "UntrustedCertificate", "The chart's download.caBundle holds no PEM certificate."
        ) from None
    # Following redirects is safe: httpx2 drops the Authorization header when one leaves the origin.
    return httpx2.Client(verify=tls, follow_redirects=True, headers={"Accept-Encoding": "identity"})


@functools.cache
def _cluster_client() -> httpx2.Client:
    return httpx2.Client(trust_env=False, verify=False)  # Pods speak plain HTTP, so no authorities need to be loaded.


@contextlib.contextmanager
def get(address: Address, headers: Mapping[str, str] | None = None) -> Iterator[httpx2.Response]:
    """Send one GET request, with no retry, and yield the streaming response.

    Raises TransientError or ModelServerError, also while the body is being read.
    """
    headers = {**address.auth_headers(), **(headers or {})}
    url = address.fresh_url() if address.fresh_url else address.url
    client = _cluster_client() if address.is_in_cluster else _client()
    timeout = httpx2.Timeout(
        STALL_SECONDS, connect=_CLUSTER_CONNECT_SECONDS if address.is_in_cluster else STALL_SECONDS
    )
    try:
        with client.stream("GET", url, headers=headers, timeout=timeout) as response:
            _raise_for_status(address, response)
            yield response
    except httpx2.TimeoutException:
        raise TransientError(f"nothing arrived for {STALL_SECONDS:g} s") from None
    except (httpx2.LocalProtocolError, httpx2.InvalidURL, UnicodeEncodeError):
        # The messages of these exceptions quote the header or the URL.
        message = f"The address or the token for {address} holds a character that HTTP does not allow."
        raise ModelServerError("InvalidSpec", message) from None
    except httpx2.RequestError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            cause = str(error).partition("failed: ")[2]
            raise ModelServerError(
                "UntrustedCertificate",
                f"The certificate of {address} is not trusted ({cause}): put its "
                "authority in the chart's download.caBundle (for `run`, in SSL_CERT_FILE).",
            ) from None
        raise TransientError(str(error) or type(error).__name__) from None


def get_document(address: Address, headers: Mapping[str, str] | None = None) -> Document:
    """Read a listing or a manifest into memory, with retries."""

    def attempt() -> Document:
        with get(address, headers) as response:
            body = bytearray()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > _MAX_DOCUMENT_BYTES:
                    raise ModelServerError("NotAModel", f"{address} answered with far more than a listing.")
            return Document(bytes(body), response)

    return with_retries(address, attempt)


@contextlib.contextmanager
def open_stream(address: Address, length: int | None = None) -> Iterator[IO[bytes]]:
    """Open a remote file, or its first `length` bytes. Leaving the block disconnects, so the rest is never sent."""
    with get(address, {"Range": f"bytes=0-{length - 1}"} if length else None) as response:
        yield io.BufferedReader(_ChunkReader(response.iter_bytes()))


def _raise_for_status(address: Address, response: httpx2.Response) -> None:
    status = response.status_code
    if status == 429:
        refusal = ModelServerError("RateLimited", f"{address} keeps answering 429: {address.rate_limit_hint}.")
        raise TransientError("the server answered 429", _rate_limit_seconds(response.headers), refusal)
    if status == 408 or status >= 500:
        raise TransientError(f"the server answered {status}", retry_after(response.headers, _MAX_RETRY_AFTER_SECONDS))
    if status in (401, 403):
        raise HttpStatusError("AccessDenied", f"{address} answered {status}: {address.access_hint}.", response)
    if status == 412:
        raise source_changed(address)
    if status >= 300:
        raise HttpStatusError("ModelNotFound", f"{address} answered {status}: check spec.model.", response)


def _rate_limit_seconds(headers: httpx2.Headers) -> float:
    """Return how long to wait after a 429. The Hub says so in RateLimit, and other servers in Retry-After."""
    from huggingface_hub import utils  # Late, since most sources never need it.

    limit = utils.parse_ratelimit_headers(headers)  # type: ignore[attr-defined]
    if limit and limit.remaining == 0:
        return min(limit.reset_in_seconds + 1, _MAX_RETRY_AFTER_SECONDS)  # The header rounds down.
    return retry_after(headers, _MAX_RETRY_AFTER_SECONDS)


class _ChunkReader(io.RawIOBase):
    """Presents an iterator of byte chunks as a readable file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count
