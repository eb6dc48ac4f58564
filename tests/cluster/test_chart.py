import shutil

import pytest

from tests.support.machine import ROOT, eventually
from tests.support.manifests import manifest

OPERATOR = "system:serviceaccount:modelserver-system:modelserver-operator"


def test_chart_passes_lint(cluster):
    assert "0 chart(s) failed" in cluster.run("helm", "lint", "--strict", "charts/modelserver").stdout


def test_misspelt_value_is_refused(cluster):
    assert "endpont" in cluster.helm("upgrade", "--set", "hub.endpont=http://x", check=False).stderr


@pytest.mark.parametrize(
    "action",
    [
        "get secrets",
        "create pods",
        "delete deployments",
        "delete pvc",
        "patch modelservers",
        "create pods --subresource=exec",
    ],
)
def test_operator_may_do_no_more_than_it_needs(cluster, action):
    assert cluster.kubectl("auth", "can-i", *action.split(), "--as", OPERATOR, check=False).strip() == "no"


def test_operator_meets_the_restricted_level_and_holds_no_model_library(cluster):
    label = "pod-security.kubernetes.io/enforce=restricted"
    assert not cluster.run("kubectl", "label", "--dry-run=server", "namespace/modelserver-system", label).stderr
    packages = cluster.kubectl(
        "exec", "deployment/modelserver-operator", "-n", "modelserver-system", "--", "pip", "list"
    )
    assert "kopf" in packages
    assert not any(name in packages for name in ("torch", "transformers", "llama", "numpy"))


def test_upgrade_upgrades_the_crd(cluster, tmp_path):
    crd = shutil.copytree(ROOT / "charts/modelserver", tmp_path / "chart") / "generated/crd.yaml"
    crd.write_text(crd.read_text().replace("Number of pods.", "As the next release puts it."))
    cluster.helm("upgrade", chart=tmp_path / "chart")
    assert "As the next release puts it." in cluster.kubectl("get", "crd/modelservers.modelserver.dev", "-o", "json")


def test_uninstall_keeps_the_crd_and_the_models(cluster, namespace):
    cluster.apply(manifest("kept", replicas=0), *namespace)
    cluster.condition("kept", "Ready", "ScaledToZero", *namespace)
    cluster.helm("uninstall")
    try:
        assert not cluster.get("deployments", "-n", "modelserver-system")["items"]
        assert len(cluster.get("modelserver/kept", "service/kept", *namespace)["items"]) == 2
    finally:
        cluster.helm("install")


def test_operator_that_is_stopped_gives_its_lease_back(cluster):
    system, holder = ("-n", "modelserver-system"), "jsonpath={.spec.holderIdentity}"
    pods = ("pods", "-l", "app.kubernetes.io/name=modelserver-operator", *system)
    cluster.apply(manifest("proof", replicas=0), "-n", "default")
    cluster.condition("proof", "Ready", "ScaledToZero", "-n", "default")
    cluster.kubectl("delete", "modelserver/proof", "-n", "default")
    cluster.kubectl("scale", "deployment/modelserver-operator", "--replicas=0", *system)
    try:
        eventually(lambda: not cluster.get(*pods)["items"], 90, 1)
        assert cluster.kubectl("get", "lease/modelserver-operator", "-o", holder, *system) == ""
    finally:
        cluster.kubectl("scale", "deployment/modelserver-operator", "--replicas=2", *system)
