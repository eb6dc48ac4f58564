import contextlib
import subprocess

import pytest

from modelserver_core import __version__
from tests.cluster.kubectl import Cluster
from tests.cluster.sandbox.lifecycle import obstacle, sandbox
from tests.support.machine import ROOT, unavailable
from tests.support.manifests import SMALL, manifest
from tests.support.models import weights


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    """A cluster with the chart installed as the README says, and a pod named `client` to call models from."""
    with contextlib.ExitStack() as cleanup:
        if kubeconfig := request.config.getoption("--kubeconfig"):
            cluster = Cluster(kubeconfig, request.config.getoption("--hub-endpoint"))
        else:
            if why := obstacle():
                unavailable(
                    f"This machine cannot host the test cluster: {why}. See --kubeconfig in docs/contributing.md."
                )
            subprocess.run(["make", "images"], cwd=ROOT, check=True)
            cluster = cleanup.enter_context(sandbox(_hub_folder(tmp_path_factory.mktemp("hub"))))

        cluster.helm("install", "--create-namespace")
        cleanup.callback(cluster.helm, "uninstall", check=False)
        image = f"--image=localhost/modelserver-serving:{__version__}"
        cluster.kubectl("run", "client", "-n", "default", image, "--command", "--", "sleep", "infinity")
        cleanup.callback(cluster.kubectl, "delete", "pod/client", "-n", "default", "--now", "--wait=false")
        cluster.kubectl("wait", "pod/client", "-n", "default", "--for=condition=Ready", "--timeout=5m")
        yield cluster


def _hub_folder(folder):
    (folder / "HuggingFaceTB").mkdir()
    (folder / "HuggingFaceTB/SmolLM2-135M-Instruct").symlink_to(weights().path)
    (folder / "files/gguf").mkdir(parents=True)
    (folder / "files/gguf/model.gguf").symlink_to(weights(quantization="q8_0").path)
    return folder


@pytest.fixture
def namespace(cluster, request):
    """The arguments that name a new namespace, in which Pod Security enforces the `restricted` level."""
    name = request.node.originalname.replace("_", "-")[:60].strip("-")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    yield "-n", name
    cluster.kubectl("delete", "modelservers", "--all", "-n", name, "--wait=false")
    cluster.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture
def gguf():
    return weights(quantization="q8_0").path


@pytest.fixture
def hub(cluster, gguf):
    if cluster.hub is None:
        pytest.skip("only the sandbox has servers and volumes of our own")
    cluster.hub.add("org/gguf", {"model.gguf": gguf})
    cluster.hub.sent.clear()
    yield cluster.hub
    cluster.hub.allowance, cluster.hub.is_down, cluster.hub.moved = None, False, {}


@pytest.fixture
def volume(cluster, namespace, tmp_path):
    """Makes a volume that both nodes can reach, with a claim or a storage class named as given."""

    def make(name, mode="ReadWriteOnce", claim=True, kind="local"):
        (folder := tmp_path / name).mkdir()
        anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        shared = {"accessModes": [mode], "storageClassName": f"{namespace[1]}-{name}"}
        body = {kind: {"path": str(folder)}, "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}}}
        cluster.create(
            "PersistentVolume", shared["storageClassName"], spec=shared | body | {"capacity": {"storage": "9Gi"}}
        )
        if claim:
            spec = shared | {"resources": {"requests": {"storage": "1Gi"}}}
            cluster.create("PersistentVolumeClaim", name, *namespace, spec=spec)
        return folder

    return make


@pytest.fixture
def deploy(cluster, namespace, hub):
    """Applies a small ModelServer of the real model and, unless told not to, waits until it is up to date."""

    def apply(name="test", wait=True, **spec):
        cluster.apply(manifest(name, **SMALL | {"model": "org/gguf", "maxConcurrency": 8} | spec), *namespace)
        if wait:
            cluster.condition(name, "Progressing", "UpToDate", *namespace)

    return apply


@pytest.fixture
def offered_namespace(cluster):
    """The one that the gateway offers by default."""
    yield "-n", "default"
    cluster.kubectl("delete", "modelservers,hpa", "--all", "--cascade=foreground", "-n", "default")
