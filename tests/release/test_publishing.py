"""Publishes a release to a registry, and installs from there as a user would, on nodes that have no image yet."""

import contextlib
import json
import subprocess
import sys

import pytest

from modelserver_core import __version__
from tests.cluster.kubectl import SYSTEM
from tests.cluster.sandbox.lifecycle import HOST, sandbox
from tests.support.certificates import self_signed
from tests.support.machine import eventually, tool
from tests.support.manifests import SMALL, manifest
from tests.support.models import weights
from tests.support.stores import running
from tests.support.traffic import client, count, counted, reachable, text_of


@pytest.fixture(scope="module")
def cluster(registry, tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    certificate, key = self_signed(folder, f"IP:{HOST}")
    http = {"addr": registry.partition("/")[0], "tls": {"certificate": str(certificate), "key": str(key)}}
    settings = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder / "data")}}, "http": http}
    (folder / "config.yml").write_text(json.dumps(settings))
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as cleanup:
        model = weights(quantization="q8_0").path
        patch.setenv("SSL_CERT_FILE", str(certificate))  # For containerd, buildah, oras and Helm.
        patch.setenv("CUDA", "")
        cluster = cleanup.enter_context(sandbox(folder / "hub", short_clocks=True, images=()))
        cluster.hub.add("org/gguf", {"model.gguf": model})
        cluster.inside(cleanup.enter_context, running(tool("docker-registry"), ["serve", "config.yml"], folder))
        eventually(lambda: "listening on" in (folder / "log").read_text())
        cluster.run("scripts/release", "publish", registry)
        yield cluster


def assert_serves(cluster, name):
    model = f"{cluster.hub_endpoint}/org/gguf/resolve/main/model.gguf"
    cluster.apply(manifest(name, model=model, **SMALL))
    cluster.kubectl("wait", "--for=condition=Reconciled", f"modelserver/{name}", "--timeout=5m")
    gateway = cluster.inside(reachable, cluster.address("modelserver-gateway", *SYSTEM))
    assert text_of(cluster.inside(count, client(gateway), name, 12)) == counted(12)
    cluster.kubectl("delete", f"modelserver/{name}", "--cascade=foreground")


@pytest.mark.parametrize(("image", "package"), [("operator", "kopf"), ("serving", "llama-cpp-python")])
def test_image_is_a_list_of_both_architectures_each_with_its_sbom(cluster, registry, tmp_path, image, package):
    repository = f"{registry}/modelserver-{image}"
    index = json.loads(cluster.run("oras", "manifest", "fetch", f"{repository}:{__version__}").stdout)
    assert sorted(item["platform"]["architecture"] for item in index["manifests"]) == ["amd64", "arm64"]
    for item in index["manifests"]:
        found = cluster.run("oras", "discover", "--format", "json", f"{repository}@{item['digest']}").stdout
        [sbom] = json.loads(found).get("referrers") or json.loads(found)["manifests"]
        cluster.run("oras", "pull", "--output", tmp_path, f"{repository}@{sbom['digest']}")
        document = json.loads((tmp_path / f"{image}-{item['platform']['architecture']}.spdx.json").read_text())
        names = {entry["name"].replace("_", "-") for entry in document["packages"]}
        assert {"modelserver", package} <= names


def test_one_helm_install_needs_no_checkout(cluster, registry, tmp_path):
    install = (
        f"helm install modelserver oci://{registry}/charts/modelserver -n modelserver-system --create-namespace --wait"
    )
    cluster.run("bash", "-c", f"cd {tmp_path} && {install}")
    assert_serves(cluster, "from-helm")
    cluster.helm("uninstall")
    cluster.kubectl("delete", "crd/modelservers.modelserver.dev", "namespace/modelserver-system")


def test_install_yaml_and_the_wheel_need_no_helm(cluster, registry, tmp_path):
    cluster.run("oras", "pull", "--output", tmp_path, f"{registry}/modelserver-release:{__version__}")
    cluster.kubectl("apply", "-f", tmp_path / "install.yaml")
    cluster.kubectl("wait", "deployments", "--all", "--for=condition=Available", "--timeout=5m", *SYSTEM)
    assert_serves(cluster, "from-yaml")

    [wheel] = tmp_path.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True
    )
    assert (tmp_path / "site/modelserver_kernels/libkernels.so").exists()
    command = [sys.executable, tmp_path / "site/bin/modelserver", "--version"]
    assert __version__ in subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path / "site")}, text=True)
