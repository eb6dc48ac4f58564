"""How long a model's second replica takes, which has the first to take the converted weights from."""

import time
from pathlib import Path

from benchmarks.cluster.bench import Bench, ask_once, question
from benchmarks.report import table
from benchmarks.servers import weights_of

_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def download() -> Path:
    return weights_of({"model": _MODEL})


def second_replica(bench: Bench, folder: Path) -> str:
    cluster = bench.cluster
    cluster.hub.add(_MODEL, {file.name: file for file in folder.iterdir() if not file.name.startswith(".")})
    # With the node cache, a second pod on the same node would find the weights there.
    cluster.helm("upgrade", "--set", "nodeCache.enabled=false")
    spec = {"model": _MODEL, "quantization": "Q4_K_M", "contextLength": 2048, "maxConcurrency": 2, "engine": {}}
    bench.apply(**spec, replicas=0)
    bench.settle()

    seconds = []
    for replicas in (1, 2):
        began = time.perf_counter()
        cluster.patch("test", replicas=replicas)
        cluster.kubectl(
            "wait", "modelserver/test", f"--for=jsonpath={{.status.readyReplicas}}={replicas}", "--timeout=30m"
        )
        seconds.append(time.perf_counter() - began)
        time.sleep(3)  # For kube-proxy.
    for pod in cluster.pods("test"):
        ask_once(f"http://{pod['status']['podIP']}:8000", question("Hello", 2))
    cluster.helm("upgrade", "--set", "nodeCache.enabled=true")
    first, second = seconds
    return table(
        ["replica one, s", "replica two, s", "ratio"], [[f"{first:.1f}", f"{second:.1f}", f"{second / first:.2f}"]]
    )
