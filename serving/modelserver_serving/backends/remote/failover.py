"""Sends a request to the best upstream, and fails over to another until one begins to answer."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import aiohttp

from modelserver_core.protocol.errors import ReplicaError, RequestError, RetryLaterError
from modelserver_serving.backends.remote.errors import UpstreamError
from modelserver_serving.backends.remote.upstream import UpstreamClient

T = TypeVar("T")

# A client would rather be told of a longer Retry-After than sit through it.
_MAX_WAIT_SECONDS = 10
# The pause before an upstream is tried again, for each attempt that the request has already made on it.
_BACKOFF_STEP_SECONDS = 0.25


@dataclass(frozen=True)
class StartedResponse(Generic[T]):
    """A response whose beginning has been read. From here on there is no failover."""

    upstream: UpstreamClient
    beginning: T
    """What `read_beginning` returned."""
    fail: Callable[[Exception], Awaitable[RequestError]]
    """Takes an exception from reading the rest, closes the response, and returns the error for the client."""


class Failover:
    """Retries each request up to `retries` times, and keeps track of the open responses."""

    def __init__(self, retries: int, read_timeout: float) -> None:
        self._retries = retries
        self._read_timeout = read_timeout
        self._open_responses: set[aiohttp.ClientResponse] = set()
        self._abort_message: str | None = None

    def abort_all(self, message: str) -> None:
        """End all open responses with an error that carries `message`, and stop retrying."""
        self._abort_message = message
        for response in self._open_responses:
            response.close()

    @contextlib.asynccontextmanager
    async def send(
        self,
        upstreams: Sequence[UpstreamClient],
        model: str | None,
        path: str,
        body: dict[str, Any],
        read_beginning: Callable[[aiohttp.ClientResponse], Awaitable[T]],
        cache_scope: str,
    ) -> AsyncIterator[StartedResponse[T]]:
        """Yield the first response on which `read_beginning` succeeds. Without `model`, each upstream gets its own."""
        failed: list[UpstreamClient] = []
        while True:
            upstream = await _choose_upstream(upstreams, model, failed)
            upstream.request_count += 1
            upstream_body = {"model": model or upstream.default_model, **body}
            if cache_scope:
                upstream.has_scoped_prompts = True
                if upstream.takes_cache_salt:
                    upstream_body["cache_salt"] = cache_scope
            try:
                beginning, open_request = await self._attempt(upstream, path, upstream_body, read_beginning)
                break
            except UpstreamError as error:
                failed.append(upstream)
                client_error = self._record_failure(upstream, model, error)
                if len(failed) > self._retries or self._abort_message:
                    raise client_error from None
        upstream.record_request(model, None)

        async def fail(read_error: Exception) -> RequestError:
            # Leaving `upstream.post` with the exception lets it decide whether the upstream is to blame.
            try:
                await open_request.__aexit__(type(read_error), read_error, None)
            except UpstreamError as error:
                return self._record_failure(upstream, model, error)
            raise read_error

        async with open_request:
            yield StartedResponse(upstream, beginning, fail)

    async def _attempt(
        self,
        upstream: UpstreamClient,
        path: str,
        body: dict[str, Any],
        read_beginning: Callable[[aiohttp.ClientResponse], Awaitable[T]],
    ) -> tuple[T, contextlib.AsyncExitStack]:
        """Send the request once. Returns the response's beginning, and the stack with which to close the response."""
        async with contextlib.AsyncExitStack() as stack:
            response = await stack.enter_async_context(upstream.post(path, body, self._read_timeout))
            self._open_responses.add(response)
            stack.callback(self._open_responses.discard, response)
            beginning = await read_beginning(response)
            return beginning, stack.pop_all()

    def _record_failure(self, upstream: UpstreamClient, model: str | None, error: UpstreamError) -> RequestError:
        """Tell the circuit breaker, unless we aborted the response ourselves. Returns the error for the client."""
        if self._abort_message:
            return ReplicaError(self._abort_message, "engine_error", 500)
        upstream.record_request(model, error)
        if error.is_rate_limit:
            seconds = upstream.seconds_until_retry(model)
            return RetryLaterError(f"The upstream is busy: {error}", "upstream_busy", 429, seconds)
        return RequestError(f"The upstream failed: {error}", "upstream_failed", 502)


async def _choose_upstream(
    upstreams: Sequence[UpstreamClient], model: str | None, failed: Sequence[UpstreamClient]
) -> UpstreamClient:
    """Choose the upstream for the next attempt, and wait until its Retry-After and the backoff have passed.

    The shortest Retry-After wins, then health, then the fewest failures of this request, then the order in the spec.
    So an unhealthy upstream is still used when there is no better one.
    """

    def rank(upstream: UpstreamClient) -> tuple[int, int, int]:
        health_rank = 0 if upstream.is_healthy_for(model) else 1
        return math.ceil(upstream.seconds_until_retry(model)), health_rank, failed.count(upstream)

    best = min(upstreams, key=rank)
    pause = best.seconds_until_retry(model)
    if pause > _MAX_WAIT_SECONDS:
        status = 429 if best.breaker.is_healthy else 503
        raise RetryLaterError("Every upstream has asked for a pause.", "upstream_busy", status, pause)
    backoff = _BACKOFF_STEP_SECONDS * failed.count(best)
    await asyncio.sleep(max(pause, backoff))
    return best
