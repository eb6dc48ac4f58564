"""The README's quickstart, then the life of that one model. The tests run in order and build on each other."""

import json
import re

import pytest

from tests.support.machine import eventually

URL = "http://smollm2.default.svc/v1/chat/completions"
DEFAULT = ("-n", "default")
pytestmark = pytest.mark.xdist_group("quickstart")


@pytest.fixture(scope="module")
def cluster(cluster):
    cluster.kubectl("apply", "-f", "examples/smollm2.yaml", *DEFAULT)
    cluster.kubectl("wait", "--for=condition=Ready", "modelserver/smollm2", "--timeout=10m", *DEFAULT)
    yield cluster
    cluster.kubectl("delete", "modelserver/smollm2", "--ignore-not-found", *DEFAULT)


def test_another_pod_streams_an_answer(cluster):
    result = cluster.in_client("stream.py", URL, "1")
    assert "Paris" in result["texts"][0]
    assert len(result["arrivals"]) > 30


def test_eight_clients_stream_at_once_from_one_pod(cluster):
    result = cluster.in_client("stream.py", URL, "8")
    arrivals = result["arrivals"]
    first_to_end = min(len(arrivals) - arrivals[::-1].index(client) for client in range(8))
    assert all(arrivals[:first_to_end].count(client) > 1 for client in range(8))
    assert all("Paris" in text for text in result["texts"])


def test_kubectl_get_shows_the_state(cluster):
    header, row = (line.split() for line in cluster.kubectl("get", "modelservers", "smollm2", *DEFAULT).splitlines())
    assert header == ["NAME", "PHASE", "READY", "REASON", "BACKEND", "DOWNLOAD", "URL", "AGE"]
    assert row[:6] == ["smollm2", "Ready", "1/1", "UpToDate", "llama-cpp", "http://smollm2.default.svc/v1"]
    assert re.fullmatch(r"[0-9a-f]{40}", cluster.get("modelserver/smollm2", *DEFAULT)["status"]["resolved"]["commit"])


def test_pod_is_sized_as_the_status_says(cluster):
    sizing, [pod] = cluster.get("modelserver/smollm2", *DEFAULT)["status"]["sizing"], cluster.pods("smollm2", *DEFAULT)
    assert sizing.pop("contextLength") == 8192
    assert sizing == pod["spec"]["containers"][0]["resources"]
    assert (set(sizing["requests"]), set(sizing["limits"])) == ({"cpu", "memory", "ephemeral-storage"}, {"memory"})


def test_pod_has_no_token_no_service_links_and_a_read_only_root(cluster):
    script = "env; ls /var/run/secrets/kubernetes.io; touch /var/tmp/mark; true"
    result = cluster.run("kubectl", "exec", "deployment/smollm2", *DEFAULT, "--", "sh", "-c", script)
    assert "SMOLLM2_SERVICE_HOST" not in result.stdout
    assert "No such file" in result.stderr
    assert "Read-only file system" in result.stderr


def test_engine_uses_the_library_for_this_processor(cluster):
    script = "cat /proc/[0-9]*/maps /proc/cpuinfo 2>/dev/null; true"
    seen = cluster.kubectl("exec", "deployment/smollm2", *DEFAULT, "--", "sh", "-c", script)
    [variant] = set(re.findall(r"libggml-cpu-(\w+)\.so", seen))
    assert (variant in ("x64", "sse42", "sandybridge", "ivybridge", "piledriver")) == (" avx2 " not in seen)


def test_engine_runs_on_our_kernels(cluster):
    log = cluster.kubectl("logs", "deployment/smollm2", "-c", "server", *DEFAULT)
    assert re.search(r"Kernels: matmul on (avx\S+), attention on \1, sampling on \1", log)


def test_deleted_service_comes_back(cluster):
    cluster.kubectl("delete", "service/smollm2", *DEFAULT)
    eventually(lambda: cluster.kubectl("get", "service/smollm2", "--ignore-not-found", *DEFAULT), interval=0.5)


def test_editing_the_resource_rolls_the_pods(cluster):
    before = cluster.pod_names("smollm2", *DEFAULT)
    patch = {"spec": {"servedName": "renamed", "quantization": "q4_k_m", "rollout": {"soakSeconds": 1}}}
    cluster.kubectl("patch", "modelserver/smollm2", "--type=merge", "-p", json.dumps(patch), *DEFAULT)
    cluster.condition("smollm2", "Progressing", "RollingOut", *DEFAULT)
    assert cluster.condition("smollm2", "Ready", "Serving", *DEFAULT)["status"] == "True"
    cluster.condition("smollm2", "Progressing", "UpToDate", *DEFAULT)
    assert not before & cluster.pod_names("smollm2", *DEFAULT)
    cluster.kubectl("wait", "--for=delete", "pod", *before, "--timeout=60s", *DEFAULT)
    assert cluster.in_client("stream.py", URL, "1")["models"] == ["renamed"]


def test_kubectl_scale_changes_the_number_of_pods_and_rolls_none(cluster):
    before = cluster.pod_names("smollm2", *DEFAULT)
    cluster.kubectl("scale", "modelserver/smollm2", "--replicas=2", *DEFAULT)
    assert cluster.condition("smollm2", "Progressing", "UpToDate", *DEFAULT)
    assert before < cluster.pod_names("smollm2", *DEFAULT)
    scale = cluster.get("modelserver/smollm2", "--subresource=scale", *DEFAULT)
    assert scale["status"] == {"replicas": 2, "selector": "modelserver.dev/name=smollm2"}
    assert cluster.get("modelserver/smollm2", *DEFAULT)["status"]["readyReplicas"] == 2


def test_deleting_it_removes_everything_it_made(cluster):
    def left():
        return [
            name
            for name in cluster.kubectl("get", "all,endpointslices,controllerrevisions", "-o", "name", *DEFAULT).split()
            if "smollm2" in name
        ]

    assert len(left()) >= 5
    cluster.kubectl("delete", "modelserver/smollm2", *DEFAULT)
    eventually(lambda: not left(), 100, 1)
