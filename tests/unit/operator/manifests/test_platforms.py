"""Pods for namespaces with rules, for other architectures and for OpenShift."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelserver_core.spec.quantity import parse_quantity
from modelserver_operator.manifests.limit_fitting import fit_to_namespace
from modelserver_operator.state.namespace_limits import read_namespace_limits
from tests.support.plans import READY, claim, edited, live_template, plan_for, reconciled, resolved, running, template

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
EVICTABLE = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


def rules(quota=(), **container):
    limit_range = {"spec": {"limits": [{"type": "Container", **container}]}}
    return read_namespace_limits([limit_range], [{"spec": {"hard": dict.fromkeys(quota, "9")}}])


def containers(namespace_limits, **spec):
    pod = live_template(reconciled(replace(resolved(**spec), namespace_limits=namespace_limits)))["spec"]
    return {item["name"]: item["resources"] for item in pod["initContainers"] + pod["containers"]}


@given(st.lists(st.integers(1, 8000), min_size=3, max_size=3).map(sorted), st.integers(1, 16000), st.integers(1, 9))
def test_fitted_cpu_passes_every_rule_of_a_limit_range(bounds, request, ratio):
    lowest, default, highest = (f"{amount}m" for amount in bounds)
    limits = rules(
        min={"cpu": lowest}, default={"cpu": default}, max={"cpu": highest}, maxLimitRequestRatio={"cpu": ratio}
    )
    fitted = fit_to_namespace({"requests": {"cpu": f"{request}m"}, "limits": {}}, limits)
    request, limit = (round(1000 * parse_quantity(fitted[part].get("cpu", default))) for part in ("requests", "limits"))
    assert bounds[0] <= request <= limit <= bounds[2]
    assert limit <= ratio * request


def test_rules_that_the_pod_already_meets_change_nothing():
    assert containers(rules(default={"cpu": "64", "memory": "1Gi"})) == containers(rules())


def test_quota_on_limits_gives_every_container_both_even_on_a_gpu():
    found = containers(rules(["limits.cpu", "limits.memory"]), resources={"limits": {"nvidia.com/gpu": 1}})
    assert len(found) == 3
    assert all({"cpu", "memory"} <= resources["limits"].keys() for resources in found.values())


def test_users_own_amounts_stay_and_a_default_limit_below_them_is_raised():
    server = containers(rules(default={"cpu": "500m"}, min={"cpu": "4"}), resources={"requests": {"cpu": "3"}})[
        "server"
    ]
    assert (server["requests"]["cpu"], server["limits"]["cpu"]) == ("3", "4")


def test_model_shrinks_to_the_namespaces_maximum_or_names_it():
    assert containers(rules(max={"memory": "7Gi"}))["server"]["limits"]["memory"] == "7Gi"
    problem = plan_for(replace(resolved(), namespace_limits=rules(max={"memory": "1Gi"}))).blocking_problem
    assert problem.reason == "InsufficientMemory"
    assert "LimitRange allows a container at most 1Gi of memory" in problem.message


def architectures(pod):
    terms = pod["spec"]["affinity"].get("nodeAffinity", {}).get(REQUIRED, {}).get("nodeSelectorTerms", ())
    return [rule["values"] for term in terms for rule in term["matchExpressions"] if rule["key"].endswith("/arch")]


def test_pods_keep_to_the_architectures_of_their_image():
    both = {"architectures": ["amd64", "arm64"]}
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    assert architectures(template()) == [["amd64"]]
    assert architectures(template(both)) == [["amd64", "arm64"]]
    assert architectures(template(both, resources={"limits": {"nvidia.com/gpu": 1}})) == [["amd64"]]
    assert architectures(template(pod={"image": "mine:1"})) == []
    assert (
        architectures(template(pod={"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": zones}}}}))
        == [["amd64"]] * 2
    )


@pytest.mark.parametrize("is_openshift", [True, False])
def test_only_openshift_chooses_the_user_and_the_group(is_openshift):
    spec = {"backend": "sidecar", "sidecar": {"image": "engine:1"}, "storage": {"claimName": "mine"}}
    observed = replace(resolved(**spec), claims={"mine": claim("ReadWriteMany")})
    pod = live_template(reconciled(observed, isOpenshift=is_openshift))
    assert ("fsGroup" in str(pod), "runAsUser" in str(pod)) == (not is_openshift, not is_openshift)


def test_cluster_autoscaler_may_move_a_pod_only_while_there_is_another():
    observed = running(READY)
    [pod] = observed.labelled_pods
    pod["spec"] = live_template(observed)["spec"]
    assert plan_for(observed).changes == ()
    scaled = reconciled(edited(observed, replicas=2))
    local_volumes = [volume["name"] for volume in pod["spec"]["volumes"] if "emptyDir" in volume]
    assert scaled.labelled_pods[0]["metadata"]["annotations"][EVICTABLE] == ",".join(local_volumes)
    assert reconciled(edited(scaled, replicas=1)).labelled_pods[0]["metadata"]["annotations"][EVICTABLE] == ""


def test_common_metadata_reaches_every_object_and_replaces_no_pod():
    before = running(READY, READY, replicas=2)
    common = {"labels": {"cost-center": "7", "app.kubernetes.io/managed-by": "me"}, "annotations": {"team": "a"}}
    after = reconciled(edited(before, replicas=2, commonMetadata=common, inferencePool={}))
    for item in (after.deployment, after.service, after.disruption_budget, after.inference_pool, *after.revisions):
        assert (item["metadata"]["labels"]["cost-center"], item["metadata"]["annotations"]["team"]) == ("7", "a")
    assert live_template(after) == live_template(before)
