"""A fake Kubernetes API server on loopback, with just enough for an informer: discovery, lists and watches."""

import asyncio
import contextlib
import json

from aiohttp import web
from kubernetes.aio.client import ApiClient, Configuration

from modelserver_core.kube.client import KubeClient
from modelserver_core.kube.objects import API_RESOURCES, ref_of, resource_version

_PAGE_SIZE = 2
_KINDS = {resource.plural: kind for kind, resource in API_RESOURCES.items()}
# kopf looks these up, though it never reads them.
_SERVED = {
    **API_RESOURCES,
    "Namespace": ("", "v1", "namespaces"),
    "CustomResourceDefinition": ("apiextensions.k8s.io", "v1", "customresourcedefinitions"),
}


def make_object(kind, name, version=1, **metadata):
    identity = {"namespace": "ns", "name": name, "uid": name, "resourceVersion": str(version)}
    return {"kind": kind, "metadata": identity | metadata}


async def until(check, seconds=30):
    """Wait until `check` is true. The limit only ends a test that would hang."""
    async with asyncio.timeout(seconds):
        while not check():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def in_background(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


class FakeApiServer:
    """Serves `objects` to `client` while it is open as an async context manager. It ignores label selectors."""

    def __init__(self):
        self.objects = {}
        self.version = 100
        self.token = "Bearer first"
        self.error_status = None
        self.failing_plural = None
        """While set, only the requests for this resource get `error_status`."""
        self.missing_groups = set()
        self.requests = []
        """The verb, the plural and the namespace of each request that needs RBAC rights."""
        self.rejected = 0
        self._events = []
        self._oldest_version = self.version
        self._watches = set()

    async def __aenter__(self):
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        _, port = self._runner.addresses[0]
        self.configuration = Configuration(host=f"http://127.0.0.1:{port}", api_key={"BearerToken": self.token})
        self.client = KubeClient(ApiClient(self.configuration))
        return self

    async def __aexit__(self, *_):
        await self.client.aclose()
        await self._runner.cleanup()

    def put(self, item):
        self.objects[ref_of(item)] = self._record("MODIFIED", item)

    def delete(self, item):
        self._record("DELETED", self.objects.pop(ref_of(item)))

    def start_outage(self, status=503):
        self.error_status = status
        self.end_watches()

    def end_outage(self):
        """Answer again. As after a restart, no watch can resume from before this moment."""
        self._events.clear()
        self._oldest_version = self.version
        self.error_status = None

    def end_watches(self):
        self._watches.clear()

    def _record(self, event_type, item):
        self.version += 1
        item = item | {"metadata": item["metadata"] | {"resourceVersion": str(self.version)}}
        self._events.append({"type": event_type, "object": item})
        return item

    async def _handle(self, request):
        status = self.error_status if request.headers.get("Authorization") == self.token else 401
        if self.failing_plural and not request.path.endswith(self.failing_plural):
            status = None
        if status:
            self.rejected += 1
            return web.json_response({"kind": "Status", "code": status, "message": "Not now."}, status=status)
        parts = request.path.strip("/").split("/")
        plural = next((part for part in parts if part in _KINDS), None)
        if plural is None:
            return self._discovery(request.path)
        namespace = parts[parts.index("namespaces") + 1] if "namespaces" in parts else ""
        if request.method != "GET" or parts[-1] != plural:
            self.requests.append((request.method.lower(), plural, namespace))
            if request.method == "GET" and (item := self.objects.get((_KINDS[plural], namespace, parts[-1]))):
                return web.json_response(item)
            return web.json_response({"kind": "Status", "code": 404, "message": "Not found."}, status=404)
        if "watch" in request.query:
            self.requests.append(("watch", plural, namespace))
            return await self._watch(request, _KINDS[plural], namespace)
        self.requests.append(("list", plural, namespace))
        return self._list(request, _KINDS[plural], namespace)

    def _discovery(self, path):
        if path == "/api":
            return web.json_response({"versions": ["v1"]})
        if path == "/apis":
            versions = {group: version for group, version, _ in _SERVED.values() if group}
            groups = [
                {"name": group, "versions": [{"version": version}], "preferredVersion": {"version": version}}
                for group, version in versions.items()
                if group not in self.missing_groups
            ]
            if self.missing_groups:
                self.rejected += 1
            return web.json_response({"groups": groups})
        resources = [
            {"kind": kind, "name": plural, "singularName": "", "namespaced": True, "verbs": ["list", "watch", "patch"]}
            for kind, (group, version, plural) in _SERVED.items()
            if path == (f"/apis/{group}/{version}" if group else f"/api/{version}")
        ]
        if not resources:
            self.requests.append(("get", path, ""))
            raise web.HTTPNotFound
        return web.json_response({"resources": resources})

    def _list(self, request, kind, namespace):
        items = [item for item in self.objects.values() if _matches(item, kind, namespace)]
        start = int(request.query.get("continue", 0))
        end = start + _PAGE_SIZE
        metadata = {"resourceVersion": str(self.version), "continue": str(end) if end < len(items) else ""}
        return web.json_response({"metadata": metadata, "items": items[start:end]})

    async def _watch(self, request, kind, namespace):
        # Before the first `await`, so that an outage which starts meanwhile ends this watch too.
        watch = object()
        self._watches.add(watch)
        response = web.StreamResponse()
        await response.prepare(request)
        version = int(request.query["resourceVersion"])
        if version < self._oldest_version:
            await response.write(b'{"type": "ERROR", "object": {"code": 410}}\n')
            return response
        while watch in self._watches:
            for event in list(self._events):
                if resource_version(event["object"]) > version and _matches(event["object"], kind, namespace):
                    version = resource_version(event["object"])
                    await response.write(json.dumps(event).encode() + b"\n")
            await asyncio.sleep(0.01)
        return response


def _matches(item, kind, namespace):
    return item["kind"] == kind and namespace in ("", item["metadata"]["namespace"])
