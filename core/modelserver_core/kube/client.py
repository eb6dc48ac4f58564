"""A Kubernetes client that sends and returns plain dictionaries."""

import json
import ssl
import urllib.request
from collections.abc import AsyncIterator
from typing import Any, Self

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration

from modelserver_core.kube.objects import Object, api_path

FIELD_MANAGER = "modelserver"
REQUEST_TIMEOUT_SECONDS = 30
_PAGE_SIZE = 250


class ApiError(Exception):
    """The API server answered with an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


API_ERRORS = (ApiError, aiohttp.ClientError, OSError)
"""Everything that a request can raise: an error status, a connection error or a timeout."""


class KubeClient:
    """Sends requests to the API server. The library's client supplies the address, TLS and the rotating token."""

    def __init__(self, api_client: ApiClient) -> None:
        self._api_client = api_client
        self.server: str = api_client.configuration.host
        self.ssl_context: ssl.SSLContext = api_client.rest_client.ssl_context

    @classmethod
    def in_cluster(cls) -> Self:
        """Return a client that is logged in as the pod's service account."""
        # No limit on connections: otherwise requests that hang would block all others, the lease's renewal included.
        configuration = Configuration(connection_pool_maxsize=0)
        # With trust_env, aiohttp looks for a netrc file and a proxy before each request, in two threads.
        configuration.client_session_kwargs = {"trust_env": "https" in urllib.request.getproxies()}
        config.load_incluster_config(client_configuration=configuration)
        return cls(ApiClient(configuration))

    async def aclose(self) -> None:
        await self._api_client.close()

    async def authorization(self) -> str | None:
        """Return the current value of the Authorization header."""
        configuration = self._api_client.configuration
        value: str | None = await configuration.get_api_key_with_prefix("BearerToken", alias="authorization")
        return value

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        """Return an object, or None if it does not exist."""
        return await self._get(api_path(kind, namespace, name))

    async def serves(self, group_version: str) -> bool:
        """Return whether the cluster has an API, such as `apps/v1`."""
        return await self._get(f"/apis/{group_version}") is not None

    async def _get(self, path: str) -> Object | None:
        try:
            return await self.request("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def list(self, kind: str, namespace: str, **query: str) -> AsyncIterator[Object]:
        """Yield every matching object, a page at a time. No namespace means the whole cluster."""
        query["limit"] = str(_PAGE_SIZE)
        while True:
            page = json.loads(await self.request_bytes("GET", api_path(kind, namespace), query=query))
            for item in page["items"] or ():
                yield item | {"kind": kind}
            continue_token = page["metadata"].get("continue")
            if not continue_token:
                return
            query["continue"] = continue_token

    async def request(self, method: str, path: str, body: Object | None = None) -> Object:
        """Send a request and return its JSON reply."""
        reply: Object = json.loads(await self.request_bytes(method, path, body))
        return reply

    async def apply(self, path: str, body: Object) -> Object:
        """Write with server-side apply, taking over any field that another manager owns."""
        return await self._patch(path, body, "application/apply-patch+yaml", force="true")

    async def merge_patch(self, path: str, body: Object) -> Object:
        return await self._patch(path, body, "application/merge-patch+json")

    async def request_bytes(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        *,
        headers: dict[str, str] | None = None,
        query: dict[str, str] | None = None,
    ) -> bytes:
        """Send a request and return the reply's body. Raises ApiError for an error status."""
        headers = {"Accept": "application/json, */*", "Content-Type": "application/json"} | (headers or {})
        parameters = list((query or {}).items())
        request = await self._api_client.param_serialize(
            method, path, None, parameters, headers, body, auth_settings=["BearerToken"]
        )
        response: Any = await self._api_client.call_api(*request, _request_timeout=REQUEST_TIMEOUT_SECONDS)
        content: bytes = await response.read()
        if response.status >= 400:
            is_json = content.startswith(b"{")
            message = json.loads(content).get("message", "") if is_json else response.reason
            raise ApiError(response.status, message)
        return content

    async def _patch(self, path: str, body: Object, content_type: str, **query: str) -> Object:
        headers = {"Content-Type": content_type}
        query = {"fieldManager": FIELD_MANAGER, **query}
        reply: Object = json.loads(await self.request_bytes("PATCH", path, body, headers=headers, query=query))
        return reply
