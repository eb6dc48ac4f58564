"""Reads and writes the Kubernetes API, in plain dictionaries."""

import asyncio
import contextlib
import json
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from kubernetes.aio.client import ApiClient

from modelserver_core import names
from modelserver_core.status import Status
from modelserver_operator import diagnosis
from modelserver_operator.observed import Key, Object, Observed, resolver_label

_TIMEOUT_SECONDS = 30
_LOG_SECONDS = 2
_MOST_LOGS = 8
_COLLECTIONS = {
    names.KIND: (f"/apis/{names.API_VERSION}", names.PLURAL),
    "Deployment": ("/apis/apps/v1", "deployments"),
    "ReplicaSet": ("/apis/apps/v1", "replicasets"),
    "ControllerRevision": ("/apis/apps/v1", "controllerrevisions"),
    "Job": ("/apis/batch/v1", "jobs"),
    "PersistentVolumeClaim": ("/api/v1", "persistentvolumeclaims"),
    "Event": ("/api/v1", "events"),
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

    async def resource(self, key: Key) -> Object | None:
        """None if the ModelServer is gone or going: its objects follow it by their owner references."""
        resource = await self._get(_path(names.KIND, *key))
        return None if resource is None or "deletionTimestamp" in resource["metadata"] else resource

    async def observe(self, resource: Object, claim_names: list[str]) -> Observed:
        namespace, name = resource["metadata"]["namespace"], resource["metadata"]["name"]
        child = names.child_name(name)
        ours = f"{names.NAME_LABEL} in ({child},{resolver_label(name)})"
        named = [("Deployment", child), ("Service", child), *(("PersistentVolumeClaim", item) for item in claim_names)]
        listed = ("ReplicaSet", "Pod", "Job", "ControllerRevision")
        (deployment, service, *claims), (sets, pods, jobs, revisions) = await asyncio.gather(
            asyncio.gather(*(self._get(_path(kind, namespace, item)) for kind, item in named)),
            asyncio.gather(*(self._list(kind, namespace, labelSelector=ours) for kind in listed)),
        )
        by_name = dict(zip(claim_names, claims, strict=True))
        observed = Observed(resource, deployment, service, sets, pods, jobs, revisions, by_name)

        warnings = []
        for item in observed.stuck:
            about = f"involvedObject.uid={item['metadata']['uid']},type=Warning"
            warnings += await self._list("Event", namespace, fieldSelector=about)
        downloading = [pod for pod in observed.pods if diagnosis.stage(pod) == "Downloading"]
        # The oldest first: of those that share a volume, it has the lock.
        downloading = sorted(downloading, key=lambda pod: pod["metadata"]["creationTimestamp"])[:_MOST_LOGS]
        texts = await asyncio.gather(*map(self._fetch_log, downloading))
        logs = {pod["metadata"]["name"]: text for pod, text in zip(downloading, texts, strict=True)}
        return replace(observed, warnings=warnings, fetch_logs=logs)

    async def apply(self, item: Object, subresource: str = "") -> None:
        kind, subresource = ("Deployment", "/scale") if item["kind"] == "Scale" else (item["kind"], subresource)
        path = _path(kind, item["metadata"]["namespace"], item["metadata"]["name"]) + subresource
        await self._request("PATCH", path, item, fieldManager="modelserver", force="true")

    async def delete(self, item: Object) -> None:
        options = {"propagationPolicy": "Background", "preconditions": {"uid": item["metadata"]["uid"]}}
        try:
            await self._request("DELETE", _path(item["kind"], *map(item["metadata"].get, Key._fields)), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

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

    async def _list(self, kind: str, namespace: str, **query: str) -> list[Object]:
        reply = await self._request("GET", _path(kind, namespace), None, **query)
        return [item | {"kind": kind} for item in reply["items"]]

    async def _fetch_log(self, pod: Object) -> bytes:
        """A node that does not answer costs only the progress figure."""
        path = _path("Pod", pod["metadata"]["namespace"], pod["metadata"]["name"]) + "/log"
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_LOG_SECONDS):
                return await self._exchange("GET", path, None, container="fetch", tailLines="4", limitBytes="8192")
        return b""

    async def _request(self, method: str, path: str, body: Object | None, **query: str) -> Object:
        reply: Object = json.loads(await self._exchange(method, path, body, **query))
        return reply

    async def _exchange(self, method: str, path: str, body: Object | None, **query: str) -> bytes:
        kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json, */*", "Content-Type": kind}
        request = await self._client.param_serialize(
            method, path, None, list(query.items()), headers, body, auth_settings=["BearerToken"]
        )
        response: Any = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        content: bytes = await response.read()
        if response.status >= 400:
            raise ApiError(response.status, json.loads(content).get("message", ""))
        return content


def _path(kind: str, namespace: str, name: str = "") -> str:
    prefix, plural = _COLLECTIONS[kind]
    # A name may come from an annotation, which anyone who can make a pod can write.
    return f"{prefix}/namespaces/{namespace}/{plural}/{quote(name, safe='')}".rstrip("/")
