import json
import re
import shutil
from itertools import product

import pytest
import yaml

from tests.cluster.kubectl import SYSTEM
from tests.support.machine import ROOT, eventually
from tests.support.manifests import manifest
from tests.support.traffic import client, count, counted, reachable, text_of

READ = ["get", "list", "watch"]
ALL = [*READ, "create", "patch", "delete"]
OPERATOR_RIGHTS = {
    "modelservers": READ,
    "modelservers/status": ["patch"],
    "modelservers/finalizers": ["update"],
    "pods/finalizers": ["update"],
    # It deletes a canary's Deployment and Service.
    "deployments": ALL,
    "services": ALL,
    "replicasets": ["list", "watch"],
    "controllerrevisions": ALL,
    "jobs": ALL,
    "poddisruptionbudgets": ALL,
    "endpointslices": ALL,
    "networkpolicies": ALL,
    "horizontalpodautoscalers": ["list", "watch"],
    "limitranges": ["list", "watch"],
    "resourcequotas": ["list", "watch"],
    "inferencepools": ["get", "create", "patch", "delete"],
    "nodes": ["get"],
    "secrets": ["create"],
    "pods": [*READ, "patch", "delete"],
    "pods/log": ["get"],
    "configmaps": ALL,
    "events": ["list", "create"],
    "persistentvolumeclaims": ["get", "create", "patch", "delete"],
}
GATEWAY_RIGHTS = {"modelservers": ["list", "watch"], "endpointslices": ["list", "watch"]}
# What each may do in the release's namespace besides.
PEER_SECRET = {"secrets/modelserver-peer-secret": ["get"]}
OPERATOR_HOME_RIGHTS = {"leases": ["create"], "leases/modelserver-operator": ["get", "update"]}


def rights(cluster, account, namespace):
    """Each resource, or `resource/name`, and verb that the API server allows this service account in a namespace."""
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    }
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    user = f"system:serviceaccount:modelserver-system:{account}"
    reply = json.loads(cluster.kubectl("create", "--raw", path, "-f", "-", "--as", user, document=review))
    allowed = set()
    for rule in reply["status"]["resourceRules"]:
        for resource, name, verb in product(rule["resources"], rule.get("resourceNames", [""]), rule["verbs"]):
            allowed.add((f"{resource}/{name}" if name else resource, verb))
    return allowed


@pytest.mark.parametrize(
    ("component", "namespace_name", "expected"),
    [
        ("operator", "default", OPERATOR_RIGHTS),
        ("operator", "modelserver-system", OPERATOR_RIGHTS | OPERATOR_HOME_RIGHTS | PEER_SECRET),
        ("gateway", "default", GATEWAY_RIGHTS),
        ("gateway", "modelserver-system", GATEWAY_RIGHTS | PEER_SECRET),
    ],
)
def test_account_has_exactly_the_rights_that_it_needs(cluster, component, namespace_name, expected):
    pod = cluster.get(f"deployment/modelserver-{component}", *SYSTEM)["spec"]["template"]["spec"]
    granted = rights(cluster, pod["serviceAccountName"], namespace_name) - rights(cluster, "anyone", namespace_name)
    assert granted == {(resource, verb) for resource, verbs in expected.items() for verb in verbs}


def test_operator_meets_the_restricted_level_and_holds_no_model_library(cluster):
    label = "pod-security.kubernetes.io/enforce=restricted"
    assert not cluster.run("kubectl", "label", "--dry-run=server", "namespace/modelserver-system", label).stderr
    packages = cluster.kubectl(
        "exec", "deployment/modelserver-operator", "-n", "modelserver-system", "--", "pip", "list"
    )
    assert "kopf" in packages
    assert not any(name in packages for name in ("torch", "transformers", "llama", "numpy"))


@pytest.mark.exclusive
def test_upgrade_upgrades_the_crd(cluster, tmp_path):
    crd = shutil.copytree(ROOT / "charts/modelserver", tmp_path / "chart") / "generated/crd.yaml"
    definition = yaml.safe_load(crd.read_text())
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] = "As the next release puts it."
    crd.write_text(yaml.safe_dump(definition))
    cluster.helm("upgrade", chart=tmp_path / "chart")
    assert "As the next release puts it." in cluster.kubectl("get", "crd/modelservers.modelserver.dev", "-o", "json")


@pytest.mark.exclusive
def test_uninstall_keeps_the_crd_and_the_models_and_the_next_install_is_ready_when_it_says_so(
    cluster, namespace, deploy
):
    deploy(autoscaling={"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 1}, wait=False)
    cluster.condition("test", "Ready", "ScaledToZero", *namespace)
    cluster.helm("uninstall")
    try:
        assert not cluster.get("deployments", "-n", "modelserver-system")["items"]
        assert len(cluster.get("modelserver/test", "service/test", *namespace)["items"]) == 2

        renamed = ["helm", "install", "other", "charts/modelserver", "-n", "kube-public", "--dry-run=server"]
        assert "modelservers.modelserver.dev" in cluster.run(*renamed, check=False).stderr
        cluster.run(*renamed, "--set", "crds.enabled=false")
        cluster.run(*renamed, "--take-ownership")

        cluster.apply(manifest("unseen"), *namespace)
        assert cluster.kubectl("get", "modelserver/unseen", "--no-headers", *namespace).split()[1] == "Unseen"
        cluster.kubectl("delete", "modelserver/unseen", *namespace)
    finally:
        cluster.helm("install")
    pods = cluster.get("pods", *SYSTEM)["items"]
    new_pods = {
        pod["metadata"]["name"]: pod["status"]["podIP"] for pod in pods if "deletionTimestamp" not in pod["metadata"]
    }
    assert cluster.leader() in new_pods
    endpoints = cluster.get("endpointslice/test.wake", *namespace)["endpoints"]
    assert {endpoint["addresses"][0] for endpoint in endpoints} <= set(new_pods.values())
    url = cluster.inside(reachable, cluster.address("test", *namespace))
    assert text_of(cluster.inside(count, client(url), "any", 12)) == counted(12)


def operator_metric(cluster, pod, name):
    metrics = cluster.kubectl("get", "--raw", f"/api/v1/namespaces/modelserver-system/pods/{pod}:8080/proxy/metrics")
    return float(re.search(rf"^{name} (.+)", metrics, re.MULTILINE)[1])


@pytest.mark.exclusive
def test_stopped_operator_gives_its_lease_back_and_its_successor_rewrites_nothing(cluster, namespace, deploy):
    def versions():
        kinds = "modelservers,deployments,replicasets,services,controllerrevisions,jobs,pods"
        items = cluster.get(kinds, *namespace)["items"]
        return {(item["kind"], item["metadata"]["name"]): item["metadata"]["resourceVersion"] for item in items}

    def applies():
        """Counts even a server-side apply that changes nothing."""
        metrics = cluster.kubectl("get", "--raw", "/metrics")
        return re.findall(r'^apiserver_request_total\{.*verb="APPLY".*', metrics, re.MULTILINE)

    eventually(lambda: not cluster.get("modelservers", "--all-namespaces")["items"], 60, 1)
    deploy()
    eventually(lambda: not cluster.get("jobs", *namespace)["items"], 60, 1)
    operators = ("pods", "-l", "app.kubernetes.io/name=modelserver-operator", *SYSTEM)
    cluster.kubectl("scale", "deployment/modelserver-operator", "--replicas=0", *SYSTEM)
    try:
        eventually(lambda: not cluster.get(*operators)["items"], 90, 0.5)
        assert not cluster.leader()
        before = versions(), applies()
        assert all(before)
    finally:
        cluster.kubectl("scale", "deployment/modelserver-operator", "--replicas=2", *SYSTEM)
    successor = eventually(cluster.leader, 90, 0.5)
    eventually(lambda: operator_metric(cluster, successor, "modelserver_operator_reconcile_seconds_count"), 60, 0.5)
    assert operator_metric(cluster, successor, "modelserver_operator_reconcile_errors_total") == 0
    assert (versions(), applies()) == before
