"""The aiohttp middleware on kopf's HTTP session, which supplies what an informer needs and kopf lacks.

- kopf does not say when a list starts or ends, so it never reports a deletion that happened while a watch was down.
  The middleware reports each list, and keeps its items from kopf, which would start a task for each.
- kopf reads its token once. The middleware adds the current token to each request.
- kopf exits on a 401 or a 404, and idles forever if a CRD is missing when it starts. All three can be temporary,
  so the middleware turns them into an error that kopf retries.
"""

from collections.abc import Callable, Collection
from typing import Any, cast

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse

from modelserver_core.kube.client import KubeClient
from modelserver_core.kube.objects import API_RESOURCES, Object, api_path
from modelserver_core.kube.watch_events import ListPage, ListStarted, Watch, WatchEvent, WatchRequested

# The API server answers a watch from this version with "410 Gone", and kopf then lists again.
_EXPIRED_VERSION = "1"


class TemporaryApiError(aiohttp.ClientConnectionError):
    """An answer that may be different later. It is a connection error because kopf retries those."""


class ReplaceableResponse(ClientResponse):
    """The session's class of responses, through which the middleware can show kopf another body."""

    replacement: Object | None = None

    async def json(self, **options: Any) -> Any:
        return self.replacement or await super().json(**options)


class KopfMiddleware:
    """Sees each of kopf's requests: API discovery, lists and watches."""

    def __init__(self, client: KubeClient, watches: Collection[Watch], report: Callable[[WatchEvent], None]) -> None:
        self._client = client
        self._report = report
        self._watches_by_path = {api_path(*watch): watch for watch in watches}
        self._groups = {API_RESOURCES[watch.kind].group for watch in watches} - {""}
        self._interrupted: set[Watch] = set()
        """The watches that have had a failed request since their last list."""

    async def __call__(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        authorization = await self._client.authorization()
        if authorization:
            request.headers["Authorization"] = authorization
        watch = self._watches_by_path.get(request.url.path)
        if watch is None:
            return await self._discover(request, send)
        if "watch" in request.url.query:
            return await self._watch(watch, request, send)
        return await self._list(watch, request, send)

    async def _discover(self, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        """Send a discovery request, and have it retried until every watched API group is served."""
        response = _retry_if_temporary(await send(request))
        if response.ok and request.url.path == "/apis":
            served = {group["name"] for group in (await response.json())["groups"]}
            missing = self._groups - served
            if missing:
                raise TemporaryApiError(f"The API server does not serve {', '.join(sorted(missing))} yet.")
        return response

    async def _list(self, watch: Watch, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        """Request one page of a list, and report it."""
        if "continue" not in request.url.query:
            self._interrupted.discard(watch)
            self._report(ListStarted(watch))
        response = _retry_if_temporary(await send(request))
        if response.ok:
            page = await response.json()
            items = [item | {"kind": watch.kind} for item in page["items"] or ()]
            self._report(ListPage(watch, items, is_last=not page["metadata"].get("continue")))
            cast(ReplaceableResponse, response).replacement = page | {"items": []}
        return response

    async def _watch(self, watch: Watch, request: ClientRequest, send: ClientHandlerType) -> ClientResponse:
        """Open a watch or, after an outage, make kopf list again.

        If etcd was restored from a backup meanwhile, versions have gone backwards and a resumed watch stays silent.
        """
        self._report(WatchRequested(watch))
        if watch in self._interrupted:
            request.url = request.url.update_query(resourceVersion=_EXPIRED_VERSION)
        try:
            response = _retry_if_temporary(await send(request))
        except aiohttp.ClientError:
            self._interrupted.add(watch)
            raise
        if not response.ok:
            self._interrupted.add(watch)
        return response


def _retry_if_temporary(response: ClientResponse) -> ClientResponse:
    if response.status in (401, 404):
        response.close()
        raise TemporaryApiError(f"{response.status} {response.reason}")
    return response
