"""Running pods follow spec.adapters."""

from concurrent.futures import ThreadPoolExecutor

import httpx2

from tests.support.adapters import random_adapter
from tests.support.hub import COMMIT
from tests.support.machine import eventually
from tests.support.manifests import NO_SOAK, SMALL, manifest
from tests.support.models import tiny, weights


def test_adapters_come_change_and_go_without_a_restart(cluster, namespace, hub):
    folders = {f"org/tuned-{seed}": random_adapter(weights().path, seed, strength=0.3) for seed in (0, 1)}
    for repo, folder in (folders | {"org/foreign": random_adapter(tiny("full"))}).items():
        hub.add(repo, {file.name: file for file in folder.iterdir()})
    pod = {"env": [{"name": "HF_ENDPOINT", "value": hub.url}]}
    cluster.apply(manifest(model="org/gguf", pod=pod, rollout=NO_SOAK, **SMALL | {"maxConcurrency": 2}), *namespace)
    cluster.condition("test", "Progressing", "UpToDate", *namespace)
    pods, url = cluster.pod_names("test", *namespace), cluster.address("test", *namespace)

    def complete(model):
        body = {"model": model, "prompt": "Once", "temperature": 0, "max_tokens": 24, "ignore_eos": True}
        return cluster.inside(lambda: httpx2.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False))

    def text(model):
        return complete(model).raise_for_status().json()["choices"][0]["text"]

    def has_settled():
        resource = cluster.get("modelserver/test", *namespace)
        adapters = resource["status"].get("adapters", [])
        is_current = resource["status"]["observedGeneration"] == resource["metadata"]["generation"]
        return is_current and all(adapter["state"] in ("Ready", "Failed") for adapter in adapters)

    def set_adapters(**sources):
        cluster.patch("test", *namespace, adapters=[{"name": name, "model": repo} for name, repo in sources.items()])
        eventually(has_settled, 180, 0.5)
        adapters = cluster.get("modelserver/test", *namespace)["status"].get("adapters", [])
        return {adapter["name"]: adapter.get("reason") or adapter["version"] for adapter in adapters}

    eventually(lambda: cluster.in_client("stream.py", f"{url}/v1/chat/completions", "1")["texts"])
    base = text("test")
    outcomes = set_adapters(tuned="org/tuned-0", foreign="org/foreign", missing="org/nowhere")
    assert outcomes == {"tuned": COMMIT, "foreign": "WrongBaseModel", "missing": "ModelNotFound"}
    assert "foreign" in cluster.condition("test", "Degraded", "AdapterFailed", *namespace)["message"]
    first = text("tuned")

    with ThreadPoolExecutor(1) as pool:
        edit = pool.submit(set_adapters, tuned="org/tuned-1")
        meanwhile = set()
        while not edit.done():
            meanwhile.add(text("tuned"))
    assert edit.result() == {"tuned": COMMIT}
    second = text("tuned")
    assert len({base, first, second}) == 3
    assert meanwhile <= {first, second}

    set_adapters()
    eventually(lambda: complete("tuned").status_code == 404, 120, 0.5)
    assert text("test") == base
    assert cluster.pod_names("test", *namespace) == pods
    assert cluster.inside(lambda: httpx2.get(f"{url}/health", trust_env=False)).json()["restarts"] == 0
