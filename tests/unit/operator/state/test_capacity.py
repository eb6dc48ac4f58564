from dataclasses import replace

import pytest

from modelserver_core.spec.status import Problem
from modelserver_operator.state.capacity import exceeds_whole_quota
from tests.support.plans import condition_of, live_template, reconciled, rolling_out

NODE = {"status": {"allocatable": {"cpu": "64", "memory": "23Gi", "ephemeral-storage": "1Ti"}}}
LACKS_MEMORY = "0/2 nodes are available: 2 Insufficient memory."
NO_VICTIMS = " preemption: 0/2 nodes are available: 1 No preemption victims found for incoming pod,"
NO_VICTIMS += " 1 Preemption is not helpful for scheduling."
NOT_HELPFUL = " preemption: 0/2 nodes are available: 2 Preemption is not helpful for scheduling."


def after_the_wait(memory, message, nodes):
    pending = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}
    observed = rolling_out(pending, resources={"requests": {"memory": memory}})
    [_, new_pod] = observed.labelled_pods
    new_pod["spec"] = observed.deployment["spec"]["template"]["spec"]
    return reconciled(replace(observed, nodes=nodes), seconds=181)


@pytest.mark.parametrize(("message", "nodes"), [(LACKS_MEMORY, [NODE]), (LACKS_MEMORY + NOT_HELPFUL, [])])
def test_pod_that_no_node_could_hold_is_rolled_back_and_costs_no_good_one(message, nodes):
    observed = after_the_wait("900Gi", message, nodes)
    good_pod, _ = observed.labelled_pods
    assert live_template(observed)["metadata"]["annotations"] == good_pod["metadata"]["annotations"]
    degraded = condition_of(observed, "Degraded")
    assert degraded.reason == "RolledBack"
    assert "900Gi of memory (see spec.resources.requests)" in degraded.message


@pytest.mark.parametrize(("message", "nodes"), [(LACKS_MEMORY, [NODE]), (LACKS_MEMORY + NO_VICTIMS, [])])
def test_pod_that_would_fit_in_an_old_ones_place_gets_it(message, nodes):
    observed = after_the_wait("20Gi", message, nodes)
    assert observed.deployment["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 1


@pytest.mark.parametrize(("requested", "expected"), [("900Gi", True), ("3Gi", False)])
def test_quota_is_told_from_its_use(requested, expected):
    message = (
        f"exceeded quota: team, requested: pods=1,requests.memory={requested}, used: pods=1,requests.memory=3Gi, "
        "limited: pods=1,requests.memory=4Gi"
    )
    assert exceeds_whole_quota(Problem.of("QuotaExceeded", message)) is expected
