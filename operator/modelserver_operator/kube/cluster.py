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
from modelserver_core.spec.status import ModelServerError, Status
from modelserver_operator.kube.pod_load import fetch_adapter_report, fetch_load
from modelserver_operator.kube.watches import SELECTORS
from modelserver_operator.manifests.drift import reclaim_managed_fields
from modelserver_operator.manifests.shard_workers import network_policy_name
from modelserver_operator.manifests.wake_endpoints import wake_slice_name
from modelserver_operator.rollout.revisions import read_history
from modelserver_operator.state import api_problems
from modelserver_operator.state.helper_labels import resolve_job_label, worker_label
from modelserver_operator.state.objects import Key, Object, is_deleting, is_owned, key_of
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pods import is_ready, stage_of

_LOG_TIMEOUT_SECONDS = 2
_MAX_PODS_WITH_LOGS = 8
_MAX_JUDGED_PODS = 16
_WORKER_KINDS = ("Service", "Deployment", "ReplicaSet", "Pod")


class Cluster:
    """Reads from the informer cache where it can, and keeps the cache up to date with its own writes."""

    def __init__(self, client: KubeClient, cache: InformerCache) -> None:
        self._client = client
        self._cache = cache
        self._pod_session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    def get_resource(self, key: Key) -> Object | None:
        """Return the ModelServer, or None if it is gone or being deleted. Owner references then remove its objects."""
        resource = self._cache.get(names.KIND, *key)
        if resource is None or is_deleting(resource):
            return None
        return resource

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
            now=time.time(),
        )

    async def observe(self, resource: Object, claim_names: list[str], is_remote: bool) -> Observed:
        """Return a ModelServer's whole state: what is cached, and the claims, events, logs and loads that are not."""
        namespace = resource["metadata"]["namespace"]
        claims = {name: await self._client.get("PersistentVolumeClaim", namespace, name) for name in claim_names}
        observed = replace(self.observe_cached(resource), claims=claims)
        return replace(
            observed,
            warning_events=await self._warning_events(observed),
            fetch_logs=await self._fetch_logs(observed),
            loads=await self._loads(observed, is_remote),
            adapter_reports=await self._adapter_reports(observed),
        )

    async def has_external_autoscaler(self, key: Key) -> bool:
        """Return whether a HorizontalPodAutoscaler targets the ModelServer. KEDA creates one too."""
        autoscalers = self._client.list("HorizontalPodAutoscaler", key.namespace)
        targets = [autoscaler["spec"]["scaleTargetRef"] async for autoscaler in autoscalers]
        return any(target["kind"] == names.KIND and target["name"] == key.name for target in targets)

    async def apply(self, item: Object) -> None:
        """Create or update an object. Raises ModelServerError rather than take over one that has another owner."""
        ref = ref_of(item)
        # Only labelled objects are watched, so someone else's object is not in the cache.
        live = self._cache.get(*ref) or await self._client.get(*ref)
        if live is None:
            if item["kind"] != "Pod":  # Pods are only annotated, never created.
                await self._server_side_apply(item)
            return
        for owner in item["metadata"].get("ownerReferences", ()):
            if not is_owned(live, {"metadata": owner}):
                raise ModelServerError("NameConflict", api_problems.name_conflict(live).message)
        if managed_fields := reclaim_managed_fields(live):
            metadata = {"managedFields": managed_fields, "resourceVersion": live["metadata"]["resourceVersion"]}
            await self._client.merge_patch(api_path(*ref), {"metadata": metadata})
        # With the uid, the write fails if another object has taken the name meanwhile.
        await self._server_side_apply(item | {"metadata": item["metadata"] | {"uid": live["metadata"]["uid"]}})

    async def create(self, item: Object) -> None:
        await self._client.request("POST", api_path(item["kind"], item["metadata"]["namespace"]), item)

    async def delete(self, item: Object) -> None:
        """Delete an object, unless it is already gone or another one has taken its name."""
        options = {"propagationPolicy": "Background", "preconditions": {"uid": item["metadata"]["uid"]}}
        try:
            await self._client.request("DELETE", api_path(*ref_of(item)), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
        if item["kind"] != "Pod":  # A pod takes time to terminate, and the informer reports when it is gone.
            self._cache.remove(item)

    async def write_status(self, observed: Observed, status: Status) -> None:
        """Write the ModelServer's status if it has changed."""
        desired = status.model_dump(mode="json", exclude_none=True)
        if desired == observed.resource.get("status"):
            return
        metadata = {name: observed.resource["metadata"][name] for name in ("namespace", "name", "uid")}
        resource = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "status": desired}
        await self._server_side_apply(resource, "/status")

    async def _server_side_apply(self, item: Object, subresource: str = "") -> None:
        written = await self._client.apply(api_path(*ref_of(item)) + subresource, item)
        if item["kind"] in SELECTORS:
            self._cache.put(written)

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
        token = internal.peer_token(observed.resource["metadata"]["uid"])
        loads = await asyncio.gather(*(fetch_load(self._pod_session, pod, token) for pod in pods))
        return {pod["metadata"]["name"]: load for pod, load in zip(pods, loads, strict=True) if load}

    async def _adapter_reports(self, observed: Observed) -> dict[str, AdapterReport]:
        pods = list(filter(is_ready, observed.pods)) if observed.adapter_list else []
        token = internal.peer_token(observed.resource["metadata"]["uid"])
        reports = await asyncio.gather(*(fetch_adapter_report(self._pod_session, pod, token) for pod in pods))
        return {pod["metadata"]["name"]: report for pod, report in zip(pods, reports, strict=True) if report}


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
