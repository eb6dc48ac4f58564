"""An operator that starts to find many ModelServers of zero replicas, none of which it has seen."""

import re
import time
from pathlib import Path

from benchmarks.cluster.bench import SYSTEM, Bench
from benchmarks.report import table
from tests.support.machine import eventually
from tests.support.manifests import manifest

_REST_SECONDS = 60
# All that the operator may write, but for its lease.
_WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="(?:modelservers|services|deployments|controllerrevisions|jobs|events|pods'
    r'|poddisruptionbudgets|endpointslices|persistentvolumeclaims)".*verb="(?:APPLY|PATCH|POST|PUT|DELETE)".*\} (\d+)',
    re.MULTILINE,
)


def fleet(bench: Bench) -> str:
    header = [
        "ModelServers",
        "all reconciled, s",
        "operator's processor, s",
        "its peak, MB",
        f"writes in {_REST_SECONDS} s at rest",
    ]
    return table(header, [_reconcile(bench, count) for count in (100, 1000)])


def _reconcile(bench: Bench, count: int) -> list[object]:
    cluster = bench.cluster

    def writes() -> int:
        return sum(map(int, _WRITES.findall(cluster.kubectl("get", "--raw", "/metrics"))))

    cluster.kubectl("scale", "deployment/modelserver-operator", "--replicas=0", *SYSTEM)
    eventually(lambda: not cluster.processes("modelserver operator"), 120, 1)
    items = [manifest(f"model-{index}", replicas=0) for index in range(count)]
    cluster.kubectl("create", "-f", "-", document={"apiVersion": "v1", "kind": "List", "items": items})
    with bench.watching("modelservers", "{.metadata.name} {.status.phase}") as lines:
        cluster.kubectl("scale", "deployment/modelserver-operator", "--replicas=1", *SYSTEM)
        began, asleep = time.perf_counter(), set[str]()
        while len(asleep) < count:
            asleep |= {line} if (line := next(lines)).endswith("Sleeping") else set()
        seconds = time.perf_counter() - began
    time.sleep(15)  # Kubernetes' own controllers are still making the Services' endpoints.
    [operator] = cluster.processes("modelserver operator")
    work = sum(operator.cpu_times()[:2])
    eventually(lambda: len(cluster.kubectl("get", "endpointslices", "-o", "name").split()) > count, 300, 5)
    before = writes()
    time.sleep(_REST_SECONDS)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{operator.pid}/status").read_text())[0]) * 1024
    row: list[object] = [count, f"{seconds:.1f}", f"{work:.1f}", f"{peak / 1e6:.0f}", writes() - before]
    cluster.kubectl("delete", "--raw", "/apis/modelserver.dev/v1alpha1/namespaces/default/modelservers")
    eventually(lambda: len(cluster.kubectl("get", "services", "-o", "name").split()) == 1, 600, 5)
    return row
