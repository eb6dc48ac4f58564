import json
from dataclasses import replace

import pytest

from modelserver_operator.state.observed import Observed
from tests.support.plans import (
    EIGHT_BILLION,
    READY,
    condition_of,
    edited,
    kinds,
    owned_by,
    plan_for,
    resource,
    running,
    status_of,
)


def with_finished_job(ended):
    service, job = plan_for(Observed(resource())).changes
    job["metadata"]["uid"] = "job"
    status = {"containerStatuses": [{"name": "resolve", "state": {"terminated": ended}}]}
    return Observed(
        resource(), service=service, jobs=[job], labelled_pods=[{"metadata": owned_by("job"), "status": status}]
    )


def test_foreign_object_of_the_same_name_is_left_alone():
    observed = Observed(resource(), service={"kind": "Service", "metadata": {"name": "test"}})
    assert plan_for(observed).changes == ()
    assert condition_of(observed, "Ready").reason == "NameConflict"


def test_paused_model_is_described_and_left_alone():
    observed = replace(edited(running(READY), servedName="new"), service=None)
    observed.resource["metadata"]["annotations"] = {"modelserver.dev/paused": "true"}
    assert plan_for(observed).changes == ()
    assert status_of(observed)[0].ready_replicas == 1


def test_model_is_resolved_even_with_no_replicas_but_then_waits_for_a_slot():
    assert kinds(plan_for(Observed(resource(replicas=0))).changes) == ["Service", "Job"]
    assert kinds(plan_for(Observed(resource(replicas=0), may_resolve=False)).changes) == ["Service"]
    service, job = plan_for(Observed(resource(), may_resolve=False)).changes
    assert not service["spec"]["selector"].items() <= job["spec"]["template"]["metadata"]["labels"].items()


def test_result_is_stored_before_it_is_used_and_the_job_then_goes():
    observed = with_finished_job({"exitCode": 0, "message": json.dumps(EIGHT_BILLION)})
    [revision] = plan_for(observed).changes
    plan = plan_for(replace(observed, revisions=[revision]))
    assert kinds(plan.changes) == ["ControllerRevision", "Deployment"]
    assert kinds(plan.removals) == ["Job"]


@pytest.mark.parametrize("wrong", [{"fileBytes": -1}, {"nodeCores": 10**9}, {"resolved": {"commit": "../.."}}])
def test_report_that_is_out_of_bounds_is_not_used(wrong):
    assert plan_for(with_finished_job({"exitCode": 0, "message": json.dumps(EIGHT_BILLION | wrong)})).changes == ()


def test_only_a_change_of_weights_or_a_refresh_resolves_again():
    changes = plan_for(edited(running(), resources={"limits": {"memory": "9Gi"}})).changes
    assert kinds(changes) == ["ControllerRevision", "Deployment"]
    assert kinds(plan_for(edited(running(), quantization="q4_0")).changes) == ["Job"]
    observed = running()
    observed.resource["metadata"]["annotations"] = {"modelserver.dev/refresh": "1"}
    assert kinds(plan_for(observed).changes) == ["Job"]


def test_old_pods_serve_and_scale_while_a_new_model_resolves():
    observed = edited(running(READY), model="org/other", replicas=3)
    assert kinds(plan_for(observed).changes) == ["Job", "Deployment", "PodDisruptionBudget"]
    assert status_of(observed)[0].phase == "Ready"
    assert plan_for(observed).changes[1]["spec"] == observed.deployment["spec"] | {"replicas": 3}


def test_resolution_that_the_first_release_stored_is_still_in_use():
    stored = {"kind": "ControllerRevision", "metadata": {"name": "test-b11344be90", **owned_by("u")}}
    stored |= {"revision": 1, "data": {"resolution": EIGHT_BILLION}}
    plan = plan_for(Observed(resource(), revisions=[stored]))
    assert "Job" not in kinds(plan.changes)
    assert plan.removals == ()
    assert plan.running.pods.resolved.commit == "c0ffee" + "0" * 34


def test_remote_models_pod_is_small_and_needs_no_job():
    remote = {"upstreams": [{"url": "https://example.com/v1", "secretRef": {"name": "theirs"}}] * 2}
    observed = running(READY, model="any", backend="remote", remote=remote)
    pod = observed.deployment["spec"]["template"]["spec"]
    assert observed.jobs == ()
    assert "initContainers" not in pod
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "416Mi"}
    assert [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume] == ["theirs"]
