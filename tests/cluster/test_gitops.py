"""What a platform engineer relies on: Helm's verdict, ownership, and a record of all that the operator does."""

import json
import time

import pytest

from tests.cluster.engine_hook import SCRIPTED, create_hook, hooked_pod
from tests.support.machine import eventually
from tests.support.manifests import NO_SOAK, SMALL, manifest

CHILDREN = "deployments,services,controllerrevisions,persistentvolumeclaims"


@pytest.fixture
def helm_wait(cluster, sandbox, namespace, tmp_path):
    """Installs or upgrades a chart that holds one ModelServer. Returns Helm's error, which is empty on success."""
    create_hook(cluster, namespace)
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("apiVersion: v2\nname: model\nversion: 1.0.0\n")

    def apply(name, **spec):
        defaults = SMALL | {"model": SCRIPTED, "pod": hooked_pod(), "rollout": NO_SOAK}
        (tmp_path / "templates/model.yaml").write_text(json.dumps(manifest(name, **defaults | spec)))
        command = ["helm", "upgrade", "--install", name, tmp_path, "--wait", "--timeout=4m", *namespace]
        result = cluster.run(*command, check=False)
        assert "deadline exceeded" not in result.stderr
        return result.stderr if result.returncode else ""

    return apply


def test_helm_waits_for_a_model_and_fails_with_one_that_cannot_start(cluster, namespace, helm_wait):
    missing = f"{cluster.hub_endpoint}/org/gguf/resolve/main/absent.gguf"
    assert "Failed" in helm_wait("stopped", model=missing, replicas=0)
    assert "Failed" in helm_wait("test", model=missing)

    assert helm_wait("test") == ""
    [pod] = cluster.pod_names("test", *namespace)
    assert cluster.kubectl("get", "modelserver/test", "--no-headers", *namespace).split()[1:4] == [
        "Ready",
        "1/1",
        "UpToDate",
    ]

    assert "Failed" in helm_wait("test", model=missing)
    assert cluster.pod_names("test", *namespace) == {pod}
    assert "answered 404" in cluster.kubectl("get", "modelserver/test", "-o", "wide", *namespace)

    assert helm_wait("test", replicas=0) == ""
    assert not cluster.pods("test", *namespace)
    cluster.kubectl("wait", "modelserver/test", "--for=condition=Ready=False", "--timeout=5s", *namespace)
    cluster.kubectl("scale", "modelserver/test", "--replicas=1", *namespace)
    cluster.kubectl("wait", "modelserver/test", "--for=condition=Reconciled", "--timeout=3m", *namespace)
    assert cluster.get("modelserver/test", *namespace)["status"]["readyReplicas"] == 1


def test_faults_of_a_model_without_replicas_show_at_once(cluster, namespace, deploy):
    cluster.kubectl("create", "deployment", "taken", "--image=none", "--replicas=0", *namespace)
    cases = {
        "secret": ({"download": {"secretRef": {"name": "nowhere"}}}, "SecretNotFound"),
        "typo": ({"pod": {"tolerations": [{"kye": "a"}]}}, "ObjectRefused"),
        "taken": ({}, "NameConflict"),
    }
    for name, (spec, _) in cases.items():
        deploy(name, wait=False, replicas=0, **spec)
    for name, (_, reason) in cases.items():
        assert cluster.condition(name, "Degraded", reason, *namespace)["status"] == "True"


def test_pod_that_no_node_could_hold_never_costs_the_good_one(cluster, namespace, deploy):
    deploy(rollout={"surgeWaitSeconds": 1})
    good = cluster.pod_names("test", *namespace)
    cluster.patch("test", *namespace, resources={"requests": {"memory": "900Gi"}})
    message = cluster.condition("test", "Stalled", "RolledBack", *namespace)["message"]
    assert "900Gi of memory (see spec.resources.requests)" in message
    eventually(lambda: cluster.pod_names("test", *namespace) == good)
    assert "ReplacingInPlace" not in dict(cluster.events("test", *namespace))
    assert any("RolledBack" in line and f"{namespace[1]}/test" in line for line in cluster.operator_log().splitlines())


def test_orphans_are_adopted_with_no_restart_and_a_foreground_deletion_waits_for_them(
    cluster, namespace, deploy, volume
):
    def children():
        items = cluster.get(CHILDREN, *namespace)["items"]
        return {item["metadata"]["uid"]: item["metadata"].get("ownerReferences", [{}])[0].get("uid") for item in items}

    volume("class", claim=False)
    spec = {"storage": {"size": "1Gi", "storageClassName": f"{namespace[1]}-class"}}
    # Only a pod that knows its model reports its load.
    spec |= {"autoscaling": {"maxReplicas": 1}}
    deploy(**spec)
    eventually(lambda: not cluster.get("jobs", *namespace)["items"], 60, 1)
    before, pods = children(), cluster.pod_names("test", *namespace)
    cluster.kubectl("delete", "modelserver/test", "--cascade=orphan", *namespace)
    assert children() == dict.fromkeys(before)

    deploy(**spec)
    time.sleep(20)
    resource = cluster.get("modelserver/test", *namespace)
    assert children() == dict.fromkeys(before, resource["metadata"]["uid"])
    assert (cluster.pod_names("test", *namespace), resource["status"].get("warnings")) == (pods, None)
    assert "Deployment test" in dict(cluster.events("test", *namespace))["Adopted"]

    hold = json.dumps({"metadata": {"finalizers": ["example.com/hold"]}})
    cluster.kubectl("patch", "modelserver/test", "--type=merge", "-p", hold, *namespace)
    try:
        cluster.kubectl("delete", "modelserver/test", "--cascade=foreground", "--wait=false", *namespace)
        eventually(
            lambda: cluster.get("modelserver/test", *namespace)["metadata"]["finalizers"] == ["example.com/hold"],
            120,
            0.2,
        )
        assert not cluster.get(f"{CHILDREN},pods", *namespace)["items"]
        cluster.kubectl("wait", "modelserver/test", "--for=jsonpath={.status.readyReplicas}=0", *namespace)
        assert "example.com/hold" in cluster.condition("test", "Ready", "Deleting", *namespace)["message"]
    finally:
        cluster.kubectl(
            "patch", "modelserver/test", "--type=merge", "-p", '{"metadata": {"finalizers": []}}', *namespace
        )
    eventually(lambda: not cluster.get("secrets", *namespace)["items"], 60, 1)


def test_whatever_the_operator_does_leaves_an_event_and_a_log_line(cluster, namespace, deploy):
    def is_recorded(reason):
        warnings = cluster.kubectl(
            "get", "events", f"--field-selector=type=Warning,reason={reason}", "-o", "name", *namespace
        )
        lines = cluster.operator_log().splitlines()
        return warnings and any(reason in line and f"{namespace[1]}/test" in line for line in lines)

    deploy(commonMetadata={"labels": {"cost-center": "7"}})
    labelled = cluster.get(f"{CHILDREN},secrets", "-l", "cost-center=7", *namespace)["items"]
    assert {item["kind"] for item in labelled} == {"Deployment", "Service", "ControllerRevision", "Secret"}
    assert not {"Reverted", "Recreated", "NoReplicaAnswers"} & dict(cluster.events("test", *namespace)).keys()

    cluster.kubectl("label", "deployment/test", "cost-center=8", "--overwrite", *namespace)
    eventually(lambda: is_recorded("Reverted"), 60, 1)
    cluster.kubectl("delete", "service/test", *namespace)
    eventually(lambda: is_recorded("Recreated"), 60, 1)
    cluster.kill(*cluster.pods("test", *namespace))
    eventually(lambda: is_recorded("NoReplicaAnswers"), 60, 1)
    cluster.patch("test", *namespace, autoscaling={"maxReplicas": 1})
    cluster.kubectl("scale", "modelserver/test", "--replicas=3", *namespace)
    eventually(lambda: is_recorded("ReplicasIgnored"), 60, 1)


def test_inference_pool_comes_with_its_crd_and_goes_with_its_field(cluster, namespace, deploy):
    deploy(inferencePool={"endpointPicker": {"name": "picker"}})
    status = cluster.get("modelserver/test", *namespace)["status"]
    assert (status["phase"], [warning["reason"] for warning in status["warnings"]]) == ("Ready", ["NoInferencePools"])
    pods = cluster.pod_names("test", *namespace)

    pools = cluster.define("inference.networking.k8s.io", "InferencePool")
    try:
        cluster.patch("test", *namespace, inferencePool={"endpointPicker": {"failureMode": "FailOpen"}})
        cluster.kubectl("wait", "--for=create", "inferencepool/test", "--timeout=2m", *namespace)
        assert cluster.get("inferencepool/test", *namespace)["spec"] == {
            "selector": {"matchLabels": {"modelserver.dev/name": "test"}},
            "targetPorts": [{"number": 8000}],
            "endpointPickerRef": {"name": "picker", "port": {"number": 9002}, "failureMode": "FailOpen"},
        }
        cluster.patch("test", *namespace, inferencePool=None)
        cluster.kubectl("wait", "--for=delete", "inferencepool/test", *namespace)
        assert cluster.pod_names("test", *namespace) == pods
    finally:
        cluster.kubectl("delete", "crd", pools)
