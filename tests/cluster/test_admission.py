"""Our pods under other clusters' admission rules, as far as an API server can be made to state them."""

import contextlib

import pytest

from tests.cluster.engine_hook import hooked_pod
from tests.cluster.kubectl import SYSTEM
from tests.support.machine import eventually
from tests.support.manifests import SMALL, manifest
from tests.support.traffic import client, count, counted, reachable, text_of

CONTAINERS = "(object.spec.containers + object.spec.?initContainers.orValue([]))"
LOWEST_ID = 1000680000
# OpenShift's restricted-v2, which fills in the namespace's own numbers where a pod names none.
OPENSHIFT = {
    "fsGroup is outside the namespace's range": (
        f"object.spec.securityContext.?fsGroup.orValue({LOWEST_ID}) >= {LOWEST_ID}"
    ),
    "runAsUser is outside the namespace's range": (
        f"{CONTAINERS}.all(c, c.?securityContext.?runAsUser.orValue({LOWEST_ID}) >= {LOWEST_ID})"
    ),
}
WANTS_GPU = f"{CONTAINERS}.exists(c, 'nvidia.com/gpu' in c.resources.?limits.orValue({{}}))"
AUTOPILOT = {
    "a pod without a GPU tolerates GPU nodes": (
        f"{WANTS_GPU} || !object.spec.?tolerations.orValue([]).exists(t, "
        "t.?key.orValue('') == 'nvidia.com/gpu' && t.?operator.orValue('') == 'Exists')"
    ),
    "a pod without a GPU selects GPU nodes": (
        f"{WANTS_GPU} || !('cloud.google.com/gke-accelerator' in object.spec.?nodeSelector.orValue({{}}))"
    ),
}


def assert_answers(cluster, name, namespace):
    url = cluster.inside(reachable, cluster.address(name, *namespace))
    assert text_of(cluster.inside(count, client(url), "any", 12)) == counted(12)


def refusal_of_low_group(cluster, namespace):
    """A policy takes a moment to apply, and this shows when it does."""
    restricted = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    spec = {
        "securityContext": {"fsGroup": 1},
        "containers": [{"name": "a", "image": "a", "securityContext": restricted}],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}
    return cluster.run("kubectl", "create", "--dry-run=server", "-f", "-", *namespace, document=pod, check=False).stderr


@contextlib.contextmanager
def enforcing(cluster, namespace, rules):
    """Has the API server refuse the namespace's pods that break a rule, each given as its message and its CEL."""
    name = namespace[1]
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    validations = [{"message": message, "expression": rule} for message, rule in rules.items()]
    policy = {"matchConstraints": {"resourceRules": [pods]}, "validations": validations}
    here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}
    binding = {"policyName": name, "validationActions": ["Deny"], "matchResources": here}
    cluster.apply(common | {"kind": "ValidatingAdmissionPolicy", "spec": policy})
    cluster.apply(common | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding})
    try:
        eventually(lambda: "ValidatingAdmissionPolicy" in refusal_of_low_group(cluster, namespace))
        yield
    finally:
        cluster.kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", name)


def restart_operator(cluster):
    old_leader = cluster.leader()
    cluster.kubectl("rollout", "restart", "deployment/modelserver-operator", *SYSTEM)
    eventually(lambda: cluster.leader() not in (old_leader, None, ""), 120, 0.5)
    cluster.kubectl("rollout", "status", "deployment/modelserver-operator", "--timeout=2m", *SYSTEM)


def test_model_serves_under_a_limit_range_whose_defaults_are_too_low(cluster, namespace, deploy):
    rule = {
        "type": "Container",
        "default": {"cpu": "200m", "memory": "256Mi", "ephemeral-storage": "100Mi"},
        "min": {"cpu": "20m", "memory": "64Mi"},
        "max": {"cpu": "800m", "memory": "4Gi"},
        "maxLimitRequestRatio": {"cpu": "8", "memory": "2"},
    }
    cluster.create("LimitRange", "strict", *namespace, spec={"limits": [rule]})
    deploy(resources={})
    assert_answers(cluster, "test", namespace)


def test_model_serves_under_a_quota_that_asks_for_limits_even_if_that_comes_later(cluster, namespace, deploy):
    deploy(replicas=0)
    hard = {"limits.cpu": "4", "limits.memory": "8Gi", "requests.cpu": "4", "requests.memory": "8Gi"}
    cluster.create("ResourceQuota", "team", *namespace, spec={"hard": hard})
    deploy()
    assert_answers(cluster, "test", namespace)


def test_pods_keep_off_a_node_whose_architecture_the_image_lacks(cluster, namespace, deploy):
    deploy(replicas=0)
    pod = cluster.get("deployment/test", *namespace)["spec"]["template"]["spec"]
    own_pods = [item["spec"] for item in cluster.get("pods", *SYSTEM)["items"]]
    for spec in (pod, *own_pods):
        [term] = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
        assert {"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]} in term["matchExpressions"]


@pytest.mark.exclusive
def test_openshifts_and_autopilots_rules_admit_every_pod_once_their_apis_are_there(
    cluster, namespace, deploy, volume, gguf
):
    # OpenShift would give the volume to the pod's group, and the pod a user that has no name.
    volume("cache").chmod(0o777)
    (volume("models") / "a.gguf").write_bytes(gguf.read_bytes())
    any_user = hooked_pod() | {"securityContext": {"runAsUser": LOWEST_ID + 7, "runAsGroup": 0}}
    on_gpu = {
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "pod": {"nodeSelector": {"cloud.google.com/gke-accelerator": "nvidia-l4"}},
    }
    with enforcing(cluster, namespace, OPENSHIFT | AUTOPILOT), contextlib.ExitStack() as cleanup:
        deploy("stored", wait=False, storage={"claimName": "cache"}, pod=any_user)
        deploy("sidecar", wait=False, backend="sidecar", sidecar={"image": "localhost/absent:1"})
        cluster.apply(manifest("gpu", model="org/gguf", **SMALL | on_gpu), *namespace)
        cluster.apply(manifest("gpu-claim", model="pvc://models/a.gguf", **SMALL | on_gpu), *namespace)
        for name, rule in (("stored", "fsGroup"), ("sidecar", "runAsUser"), ("gpu-claim", "without a GPU")):
            assert rule in cluster.condition(name, "Ready", "PodRefused", *namespace)["message"]

        cleanup.callback(restart_operator, cluster)
        for group, kind in (
            ("security.openshift.io", "SecurityContextConstraint"),
            ("auto.gke.io", "WorkloadAllowlist"),
        ):
            cleanup.callback(cluster.kubectl, "delete", "crd", cluster.define(group, kind))
        restart_operator(cluster)
        cluster.condition("stored", "Ready", "Serving", *namespace)
        assert_answers(cluster, "stored", namespace)
        # Their pods are admitted. This cluster has neither the engine's image nor a GPU.
        cluster.condition("sidecar", "Ready", "ImageUnavailable", *namespace)
        for name in ("gpu", "gpu-claim"):
            cluster.condition(name, "Ready", "Unschedulable", *namespace)
            assert cluster.pods(name, *namespace)
        cluster.kubectl("delete", "modelservers", "--all", *namespace)
