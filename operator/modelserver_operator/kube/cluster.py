"""Reads the state of one ModelServer from the cluster, and writes its objects and status."""

import asyncio
import contextlib
import time
from dataclasses import replace

import aiohttp

from modelserver_core import names
from modelserver_core.kube.cache import InformerCache
from modelserver_core.kube.client import ApiError, KubeClient
from modelserver_core.kube.objects import api_path, ref_of
from modelserver_core.protocol import internal
from modelserver_core.protocol.adapters import AdapterReport
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError, Status
from modelserver_operator.kube.pod_load import fetch_adapter_report, fetch_load
from modelserver_operator.kube.watches import SELECTORS, has_external_autoscaler, namespace_rules
from modelserver_operator.manifests import inference_pool, volumes
from modelserver_operator.manifests.child import owner_reference
from modelserver_operator.manifests.drift import reclaim_managed_fields
from modelserver_operator.manifests.shard_workers import network_policy_name
from modelserver_operator.manifests.wake_endpoints import wake_slice_name
from modelserver_operator.rollout.revisions import read_history
from modelserver_operator.state import api_problems
from modelserver_operator.state.events import Write, action_of
from modelserver_operator.state.helper_labels import resolve_job_label, worker_label
from modelserver_operator.state.namespace_limits import read_namespace_limits
from modelserver_operator.state.objects import Key, Object, is_deleting, is_owned, key_of
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pods import is_ready, is_unschedulable, stage_of

_LOG_TIMEOUT_SECONDS = 2
_MAX_PODS_WITH_LOGS = 8
_MAX_JUDGED_PODS = 16
_MAX_NODES = 16
_GONE_STATUSES = (404, 409)
_WORKER_KINDS = ("Service", "Deployment", "ReplicaSet", "Pod")


class Cluster:
    """Reads from the informer cache where it can, and keeps the cache up to date with its own writes."""

    def __init__(self, client: KubeClient, cache: InformerCache) -> None:
        self._client = client
        self._cache = cache
        self._pod_session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    def get_resource(self, key: Key) -> Object | None:
        return self._cache.get(names.KIND, *key)

    def observe_cached(self, resource: Object) -> Observed:
        """Return the part of a ModelServer's state that is in the informer cache."""
        namespace, name = key_of(resource)
        child_name = names.child_name(name)
        canary_label = names.canary_label(name)
        cache = self._cache
        worker_objects = []
        for kind in _WORKER_KINDS:
            worker_objects += cache.with_label(kind, namespace, worker_label(name))
        return Observed(
            resource,
            deployment=cache.get("Deployment", namespace, child_name),
            service=cache.get("Service", namespace, child_name),
            canary_deployment=cache.get("Deployment", namespace, names.canary_name(name)),
            canary_service=cache.get("Service", namespace, names.canary_name(name)),
            replica_sets=cache.with_label("ReplicaSet", namespace, child_name, canary_label),
            labelled_pods=cache.with_label("Pod", namespace, child_name, canary_label, resolve_job_label(name)),
            jobs=cache.with_label("Job", namespace, child_name),
            revisions=cache.with_label("ControllerRevision", namespace, child_name),
            disruption_budget=cache.get("PodDisruptionBudget", namespace, child_name),
            wake_slice=cache.get("EndpointSlice", namespace, wake_slice_name(name)),
            network_policy=cache.get("NetworkPolicy", namespace, network_policy_name(name)),
            adapter_list=cache.get("ConfigMap", namespace, names.adapter_list_name(name)),
            worker_objects=worker_objects,
            namespace_limits=read_namespace_limits(
                namespace_rules(cache, "LimitRange", namespace), namespace_rules(cache, "ResourceQuota", namespace)
            ),
            now=time.time(),
        )

    async def observe(self, resource: Object, spec: Spec) -> Observed:
        """Return a ModelServer's whole state: what is cached, and the claims, events, logs and loads that are not."""
        namespace, name = key_of(resource)
        claims = {}
        for claim in volumes.claim_names(name, spec) + volumes.adapter_claim_names(name, spec):
            claims[claim] = await self._client.get("PersistentVolumeClaim", namespace, claim)
        observed = replace(self.observe_cached(resource), claims=claims)
        if spec.inference_pool or "inferencePool" in resource.get("status", {}):
            # Not watched, since the CRD may be missing, or come later.
            pool = await self._client.get("InferencePool", namespace, names.child_name(name))
            is_served = pool is not None or await self._client.serves(inference_pool.API_VERSION)
            observed = replace(observed, inference_pool=pool, serves_inference_pools=is_served)
        return replace(
            observed,
            warning_events=await self._warning_events(observed),
            fetch_logs=await self._fetch_logs(observed),
            loads=await self._loads(observed, is_remote=spec.remote is not None),
            adapter_reports=await self._adapter_reports(observed),
            nodes=await self._nodes(observed),
        )

    def has_external_autoscaler(self, key: Key) -> bool:
        return has_external_autoscaler(self._cache, key)

    async def adopt(self, resource: Object, orphans: list[Object]) -> list[Write]:
        """Make the ModelServer the owner of these objects."""
        # The cache may not know yet that the ModelServer is being deleted, which is what has just orphaned them.
        live = await self._client.get(*ref_of(resource))
        if live is None or is_deleting(live) or live["metadata"]["uid"] != resource["metadata"]["uid"]:
            return []
        owner = owner_reference(names.API_VERSION, names.KIND, resource)
        for item in orphans:
            metadata = {"ownerReferences": [owner], "resourceVersion": item["metadata"]["resourceVersion"]}
            self._remember(await self._client.merge_patch(api_path(*ref_of(item)), {"metadata": metadata}))
        return [Write("Adopted", item["kind"], item["metadata"]["name"]) for item in orphans]

    async def set_former_identity(self, resource: Object, uid: str) -> None:
        patch = {"metadata": {"uid": resource["metadata"]["uid"]}, "status": {"adoptedFrom": uid}}
        self._remember(await self._client.merge_patch(api_path(*ref_of(resource)) + "/status", patch))

    async def apply(self, item: Object, resource: Object) -> Write | None:
        """Create or update one of a ModelServer's objects. Returns None if that has changed nothing.

        Raises ModelServerError rather than take over an object that has another owner.
        """
        ref = ref_of(item)
        if ref.kind == "Pod":
            return await self._annotate_pod(item)
        # Only labelled objects are watched, so someone else's object is not in the cache.
        live = self._cache.get(*ref) or await self._client.get(*ref)
        write = Write(action_of(item, live, resource), ref.kind, ref.name)
        if live is None:
            await self._server_side_apply(item)
            return write
        for owner in item["metadata"].get("ownerReferences", ()):
            if not is_owned(live, {"metadata": owner}):
                raise ModelServerError("NameConflict", api_problems.name_conflict(live).message)
        if managed_fields := reclaim_managed_fields(live):
            metadata = {"managedFields": managed_fields, "resourceVersion": live["metadata"]["resourceVersion"]}
            await self._client.merge_patch(api_path(*ref), {"metadata": metadata})
        # With the uid, the write fails if another object has taken the name meanwhile.
        written = await self._server_side_apply(
            item | {"metadata": item["metadata"] | {"uid": live["metadata"]["uid"]}}
        )
        # An admission webhook may change our object in the same way each time.
        return None if _without_bookkeeping(written) == _without_bookkeeping(live) else write

    async def create(self, item: Object) -> None:
        await self._client.request("POST", api_path(item["kind"], item["metadata"]["namespace"]), item)

    async def delete(self, item: Object) -> Write | None:
        """Delete an object. Returns None if it is already gone, or another one has taken its name."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": item["metadata"]["uid"]}}
        write: Write | None = Write("Deleted", item["kind"], item["metadata"]["name"])
        try:
            await self._client.request("DELETE", api_path(*ref_of(item)), options)
        except ApiError as error:
            if error.status not in _GONE_STATUSES:
                raise
            write = None
        if item["kind"] != "Pod":  # A pod takes time to terminate, and the informer reports when it is gone.
            self._cache.remove(item)
        return write

    async def write_status(self, observed: Observed, status: Status) -> None:
        """Write the ModelServer's status if it has changed."""
        desired = status.model_dump(mode="json", exclude_none=True)
        if desired == observed.resource.get("status"):
            return
        metadata = {name: observed.resource["metadata"][name] for name in ("namespace", "name", "uid")}
        resource = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "status": desired}
        try:
            await self._server_side_apply(resource, "/status")
        except ApiError as error:
            if error.status not in _GONE_STATUSES:
                raise

    async def _annotate_pod(self, item: Object) -> Write | None:
        try:
            self._remember(await self._client.merge_patch(api_path(*ref_of(item)), {"metadata": item["metadata"]}))
        except ApiError as error:
            if error.status not in _GONE_STATUSES:
                raise
            return None
        return Write("Updated", "Pod", item["metadata"]["name"])

    async def _server_side_apply(self, item: Object, subresource: str = "") -> Object:
        written = await self._client.apply(api_path(*ref_of(item)) + subresource, item)
        self._remember(written)
        return written

    def _remember(self, written: Object) -> None:
        if written["kind"] in SELECTORS:
            self._cache.put(written)

    async def _nodes(self, observed: Observed) -> list[Object]:
        """Return the nodes on which stopping one of the model's pods would make room, if another pod lacks room."""
        pods = [*observed.pods, *observed.workers_of(*observed.pods)]
        if not any(map(is_unschedulable, pods)):
            return []
        node_names = sorted({pod["spec"]["nodeName"] for pod in pods if pod["spec"].get("nodeName")})
        try:
            nodes = [await self._client.get("Node", "", name) for name in node_names[:_MAX_NODES]]
        except ApiError as error:
            if error.status != 403:  # With the chart's watchNamespaces, the operator may not read nodes.
                raise
            return []
        return [node for node in nodes if node]

    async def _warning_events(self, observed: Observed) -> list[Object]:
        events = []
        for item in observed.stuck_objects:
            selector = f"involvedObject.uid={item['metadata']['uid']},type=Warning"
            events += [
                event async for event in self._client.list("Event", observed.key.namespace, fieldSelector=selector)
            ]
        return events

    async def _fetch_logs(self, observed: Observed) -> dict[str, bytes]:
        """Return the last log lines of the pods that are downloading, by pod name."""
        downloading = [pod for pod in observed.pods if stage_of(pod) == "Downloading"]
        # Oldest first: among pods that share a volume, the oldest holds the download lock.
        downloading.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
        pods = downloading[:_MAX_PODS_WITH_LOGS]
        logs = await asyncio.gather(*map(self._fetch_log, pods))
        return {pod["metadata"]["name"]: log for pod, log in zip(pods, logs, strict=True)}

    async def _fetch_log(self, pod: Object) -> bytes:
        """Return the end of the `fetch` container's log. If the node does not answer, only the progress is lost."""
        query = {"container": "fetch", "tailLines": "4", "limitBytes": "8192"}
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_LOG_TIMEOUT_SECONDS):
                return await self._client.request_bytes("GET", api_path(*ref_of(pod)) + "/log", query=query)
        return b""

    async def _loads(self, observed: Observed, is_remote: bool) -> dict[str, internal.Load]:
        """Ask heads where their shards are, a remote model's unready pods why, and pods in a rollout for traffic."""
        pods = [pod for pod in observed.pods if observed.workers_of(pod) or (is_remote and not is_ready(pod))]
        pods += [pod for pod in _pods_to_judge(observed) if pod not in pods]
        token = internal.peer_token(internal.identity_of(observed.resource))
        loads = await asyncio.gather(*(fetch_load(self._pod_session, pod, token) for pod in pods))
        return {pod["metadata"]["name"]: load for pod, load in zip(pods, loads, strict=True) if load}

    async def _adapter_reports(self, observed: Observed) -> dict[str, AdapterReport]:
        pods = list(filter(is_ready, observed.pods)) if observed.adapter_list else []
        token = internal.peer_token(internal.identity_of(observed.resource))
        reports = await asyncio.gather(*(fetch_adapter_report(self._pod_session, pod, token) for pod in pods))
        return {pod["metadata"]["name"]: report for pod, report in zip(pods, reports, strict=True) if report}


def _without_bookkeeping(item: Object) -> Object:
    """Return what a write can change: all but the status, and the API server's own notes."""
    metadata = {name: item["metadata"].get(name) for name in ("labels", "annotations", "ownerReferences")}
    return item | {"apiVersion": None, "metadata": metadata, "status": None}


def _pods_to_judge(observed: Observed) -> list[Object]:
    """Return a sample of the candidate's pods and of the old ones, if a rollout is under way."""
    history = read_history(observed)
    if history.last_good is None or history.candidate is None:
        return []
    pods = []
    for group in (observed.pods_of_revision, observed.pods_of_other_revisions):
        # The oldest, so that the sample stays the same while pods are added.
        by_age = sorted(group(history.candidate.id), key=lambda pod: pod["metadata"]["creationTimestamp"])
        pods += by_age[:_MAX_JUDGED_PODS]
    return pods
