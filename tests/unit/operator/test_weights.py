"""Resolving, sizing and storage, as the operator plans them."""

import json
from dataclasses import replace

import pytest

from modelserver_core.quantity import parse_quantity
from modelserver_core.resource import Spec
from modelserver_operator.observed import Observed
from modelserver_operator.storage import cache_claim_name
from tests.support.plans import (
    EIGHT_BILLION,
    READY,
    edited,
    kinds,
    owned_by,
    plan_for,
    resolved,
    resource,
    running,
    status_of,
    template,
)

GIB = 2**30


def resolving(ended):
    service, job = plan_for(Observed(resource())).changes
    job["metadata"]["uid"] = "job"
    status = {"containerStatuses": [{"name": "resolve", "state": {"terminated": ended}}]}
    return Observed(
        resource(), service=service, jobs=[job], labelled_pods=[{"metadata": owned_by("job"), "status": status}]
    )


def test_model_is_resolved_only_once_a_replica_is_wanted():
    assert kinds(plan_for(Observed(resource(replicas=0))).changes) == ["Service"]
    service, job = plan_for(Observed(resource())).changes
    assert not service["spec"]["selector"].items() <= job["spec"]["template"]["metadata"]["labels"].items()


def test_result_is_stored_before_it_is_used_and_the_job_then_goes():
    observed = resolving({"exitCode": 0, "message": json.dumps(EIGHT_BILLION)})
    [revision] = plan_for(observed).changes
    plan = plan_for(replace(observed, revisions=[revision]))
    assert (kinds(plan.changes), kinds(plan.removals)) == (["Deployment"], ["Job"])


@pytest.mark.parametrize("lie", [{"fileBytes": -1}, {"nodeCores": 10**9}, {"resolved": {"commit": "../.."}}])
def test_report_that_is_out_of_bounds_is_not_used(lie):
    assert plan_for(resolving({"exitCode": 0, "message": json.dumps(EIGHT_BILLION | lie)})).changes == ()


def test_only_a_change_of_weights_or_a_refresh_resolves_again():
    assert kinds(plan_for(edited(running(), resources={"limits": {"memory": "9Gi"}})).changes) == ["Deployment"]
    assert kinds(plan_for(edited(running(), quantization="q4_0")).changes) == ["Job"]
    (observed := running()).resource["metadata"]["annotations"] = {"modelserver.dev/refresh": "1"}
    assert kinds(plan_for(observed).changes) == ["Job"]


def test_old_pods_serve_and_scale_while_a_new_model_resolves():
    observed = edited(running(READY), model="org/other", replicas=3)
    assert (kinds(plan_for(observed).changes), status_of(observed)[0].phase) == (["Job", "Scale"], "Ready")


def test_pod_gets_room_for_weights_and_cache():
    sizing = plan_for(resolved()).sizing
    assert (sizing.context_length, sizing.requests["cpu"]) == (32768, "6")
    assert 9 * GIB < parse_quantity(sizing.requests["memory"]) == parse_quantity(sizing.limits["memory"]) < 11 * GIB
    assert 5 * GIB < parse_quantity(sizing.requests["ephemeral-storage"]) < 6 * GIB


def test_users_resources_win_and_the_context_follows():
    sizing = plan_for(resolved(resources={"limits": {"memory": "7Gi", "cpu": 2}})).sizing
    assert (sizing.limits, sizing.requests["memory"]) == ({"memory": "7Gi", "cpu": "2"}, "7Gi")
    assert "cpu" not in sizing.requests
    assert 4096 < sizing.context_length < 16384
    assert plan_for(resolved(resources={"requests": {"memory": "20Gi"}})).sizing.limits == {"memory": "20Gi"}


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"resources": {"limits": {"memory": "4Gi"}}}, "InsufficientMemory"),
        ({"resources": {"limits": {"ephemeral-storage": "4Gi"}}}, "InsufficientStorage"),
        ({"contextLength": 200_000}, "ContextTooLong"),
    ],
)
def test_model_that_cannot_fit_gets_no_pod(spec, reason):
    plan = plan_for(resolved(**spec))
    assert (kinds(plan.changes), plan.obstacle.reason) == (["Service"], reason)


def test_gpu_model_gets_no_memory_limit_of_ours():
    assert plan_for(resolved(resources={"limits": {"nvidia.com/gpu": 1}})).sizing.limits == {"nvidia.com/gpu": "1"}


def claim_for(live, storage, **settings):
    name = cache_claim_name("test", Spec.model_validate(resource(storage=storage)["spec"]))
    return plan_for(replace(resolved(storage=storage), claims={name: live}), **settings).changes[1]


def test_claim_grows_and_neither_shrinks_nor_changes_class():
    live = claim_for(None, {"size": "20Gi"}, storageClassName="fast")
    assert claim_for(live, {"size": "10Gi"}, storageClassName="other")["kind"] == "Deployment"
    grown = claim_for(live, {"size": "30Gi"})["spec"]
    assert (grown["resources"]["requests"]["storage"], grown["storageClassName"]) == ("30Gi", "fast")


def test_node_cache_has_a_folder_for_each_namespace():
    pod = template({"nodeCachePath": "/cache"})["spec"]
    assert [volume["hostPath"]["path"] for volume in pod["volumes"] if "hostPath" in volume] == ["/cache/ns"]
    assert "ephemeral-storage" not in pod["containers"][0]["resources"]["requests"]


def test_download_settings_of_the_chart_reach_the_job_and_not_the_server():
    settings = {"proxy": "http://proxy", "caBundle": "PEM"}
    job, pod = plan_for(Observed(resource()), **settings).changes[1], template(settings)["spec"]
    variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {item["name"] for item in variables} == {"HTTP_PROXY", "HTTPS_PROXY", "MODELSERVER_CA_BUNDLE"}
    assert (pod["initContainers"][0]["env"], pod["containers"][0]["env"]) == (variables, [])


def test_progress_is_the_last_sound_line_of_the_log():
    observed = running({"initContainerStatuses": [{"name": "fetch", "state": {"running": {}}}]})
    good = b'{"download": {"percent": 40, "bytesPerSecond": 2500000, "secondsLeft": 65}}'
    log = b"\n".join([good, good.replace(b"40", b"400"), b"[]", b'{"down'])
    status, _ = status_of(replace(observed, fetch_logs={plan_for(observed).revision: log}))
    assert status.download.summary == "40%, 2.5 MB/s, 1m05s left"
