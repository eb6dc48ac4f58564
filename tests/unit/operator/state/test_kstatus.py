"""What Helm and Flux conclude from a status. tests/cluster/test_gitops.py has Helm itself conclude it."""

from dataclasses import replace

import pytest

from modelserver_operator.state.observed import Observed, ScalingState
from modelserver_operator.status import make_deleting_status
from tests.support.plans import READY, annotated, crashed, edited, reconciled, resource, rolling_out, running, status_of

UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": "full"}]}
LOADING = {"initContainerStatuses": READY["initContainerStatuses"]}


def outcome(observed):
    _, conditions = status_of(observed)
    [true] = [
        name
        for name in ("Reconciled", "Reconciling", "Stalled")
        if getattr(conditions.get(name), "status", "") == "True"
    ]
    return true, conditions["Reconciled"].reason


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (lambda: Observed(resource()), ("Reconciling", "RollingOut")),
        (lambda: Observed(resource(replicas=0)), ("Reconciling", "RollingOut")),
        (lambda: running(LOADING), ("Reconciling", "RollingOut")),
        (lambda: running(UNSCHEDULABLE), ("Reconciling", "Unschedulable")),
        (lambda: running(READY), ("Reconciled", "UpToDate")),
        (lambda: running(READY, LOADING, replicas=2), ("Reconciling", "RollingOut")),
        (lambda: running(replicas=0), ("Reconciled", "UpToDate")),
        (lambda: running(crashed(1, "NotAModel")), ("Stalled", "NotAModel")),
        (lambda: edited(running(READY), model="org/other"), ("Reconciling", "RollingOut")),
        (lambda: edited(running(crashed(1, "NotAModel")), model="org/other"), ("Reconciling", "RollingOut")),
        (lambda: edited(running(READY, crashed(1, "SourceChanged")), model="org/other"), ("Reconciling", "RollingOut")),
        (lambda: annotated(running(READY), {"modelserver.dev/paused": "true"}), ("Reconciling", "Paused")),
        (lambda: rolling_out(crashed(5), servedName="new"), ("Stalled", "RolledBack")),
    ],
)
def test_exactly_one_outcome_holds(state, expected):
    assert outcome(state()) == expected


def test_problem_that_may_pass_stalls_once_it_has_outlasted_the_deadline():
    observed = running(UNSCHEDULABLE, rollout={"deadlineSeconds": 60})
    observed.resource["status"] = status_of(observed)[0].model_dump(mode="json", exclude_none=True)
    assert outcome(replace(observed, now=observed.now + 59))[0] == "Reconciling"
    late = replace(observed, now=observed.now + 61)
    for _ in range(2):
        assert outcome(late)[0] == "Stalled"
        late.resource["status"] = status_of(late)[0].model_dump(mode="json", exclude_none=True)

    late.resource["metadata"]["generation"] += 1
    for _ in range(2):
        assert outcome(late)[0] == "Reconciling", "an edit gets its own time"
        late.resource["status"] = status_of(late)[0].model_dump(mode="json", exclude_none=True)


def test_model_that_goes_to_sleep_is_neither_ready_nor_what_kstatus_takes_for_unready():
    status, conditions = status_of(reconciled(edited(running(READY), replicas=0)))
    assert (conditions["Ready"].status, conditions["Ready"].reason) == ("false", "ScaledToZero")
    assert conditions["Progressing"].message == "It is scaling to zero, and its pods are stopping."
    assert status.readiness == "1/0"


def test_deletion_that_is_held_up_counts_the_pods_that_are_left_and_names_the_finalizer():
    observed = running()
    observed.resource["metadata"] |= {"deletionTimestamp": "2027-01-01T00:00:00Z", "finalizers": ["example.com/hold"]}
    status = make_deleting_status(observed)
    assert (status.phase, status.ready_replicas, status.conditions[0].status) == ("Terminating", 0, "False")
    assert "example.com/hold" in status.conditions[0].message


@pytest.mark.parametrize(("replicas", "expected"), [(1, []), (3, ["ReplicasIgnored"])])
def test_scaling_an_autoscaled_model_by_hand_is_warned_of(replicas, expected):
    observed = running(READY, replicas=replicas, autoscaling={"maxReplicas": 4})
    status, _ = status_of(replace(observed, scaling=ScalingState(1, {}, False, None, [])))
    assert [warning.reason for warning in status.warnings or ()] == expected


def test_refusal_of_an_earlier_revisions_pods_does_not_fail_the_edit_that_fixes_it():
    observed = running()
    refused = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": "forbidden"}]}
    observed.replica_sets[0].update(spec=observed.deployment["spec"], status=refused)
    assert outcome(observed) == ("Stalled", "PodRefused")

    fixed = reconciled(edited(observed, servedName="new"))
    fixed.deployment["status"] = refused
    assert outcome(fixed) == ("Reconciling", "RollingOut")
