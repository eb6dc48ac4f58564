"""An operator and a gateway that start to find a fleet of sleeping models, with none of their objects made yet.

Each size gets a cluster of its own. kube-proxy is suspended: on one small machine, its rules for 10,000 Services on
each node would take the processor from what is measured.
"""

import asyncio
import json
import math
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from kubernetes.aio import config

from benchmarks.cluster.bench import SYSTEM, Bench, on_cluster
from benchmarks.report import table
from modelserver_core import names
from modelserver_core.kube.client import KubeClient
from modelserver_core.kube.objects import Object, api_path
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.resource import Spec
from modelserver_operator.manifests.resolve_job import build_stored_resolution
from tests.support.machine import eventually
from tests.support.manifests import manifest

# A shared machine's speed drifts, so the small fleet runs both before and after the large one.
SIZES = (1000, 10_000, 1000)
# Kubernetes' scalability thresholds allow a namespace 2,000 Deployments and 5,000 Services.
MODELS_PER_NAMESPACE = 1000
_EDITS = 21
_MAX_SETTLE_SECONDS = 3600
_POLL_SECONDS = 2
# Longer than a silent watch lasts, so that a renewal falls into it.
_REST_SECONDS = 75
_CONCURRENT_REQUESTS = 16
_COMPONENTS = ("operator", "gateway")
_WRITE_VERBS = "APPLY|PATCH|POST|PUT|DELETE"
# All that the operator may write, but for its lease.
_WRITTEN = "modelservers|services|deployments|controllerrevisions|jobs|events|pods|poddisruptionbudgets|endpointslices"


class _Figures(NamedTuple):
    settle_seconds: float
    reference_milliseconds: float
    operator_megabytes: float
    gateway_megabytes: float
    empty_edit_milliseconds: float
    edit_milliseconds: float
    writes_at_rest: int
    lists_at_rest: int


def fleet(seed: int, per_namespace: int) -> str:
    results = []
    for size in SIZES:
        with on_cluster(1, seed) as bench:
            results.append(bench.cluster.inside(_measure, bench, size, per_namespace))
        print(f"{size}: {results[-1]}", flush=True)
    header = ["ModelServers", "settled, s", "reference loop, ms", "operator's peak, MB", "gateway's peak, MB"]
    header += ["an edit before the fleet, ms", "an edit in it, ms"]
    header += [f"writes in {_REST_SECONDS} s at rest", "lists of pods in that time"]
    rows: list[list[object]] = [
        [size, *(f"{value:.0f}" for value in result)] for size, result in zip(SIZES, results, strict=True)
    ]
    before, large, after = results
    ratios = [f"{large[column] / statistics.mean([before[column], after[column]]):.2f}x" for column in range(4)]
    return table(header, [*rows, ["ratio", *ratios, "", "", "", ""]])


def _measure(bench: Bench, size: int, per_namespace: int) -> _Figures:
    cluster = bench.cluster
    bench.deploy()
    empty_edit = _with_client(bench, _time_edits)

    _scale(bench, 0)
    eventually(lambda: not cluster.processes("modelserver operator"), 120, 1)
    _with_client(bench, lambda client: _create_sleeping_models(client, size, per_namespace))
    for proxy in cluster.processes("kube-proxy --kubeconfig"):
        proxy.suspend()
    statuses_before = _requests(bench, "modelservers", "APPLY")
    began = time.perf_counter()
    _scale(bench, 1)
    reference_milliseconds = _wait_for_statuses(bench, statuses_before + size - 1)
    cluster.kubectl("rollout", "status", "deployment/modelserver-gateway", "--timeout=10m", *SYSTEM)
    settle_seconds = time.perf_counter() - began

    _wait_until_quiet(bench)
    phases = _with_client(bench, _list_phases)
    assert sorted(phases) == ["Ready"] + ["Sleeping"] * (size - 1), set(phases)
    writes, lists = _requests(bench, _WRITTEN, _WRITE_VERBS), _requests(bench, "pods", "LIST")
    time.sleep(_REST_SECONDS)
    writes, lists = _requests(bench, _WRITTEN, _WRITE_VERBS) - writes, _requests(bench, "pods", "LIST") - lists
    edit = _with_client(bench, _time_edits)

    operator, gateway = (_peak_megabytes(*cluster.processes(f"modelserver {name}")) for name in _COMPONENTS)
    figures = _Figures(settle_seconds, reference_milliseconds, operator, gateway, empty_edit, edit, writes, lists)
    for pod in cluster.get("pods", *SYSTEM)["items"]:
        if pod["status"]["containerStatuses"][0]["restartCount"]:
            name = pod["metadata"]["name"]
            log = cluster.kubectl("logs", "--previous", "--tail=20", name, *SYSTEM)
            raise RuntimeError(f"{name} has restarted, so {figures} cannot be trusted. Its log ended with:\n{log}")
    return figures


def _wait_for_statuses(bench: Bench, count: int) -> float:
    """Wait until this many statuses have been written. Returns the reference loop's milliseconds meanwhile."""
    samples = []

    def are_written() -> bool:
        samples.append(_time_reference_loop())
        return _requests(bench, "modelservers", "APPLY") >= count

    eventually(are_written, _MAX_SETTLE_SECONDS, _POLL_SECONDS)
    # The samples are spread evenly over time, so it is their speeds that add up.
    return statistics.harmonic_mean(samples)


def _time_reference_loop() -> float:
    """Return the milliseconds of processor time that some fixed work takes, which shows the machine's own speed."""
    document = manifest()
    began = time.thread_time()
    for _ in range(3000):
        json.loads(json.dumps(document))
    return 1000 * (time.thread_time() - began)


def _with_client(bench: Bench, work: Callable[[KubeClient], Any]) -> Any:
    async def run() -> Any:
        client = KubeClient(await config.new_client_from_config(str(bench.cluster.kubeconfig)))
        try:
            return await work(client)
        finally:
            await client.aclose()

    return asyncio.run(run())


def _scale(bench: Bench, replicas: int) -> None:
    deployments = [f"deployment/modelserver-{name}" for name in _COMPONENTS]
    bench.cluster.kubectl("scale", *deployments, f"--replicas={replicas}", *SYSTEM)


async def _create_sleeping_models(client: KubeClient, size: int, per_namespace: int) -> None:
    """Add to the one model that is awake, until there are `size`.

    Each gets what a model has once it has been resolved and has gone to sleep, so that none needs a pod.
    """
    stored = [item["data"] async for item in client.list("ControllerRevision", "default")]
    [resolution] = [Resolution.model_validate(data["resolution"]) for data in stored if "resolution" in data]
    namespaces = ["default", *(f"team-{number}" for number in range(1, math.ceil(size / per_namespace)))]
    for namespace in namespaces[1:]:
        await client.request("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
    numbers = iter(range(1, size))

    async def create_some() -> None:
        for number in numbers:
            namespace = namespaces[number // per_namespace]
            document = manifest(f"model-{number}", model="org/gguf", autoscaling={"minReplicas": 0, "maxReplicas": 2})
            resource = await client.request("POST", api_path(names.KIND, namespace), document)
            revision = build_stored_resolution(resource, Spec.model_validate(resource["spec"]), resolution)
            await client.request("POST", api_path("ControllerRevision", namespace), revision)
            path = api_path(names.KIND, namespace, f"model-{number}") + "/status"
            await client.merge_patch(path, {"status": {"autoscaling": {"replicas": 0}}})

    await asyncio.gather(*(create_some() for _ in range(_CONCURRENT_REQUESTS)))


async def _time_edits(client: KubeClient) -> float:
    """Return the median milliseconds from an edit of the model that is awake until its Service has the change."""
    times = []
    for _ in range(_EDITS):
        began = time.perf_counter()
        annotations = {"edited": str(began)}
        await client.merge_patch(
            api_path(names.KIND, "default", "test"), {"spec": {"service": {"annotations": annotations}}}
        )
        service: Object = {"metadata": {"annotations": {}}}
        while not annotations.items() <= service["metadata"]["annotations"].items():
            await asyncio.sleep(0.002)
            service = await client.request("GET", api_path("Service", "default", "test"))
        times.append(1000 * (time.perf_counter() - began))
        await asyncio.sleep(0.3)
    return statistics.median(times)


async def _list_phases(client: KubeClient) -> list[str]:
    return [item["status"]["phase"] async for item in client.list(names.KIND, "")]


def _requests(bench: Bench, resources: str, verbs: str) -> int:
    """Count the requests that the API server has had."""
    pattern = rf'^apiserver_request_total\{{.*,resource="(?:{resources})".*verb="(?:{verbs})".*\}} (\S+)'
    metrics = bench.cluster.kubectl("get", "--raw", "/metrics")
    return int(sum(map(float, re.findall(pattern, metrics, re.MULTILINE))))


def _wait_until_quiet(bench: Bench) -> None:
    """Wait for Kubernetes' own controllers, which are still making ReplicaSets and endpoints."""
    earlier, writes = -1, 0
    while writes != earlier:
        time.sleep(5)
        earlier, writes = writes, _requests(bench, f"{_WRITTEN}|replicasets|endpoints", _WRITE_VERBS)


def _peak_megabytes(process: psutil.Process) -> float:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6
