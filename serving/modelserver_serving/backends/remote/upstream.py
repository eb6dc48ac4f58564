"""The HTTP client for one upstream: its requests, its health check, and the meaning of its error statuses."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import aiohttp.http_exceptions
import msgspec

from modelserver_core.protocol.errors import RequestError
from modelserver_core.protocol.retry_after import retry_after
from modelserver_core.spec.backends import Upstream
from modelserver_core.spec.resource import Spec
from modelserver_serving.backends.remote.adaptations import Adaptation, adapted, asked_for
from modelserver_serving.backends.remote.api_key import read_api_key, redact
from modelserver_serving.backends.remote.circuit_breaker import CircuitBreaker
from modelserver_serving.backends.remote.errors import BadResponseError, StreamTimeoutError, UpstreamError
from modelserver_serving.backends.remote.name_pauses import NamePauses
from modelserver_serving.backends.remote.overflow import overflow_error
from modelserver_serving.backends.remote.stream import read_body
from modelserver_serving.backends.remote.wire import ModelList, error_message

_CHECK_TIMEOUT_SECONDS = 5
_CONNECT_TIMEOUT_SECONDS = 5
_DEFAULT_RETRY_AFTER_SECONDS = 1
_MAX_RETRY_AFTER_SECONDS = 3600
_MAX_MODEL_LIST_BYTES = 16 * 2**20
_MAX_ERROR_BYTES = 2**20
# Statuses with which an upstream says that it has no /models route.
_NO_MODEL_LIST_STATUSES = (400, 404, 405, 501)
_KEY_REFUSED_STATUSES = (401, 403)
_RATE_LIMITED = 429
# Statuses that blame the request and not the upstream.
_BAD_REQUEST_STATUSES = (400, 404, 405, 413, 415, 422, 501)
# The servers that take `cache_salt`, by the `owned_by` of their models. OpenAI rejects a field that it does not know.
_OWNERS_WITH_CACHE_SALT = ("vllm", "sglang", "modelserver")
# The path and body of the cheapest real request for each task.
_TEST_REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
    "embed": ("/embeddings", {"input": "Hi"}),
    "rerank": ("/rerank", {"query": "Hi", "documents": ["Hi"]}),
}


class UpstreamClient:
    """Sends requests to one upstream. Its callers record their outcomes with `record_request`."""

    def __init__(self, upstream: Upstream, spec: Spec, secrets: Path | None, session: aiohttp.ClientSession) -> None:
        self.url = upstream.url.rstrip("/")
        self.default_model = upstream.model or spec.model.strip()
        self.selectable_models = upstream.models
        """The names that a request may choose in place of the default."""
        self.listed_models: list[dict[str, Any]] = []
        """The upstream's last answer to /models."""
        self.breaker = CircuitBreaker(self.url)
        self.request_count = 0
        self.has_scoped_prompts = False
        """Whether it has been sent a prompt that came with a key or a salt."""
        self.last_output_at = time.monotonic()
        """When the upstream last sent output for a client's request."""
        self._has_listed_models = False
        self._name_pauses = NamePauses()
        self._upstream = upstream
        self._task = "generate" if spec.task == "auto" else spec.task
        self._secrets = secrets
        self._session = session
        self._adaptations: dict[tuple[str, bool], tuple[Adaptation, ...]] = {}
        """Those with which a request has succeeded, by its model and whether it had tools."""

    @property
    def takes_cache_salt(self) -> bool:
        return any(model.get("owned_by") in _OWNERS_WITH_CACHE_SALT for model in self.listed_models)

    def record_request(self, model: str | None, error: UpstreamError | None) -> None:
        """Record the outcome of a client's request. The breaker opens only for an error that concerns every model."""
        name = model or self.default_model
        if error is None:
            self._name_pauses.record_success(name)
        elif self._concerns_one_name(error):
            if not error.is_rate_limit:
                self._name_pauses.record_failure(name)
            is_outage = error.status != 403 and self._name_pauses.are_failing(
                [self.default_model, *self.selectable_models]
            )
            if not is_outage:
                self.breaker.count_error(f"for {name}, {error.summary}")
                return
        self.breaker.record_request(error)

    def _concerns_one_name(self, error: UpstreamError) -> bool:
        return bool(self.selectable_models) and error.may_be_one_models

    def is_healthy_for(self, model: str | None) -> bool:
        """Tell whether a request for `model`, or else for the default model, is likely to be answered."""
        return self.breaker.is_healthy and not self._name_pauses.are_failing([model or self.default_model])

    def seconds_until_retry(self, model: str | None) -> float:
        """Return what is left of the upstream's Retry-After, or of the one for this model."""
        retry_at = max(self.breaker.retry_at, self._name_pauses.retry_at(model or self.default_model))
        return max(0.0, retry_at - time.monotonic())

    def report(self) -> dict[str, object]:
        """Describe the upstream for /health."""
        return {
            "url": self.url,
            "state": self.breaker.reported_state,
            "requests": self.request_count,
            "errors": self.breaker.error_count,
            "age_seconds": self.breaker.seconds_in_state,
            "last_error": self.breaker.last_error,
        }

    async def check_health(self) -> UpstreamError | None:
        """Run one health check, and return its error if it fails."""
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT_SECONDS):
                has_model_list = await self._list_models()
                # A test request costs money. It is sent only to an upstream that is not healthy, and only if /models
                # cannot tell: the route is missing, or it works while real requests fail.
                list_is_inconclusive = not has_model_list or self.breaker.failed_requests_in_a_row > 1
                if not self.breaker.is_healthy and list_is_inconclusive:
                    await self._send_test_request(may_be_rejected=has_model_list)
        except TimeoutError:
            return UpstreamError(f"it did not answer within {_CHECK_TIMEOUT_SECONDS} s", is_timeout=True)
        except UpstreamError as error:
            return error
        except RequestError as error:
            return UpstreamError(str(error))
        return None

    async def _list_models(self) -> bool:
        """Update `listed_models`. Returns False if the upstream has no such route, or answers with something else."""
        async with self._request("GET", "/models", None, _CHECK_TIMEOUT_SECONDS) as response:
            if response.status in _NO_MODEL_LIST_STATUSES:
                return False
            # Anthropic refuses a Bearer key here alone, and a key of OpenAI's may lack the right to list models.
            # If the list has been readable, the refusal is news, and the test request decides at the next check.
            if response.status in _KEY_REFUSED_STATUSES and not self._has_listed_models:
                return False
            self._has_listed_models = response.status == 200
            await self._raise_for_status(response)
            try:
                body = await read_body(response, _MAX_MODEL_LIST_BYTES)
                self.listed_models = msgspec.json.decode(body, type=ModelList).data
            except (ValueError, RecursionError):
                return False
            return True

    async def _send_test_request(self, may_be_rejected: bool) -> None:
        path, body = _TEST_REQUESTS[self._task]
        try:
            async with self.post(path, {"model": self.default_model, **body}, _CHECK_TIMEOUT_SECONDS) as response:
                if response.content_type not in ("application/json", "text/event-stream"):
                    raise UpstreamError("it does not speak the OpenAI API at this address")
        except RequestError as error:
            # A reasoning model that cannot finish in one token has shown that it works.
            if not may_be_rejected and "output limit was reached" not in str(error):
                raise
        except UpstreamError as error:
            if not (may_be_rejected and self._concerns_one_name(error) and error.status in (403, _RATE_LIMITED)):
                raise

    @contextlib.asynccontextmanager
    async def post(self, path: str, body: dict[str, Any], read_timeout: float) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, and yield the response if its status is 200.

        Raises RequestError if the request is to blame, and UpstreamError if the upstream is. An exception from reading
        the response inside the block becomes an UpstreamError too.
        """
        model = body["model"]
        kind = (model, "tools" in body)  # Some models refuse an effort only beside tools.
        adaptations = self._adaptations.get(kind, ())
        while True:
            sent = adapted(body, adaptations)
            async with self._request("POST", path, msgspec.json.encode(sent), read_timeout) as response:
                try:
                    await self._raise_for_status(response, model)
                except RequestError as error:
                    adaptation = asked_for(str(error), sent, adaptations)
                    if adaptation is None:
                        raise
                    adaptations += (adaptation,)
                    continue
                self._adaptations[kind] = adaptations
                yield response
                return

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: bytes | None, read_timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send one request with the API key, and turn network and protocol errors into UpstreamError."""
        key = self._read_key()
        headers = {"content-type": "application/json"}
        if key:
            headers["authorization"] = f"Bearer {key}"
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=read_timeout)
        try:
            # Following a redirect could send the key anywhere.
            async with self._session.request(
                method, self.url + path, data=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                yield response
        except BadResponseError as error:
            raise UpstreamError(str(error), quote=redact(error.quote, key), is_in_answer=True) from None
        except (aiohttp.SocketTimeoutError, StreamTimeoutError):
            raise UpstreamError(f"it sent nothing for {read_timeout:g} s", is_timeout=True) from None
        except aiohttp.ClientConnectorError as error:
            raise UpstreamError(f"it cannot be reached: {error.os_error.strerror or type(error).__name__}") from None
        except (aiohttp.ClientError, aiohttp.http_exceptions.HttpProcessingError) as error:
            raise UpstreamError(f"the connection failed with {type(error).__name__}") from None

    async def _raise_for_status(self, response: aiohttp.ClientResponse, model: str | None = None) -> None:
        """For any status but 200, honour its Retry-After, and raise RequestError or UpstreamError."""
        status = response.status
        if status == 200:
            return
        seconds = retry_after(response.headers, _MAX_RETRY_AFTER_SECONDS) or 0
        if not seconds and status == _RATE_LIMITED:
            seconds = _DEFAULT_RETRY_AFTER_SECONDS
        if model and self.selectable_models:
            self._name_pauses.back_off(model, seconds)
        elif seconds:
            self.breaker.back_off(seconds)

        if status in _KEY_REFUSED_STATUSES:  # The body is not read, since providers quote part of the key in it.
            raise UpstreamError(f"it refuses our key, with status {status}", status)
        if 300 <= status < 400:
            raise UpstreamError("it redirects, which is not followed: give the final address", status)
        key = self._read_key()
        body = await read_body(response, _MAX_ERROR_BYTES)
        cause = redact(error_message(body), key)
        if status in _BAD_REQUEST_STATUSES:
            if overflow := overflow_error(body, cause):
                raise overflow
            raise RequestError(f"The upstream refuses this request, with status {status}: {cause}", "upstream_refused")
        raise UpstreamError(f"it answered with status {status}", status, quote=cause)

    def _read_key(self) -> str:
        """Read the API key anew, so that a rotated key is used at once."""
        return read_api_key(self._upstream, self._secrets)
