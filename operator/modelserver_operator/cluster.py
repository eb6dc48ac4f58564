"""Reads and writes the Kubernetes API, in plain dictionaries."""

import asyncio
import json
from typing import Any
from urllib.parse import quote

from kubernetes.aio.client import ApiClient

from modelserver_core import names
from modelserver_core.status import Status
from modelserver_operator.observed import Key, Object, Observed

_TIMEOUT_SECONDS = 30
_COLLECTIONS = {
    names.KIND: (f"/apis/{names.API_VERSION}", names.PLURAL),
    "Deployment": ("/apis/apps/v1", "deployments"),
    "ReplicaSet": ("/apis/apps/v1", "replicasets"),
    "Service": ("/api/v1", "services"),
    "Pod": ("/api/v1", "pods"),
}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Cluster:
    def __init__(self, client: ApiClient) -> None:
        self._client = client

    async def knows_our_kind(self) -> bool:
        return await self._get(f"/apis/{names.API_VERSION}") is not None

    async def observe(self, key: Key) -> Observed | None:
        """None if the ModelServer is gone or going: its objects follow it by their owner references."""
        resource = await self._get(_path(names.KIND, *key))
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return None
        child = names.child_name(key.name)
        deployment, service, replica_sets, pods = await asyncio.gather(
            *(self._get(_path(kind, key.namespace, child)) for kind in ("Deployment", "Service")),
            *(
                self._get(_path(kind, key.namespace), labelSelector=f"{names.NAME_LABEL}={child}")
                for kind in ("ReplicaSet", "Pod")
            ),
        )
        assert replica_sets is not None and pods is not None
        return Observed(resource, deployment, service, replica_sets["items"], pods["items"])

    async def apply(self, item: Object, subresource: str = "") -> None:
        path = _path(item["kind"], item["metadata"]["namespace"], item["metadata"]["name"]) + subresource
        await self._request("PATCH", path, item, fieldManager="modelserver", force="true")

    async def write_status(self, observed: Observed, status: Status) -> None:
        wanted = status.model_dump(mode="json", exclude_none=True)
        if wanted != observed.resource.get("status"):
            metadata = {name: observed.resource["metadata"][name] for name in ("namespace", "name", "uid")}
            resource = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "status": wanted}
            await self.apply(resource, "/status")

    async def _get(self, path: str, **query: str) -> Object | None:
        try:
            return await self._request("GET", path, None, **query)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def _request(self, method: str, path: str, body: Object | None, **query: str) -> Object:
        headers = {"Accept": "application/json", "Content-Type": "application/apply-patch+yaml"}
        request = await self._client.param_serialize(
            method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
        )
        response: Any = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        reply: Object = json.loads(await response.read())
        if response.status >= 400:
            raise ApiError(response.status, reply.get("message", ""))
        return reply


def _path(kind: str, namespace: str, name: str = "") -> str:
    prefix, plural = _COLLECTIONS[kind]
    # A name may come from an annotation, which anyone who can make a pod can write.
    return f"{prefix}/namespaces/{namespace}/{plural}/{quote(name, safe='')}".rstrip("/")
