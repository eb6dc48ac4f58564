"""Every source, and the cache, on real volumes and against real stores."""

import base64
import contextlib
import os

import httpx2
import pytest

from modelserver_core.protocol.siblings import FILE_PATH, TOKEN_HEADER
from tests.support.hub import COMMIT
from tests.support.machine import eventually
from tests.support.manifests import NO_SOAK, SMALL, manifest
from tests.support.models import tiny
from tests.support.stores import image_layer, registry_server, s3_server


def using(hub):
    """A value for `spec.pod` that downloads from this Hub."""
    return {"env": [{"name": "HF_ENDPOINT", "value": hub.url}]}


def assert_answers(cluster, name, namespace):
    cluster.condition(name, "Ready", "Serving", *namespace)
    url = cluster.get("modelserver", name, *namespace)["status"]["url"] + "/chat/completions"
    eventually(lambda: "Paris" in "".join(cluster.in_client("stream.py", url, "1")["texts"]))


def test_s3_model_waits_for_a_late_and_then_a_corrected_secret(cluster, namespace, hub, gguf, tmp_path):
    with contextlib.ExitStack() as servers:
        s3 = cluster.inside(servers.enter_context, s3_server(tmp_path, hub.server_address[0]))
        cluster.inside(s3.put, "chat/model.gguf", gguf.read_bytes())
        cluster.apply(manifest(model="s3://models/chat", download={"secretRef": {"name": "s3"}}, **SMALL), *namespace)
        cluster.condition("test", "Ready", "SecretNotFound", *namespace)
        cluster.create("Secret", "s3", *namespace, stringData=s3.environment | {"AWS_SECRET_ACCESS_KEY": "hunter2"})
        cluster.condition("test", "Ready", "AccessDenied", *namespace)
        seen = cluster.kubectl("get", "modelservers,events,pods", "-o", "yaml", *namespace)
        seen += cluster.kubectl("logs", "-l", "modelserver.dev/name", *namespace, check=False)
        assert "hunter2" not in seen and "Signature" not in seen
        cluster.create("Secret", "s3", *namespace, stringData=s3.environment)
        assert_answers(cluster, "test", namespace)


def test_container_image_serves_with_a_registry_secret(cluster, namespace, hub, gguf, tmp_path):
    with contextlib.ExitStack() as servers:
        registry = cluster.inside(servers.enter_context, registry_server(tmp_path, hub))
        model = cluster.inside(registry.push, "chat", image_layer({"models/model.gguf": gguf.read_bytes()}))
        login = {"type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": registry.login}}
        cluster.create("Secret", "login", *namespace, **login)
        plain = {"env": [{"name": "OCI_PLAIN_HTTP", "value": "true"}]}
        cluster.apply(manifest(model=model, download={"secretRef": {"name": "login"}}, pod=plain, **SMALL), *namespace)
        assert_answers(cluster, "test", namespace)
    assert cluster.get("modelserver/test", *namespace)["status"]["resolved"]["digest"].startswith("sha256:")


def test_claim_is_served_in_place_and_never_deleted(cluster, namespace, volume, gguf):
    cluster.apply(manifest(model="pvc://models/chat.gguf", **SMALL), *namespace)
    cluster.condition("test", "Ready", "ClaimNotFound", *namespace)
    (volume("models") / "chat.gguf").write_bytes(gguf.read_bytes())
    assert_answers(cluster, "test", namespace)
    script = "touch /mnt/modelserver/mark; find /var/cache/modelserver -size +1M"
    result = cluster.run("kubectl", "exec", "deployment/test", *namespace, "--", "sh", "-c", script)
    assert (result.stdout, "Read-only" in result.stderr) == ("", True)
    cluster.kubectl("delete", "modelserver/test", "--cascade=foreground", *namespace)
    assert "deletionTimestamp" not in cluster.get("pvc/models", *namespace)["metadata"]


def test_life_of_a_shared_cache(cluster, namespace, hub, volume, gguf):
    folder, size = volume("class", claim=False), gguf.stat().st_size
    storage, hub.allowance = {"size": "1Gi", "storageClassName": f"{namespace[1]}-class"}, size // 2
    cluster.apply(
        manifest(model="org/gguf", replicas=2, storage=storage, pod=using(hub), logLevel="error", **SMALL), *namespace
    )

    # Progress shows, and two replicas on one node download once.
    eventually(lambda: "%, " in cluster.kubectl("get", "modelservers", *namespace), 120, 1)
    assert 0 < cluster.get("modelserver/test", *namespace)["status"]["download"]["percent"] <= 50
    hub.allowance = None
    cluster.condition("test", "Progressing", "UpToDate", *namespace)
    assert len({pod["spec"]["nodeName"] for pod in cluster.pods("test", *namespace)}) == 1
    assert size < sum(hub.sent) < 1.5 * size
    assert "download" not in cluster.get("modelserver/test", *namespace)["status"]

    # The repository moves on and the Hub goes down, and new pods serve the same bytes without asking.
    hub.moved["org/gguf"], hub.is_down = ("1" * 40, "org/gguf"), True
    hub.requests.clear()
    cluster.patch("test", *namespace, replicas=1, servedName="edited", rollout=NO_SOAK)
    cluster.condition("test", "Progressing", "UpToDate", *namespace)
    assert (hub.requests, cluster.get("modelserver/test", *namespace)["status"]["resolved"]["commit"]) == ([], COMMIT)

    # A file goes bad under a running pod, whose server then restarts.
    hub.is_down, [pod], [file] = False, cluster.pods("test", *namespace), folder.rglob("model.gguf")
    with file.open("r+b") as damaged:
        damaged.seek(-4, os.SEEK_END)
        damaged.write(b"oops")
    cluster.kubectl("exec", pod["metadata"]["name"], *namespace, "--", "sh", "-c", "kill 1")
    cluster.kubectl("wait", "--for=delete", "pod", pod["metadata"]["name"], "--timeout=3m", *namespace)
    assert_answers(cluster, "test", namespace)
    assert file.read_bytes() == gguf.read_bytes()

    # Only a refresh follows the repository, and leaving the claim does not delete it.
    cluster.patch("test", *namespace, storage=None)
    cluster.kubectl("annotate", "modelserver/test", "modelserver.dev/refresh=1", *namespace)
    cluster.kubectl(
        "wait", "modelserver/test", f"--for=jsonpath={{.status.resolved.commit}}={'1' * 40}", "--timeout=3m", *namespace
    )
    cluster.condition("test", "Progressing", "UpToDate", *namespace)
    assert len(cluster.get("pvc", *namespace)["items"]) == 1
    eventually(
        lambda: len(cluster.get("controllerrevisions,jobs", *namespace)["items"]) == 2
    )  # Of weights and of pods.


def test_volume_problems_show_in_status(cluster, namespace, volume):
    volume("roots", kind="hostPath")
    volume("gone").rmdir()
    volume("single", "ReadWriteOncePod")
    cases = {
        "roots": ({"storage": {"claimName": "roots"}}, "VolumeUnwritable"),
        "gone": ({"storage": {"claimName": "gone"}}, "VolumeUnavailable"),
        "class": ({"storage": {"size": "1Gi", "storageClassName": "nowhere"}}, "ClaimPending"),
        "small": ({"storage": {"size": "10Mi"}}, "InsufficientStorage"),
        "single": ({"storage": {"claimName": "single"}, "replicas": 2}, "ClaimNotShareable"),
    }
    for name, (spec, _) in cases.items():
        cluster.apply(manifest(name, model="org/gguf", **SMALL | spec), *namespace)
    for name, (_, reason) in cases.items():
        assert cluster.condition(name, "Degraded", reason, *namespace)["status"] == "True"


def test_model_that_cannot_fit_says_what_it_needs_before_any_download(cluster, namespace, hub, gguf):
    cluster.apply(manifest(model="org/gguf", pod=using(hub), resources={"limits": {"memory": "300Mi"}}), *namespace)
    message = cluster.condition("test", "Ready", "InsufficientMemory", *namespace)["message"]
    assert not cluster.get("deployments", *namespace)["items"]
    assert sum(hub.sent) < gguf.stat().st_size / 4
    cluster.patch("test", *namespace, resources={"limits": {"memory": message.split("limit of ")[1].split()[0]}})
    assert_answers(cluster, "test", namespace)


def test_quota_refusal_shows_in_status(cluster, namespace):
    cluster.create("ResourceQuota", "none", *namespace, spec={"hard": {"pods": "0"}})
    cluster.apply(manifest(), *namespace)
    assert "quota" in cluster.condition("test", "Ready", "QuotaExceeded", *namespace)["message"]


@pytest.mark.exclusive
def test_node_cache_and_proxy_of_the_chart(cluster, namespace, hub):
    values = f"nodeCache.enabled=true,download.proxy={hub.url},hub.endpoint=http://hub.invalid"
    cluster.helm("upgrade", "--set", values)
    try:
        pod = {"nodeSelector": {"kubernetes.io/hostname": "node1"}}
        cluster.apply(manifest(model="org/gguf", pod=pod, **SMALL), *namespace)
        assert "hostPath" in cluster.condition("test", "Ready", "PodSecurityRefused", *namespace)["message"]
        cluster.kubectl("label", "namespace", namespace[1], "pod-security.kubernetes.io/enforce-")
        cluster.patch("test", *namespace, servedName="tried-at-once")
        assert_answers(cluster, "test", namespace)
        hub.requests.clear()
        cluster.patch("test", *namespace, pod={"securityContext": {"runAsUser": 4242}}, rollout=NO_SOAK)
        cluster.condition("test", "Progressing", "UpToDate", *namespace)
        assert not hub.requests
    finally:
        cluster.kubectl("delete", "modelserver/test", *namespace)
        cluster.helm("upgrade")


def test_second_replica_takes_converted_weights_from_the_first_and_nobody_else_can(cluster, namespace, hub):
    hub.add("org/tiny", {file.name: file for file in tiny("full").iterdir()})
    cluster.apply(manifest(model="org/tiny", quantization="q8_0", pod=using(hub), **SMALL), *namespace)
    cluster.condition("test", "Progressing", "UpToDate", *namespace)
    url = cluster.inside(answering, cluster.address("test", *namespace))
    [first] = cluster.pod_names("test", *namespace)

    hub.is_down = True
    hub.requests.clear()
    cluster.patch("test", *namespace, replicas=2)
    cluster.condition("test", "Progressing", "UpToDate", *namespace)
    [second] = cluster.pod_names("test", *namespace) - {first}
    assert hub.requests == []
    assert "Took the weights of a ready replica" in cluster.kubectl("logs", second, "-c", "fetch", *namespace)

    digest = cluster.kubectl(
        "exec", first, *namespace, "--", "sh", "-c", "sha256sum /var/cache/modelserver/v1/converted/*/*.gguf"
    ).split()[0]
    [secret] = cluster.get("secrets", *namespace)["items"]
    token = base64.b64decode(secret["data"]["token"]).decode()
    assert token not in cluster.kubectl("get", "modelservers,pods,controllerrevisions,events", "-o", "yaml", *namespace)

    def status_with(offered):
        return httpx2.get(f"{url}{FILE_PATH}", params={"sha256": digest}, headers={TOKEN_HEADER: offered}).status_code

    assert [cluster.inside(status_with, offered) for offered in ("", "0" * 64, token)] == [404, 404, 200]


def answering(url):
    """kube-proxy learns of a ready pod a moment after its status does."""

    def answers():
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/readyz", timeout=2).is_success

    eventually(answers)
    return url
