import hashlib

import pytest

from tests.support.machine import ROOT, eventually
from tests.support.manifests import ACCEPTED, REFUSED, manifest
from tests.support.models import weights


def dry_run(cluster, document):
    """Validates in a namespace that no test writes to, since a dry run also fails if the name is taken."""
    command = ["kubectl", "create", "--dry-run=server", "-n", "kube-public", "-f", "-"]
    return cluster.run(*command, document=document, check=False)


@pytest.mark.parametrize("document", ACCEPTED)
def test_api_server_accepts_what_run_accepts(cluster, document):
    result = dry_run(cluster, document)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("document", "word"), REFUSED)
def test_api_server_refuses_what_run_refuses(cluster, document, word):
    result = dry_run(cluster, document)
    assert result.returncode != 0
    assert word in result.stderr


def test_every_example_passes_validation(cluster):
    output = cluster.kubectl("apply", "--dry-run=server", "-n", "kube-public", "-f", "examples")
    assert output.count("modelserver.modelserver.dev/") == len(list((ROOT / "examples").glob("*.yaml")))


def test_failure_shows_in_status_with_its_cause(cluster, namespace):
    cases = {
        "absent": ({"model": "hf://HuggingFaceTB/no-such-model"}, "ModelNotFound", "HuggingFaceTB/no-such-model"),
        "format": ({"quantization": "q9"}, "UnknownQuantization", "Q4_K_M"),
        "secret": ({"download": {"secretRef": {"name": "nowhere"}}}, "SecretNotFound", "nowhere"),
        "context": ({"contextLength": 100_000}, "ContextTooLong", "8192"),
        "unknown": ({"model": "org/unknown"}, "UnsupportedArchitecture", "made-up"),
        "vendor": ({"resources": {"limits": {"amd.com/gpu": 1}}}, "UnsupportedGpu", "amd.com/gpu"),
        "typo": ({"pod": {"tolerations": [{"kye": "a"}]}}, "ObjectRefused", "kye"),
        "root": ({"pod": {"securityContext": {"runAsUser": 0}}}, "PodSecurityRefused", "runAsUser=0"),
        "huge": ({"resources": {"requests": {"cpu": "4000"}}}, "Unschedulable", "Insufficient cpu"),
    }
    if not cluster.is_sandbox:
        del cases["unknown"]
    for name, (spec, _, _) in cases.items():
        cluster.apply(manifest(name, **spec), *namespace)
    for name, (_, reason, words) in cases.items():
        condition = cluster.condition(name, "Ready", reason, *namespace)
        assert condition["status"] == "False"
        assert words in condition["message"]


def test_scheduler_looks_for_the_claimed_gpu_only_once_the_model_is_resolved(cluster, sandbox, namespace):
    devices = {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "no-such-class"}}]}
    template = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "one-gpu"}}
    cluster.apply(template | {"spec": {"spec": {"devices": devices}}}, *namespace)
    pod = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one-gpu"}]}
    cluster.apply(manifest(resources={"claims": [{"name": "gpu"}]}, pod=pod), *namespace)
    assert "no-such-class" in cluster.condition("test", "Ready", "Unschedulable", *namespace)["message"]
    assert cluster.get("modelserver/test", *namespace)["status"]["resolved"]["commit"]


def test_restricted_pod_serves_from_an_address_as_any_user(cluster, sandbox, namespace):
    digest = hashlib.sha256(weights(quantization="q8_0").path.read_bytes()).hexdigest()
    spec = {
        "model": f"{cluster.hub_endpoint}/org/gguf/resolve/main/model.gguf",
        "download": {"sha256": digest},
        "auth": {"secretRef": {"name": "keys"}},
        "resources": {"limits": {"cpu": "1", "memory": "600Mi"}, "requests": {"cpu": "100m"}},
        "pod": {"securityContext": {"runAsUser": 1000680000, "runAsGroup": 0}},
    }
    cluster.apply(manifest("2.dotted", **spec), *namespace)
    cluster.condition("2.dotted", "Ready", "Serving", *namespace)
    url = cluster.get("modelserver/2.dotted", *namespace)["status"]["url"] + "/chat/completions"
    assert cluster.in_client("stream.py", url, "1", "first")["statuses"] == [401]

    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"team": "first\n"}}
    cluster.apply(secret, *namespace)
    eventually(lambda: cluster.in_client("stream.py", url, "1", "first")["statuses"] == [200], 150, 2)
    assert "Paris" in cluster.in_client("stream.py", url, "1", "first")["texts"][0]
    assert cluster.in_client("stream.py", url, "1", "second")["statuses"] == [401]
    assert ", 1 threads," in cluster.kubectl("logs", "-l", "modelserver.dev/name", "--tail=-1", *namespace)


def test_transformers_backend_serves_inside_a_memory_limit(cluster, namespace):
    spec = {"resources": {"limits": {"memory": "1500Mi"}}, "pod": {"securityContext": {"runAsUser": 4242}}}
    cluster.apply(manifest("torch", **spec), *namespace)
    cluster.condition("torch", "Ready", "Serving", *namespace)
    status = cluster.get("modelserver/torch", *namespace)["status"]
    assert status["resolved"]["backend"] == "transformers"
    assert all(
        "Paris" in text for text in cluster.in_client("stream.py", status["url"] + "/chat/completions", "4")["texts"]
    )
    assert cluster.pods("torch", *namespace)[0]["status"]["containerStatuses"][0]["restartCount"] == 0
