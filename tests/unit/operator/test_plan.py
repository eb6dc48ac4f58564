import copy
import json
from datetime import UTC, datetime, timedelta

import pytest

from modelserver_core.manifest import parse_manifest
from modelserver_operator.observed import Observed
from modelserver_operator.plan import make_plan
from modelserver_operator.settings import Settings
from modelserver_operator.status import make_status
from tests.support.manifests import manifest

SETTINGS = {"servingImage": "cpu:1", "servingCudaImage": "cuda:1"}
NOW = datetime(2026, 1, 1, tzinfo=UTC)
FETCHED = {"state": {"terminated": {"exitCode": 0, "message": '{"backend": "transformers"}'}}}
READY = {"conditions": [{"type": "Ready", "status": "True"}], "initContainerStatuses": [{"name": "fetch", **FETCHED}]}


def resource(**spec):
    return manifest(**spec) | {"metadata": {"name": "test", "namespace": "ns", "uid": "u", "generation": 3}}


def plan_for(observed, **settings):
    return make_plan(observed, Settings.model_validate(SETTINGS | settings))


def template(settings=None, **spec):
    return plan_for(Observed(resource(**spec)), **settings or {}).changes[1]["spec"]["template"]


def owned_by(uid):
    return {"ownerReferences": [{"uid": uid, "controller": True}]}


def running(*pod_statuses, **spec):
    """What is observed once the planned objects exist and have these pods."""
    service, deployment = copy.deepcopy(plan_for(Observed(resource(**spec))).changes)
    deployment["metadata"]["uid"] = "d"
    metadata = deployment["spec"]["template"]["metadata"]
    pods = [{"metadata": metadata | owned_by("rs"), "status": status} for status in pod_statuses]
    return Observed(resource(**spec), deployment, service, [{"metadata": {"uid": "rs", **owned_by("d")}}], pods)


def status_of(observed, now=NOW):
    status = make_status(observed, plan_for(observed), None, now)
    return status, {condition.type: condition for condition in status.conditions}


def fetch(**container):
    return {"initContainerStatuses": [{"name": "fetch", **container}]}


def test_nothing_is_written_when_the_api_server_has_only_tidied_our_objects():
    observed = running(resources={"limits": {"cpu": "2000m"}, "requests": {"cpu": 1}})
    container = observed.deployment["spec"]["template"]["spec"]["containers"][0]
    container |= {"resources": {"limits": {"cpu": "2"}, "requests": {"cpu": "1"}}, "terminationMessagePath": "/x"}
    del container["env"]
    assert plan_for(observed).changes == ()


def test_edited_child_is_restored():
    observed = running()
    observed.deployment["spec"]["replicas"] = 5
    assert [item["kind"] for item in plan_for(observed).changes] == ["Deployment"]


def test_removed_annotation_is_removed():
    before = running(service={"annotations": {"a": "b"}})
    after = Observed(resource(), before.deployment, before.service)
    assert [item["kind"] for item in plan_for(after).changes] == ["Service"]


def test_foreign_object_of_the_same_name_is_left_alone():
    observed = Observed(resource(), service={"metadata": {"name": "test"}})
    assert plan_for(observed).changes == ()
    assert status_of(observed)[1]["Ready"].reason == "NameConflict"


def test_only_changes_that_concern_a_pod_roll_it():
    assert template(replicas=3, service={"type": "NodePort"}) == template()
    assert template(servedName="other") != template()


def test_pod_reads_the_spec_with_text_untouched():
    system = 'costs $(HF_TOKEN) and "$$"\n'
    text = template(defaults={"system": system})["metadata"]["annotations"]["modelserver.dev/manifest"]
    assert parse_manifest(text.encode(), "pod").spec.defaults.system == system


def test_download_secret_reaches_only_the_init_container():
    pod = template(download={"secretRef": {"name": "token"}})["spec"]
    assert pod["initContainers"][0]["envFrom"] == [{"secretRef": {"name": "token"}}]
    assert "token" not in json.dumps(pod["containers"])


@pytest.mark.parametrize(("gpus", "image"), [(1, "cuda:1"), ("0", "cpu:1")])
def test_gpu_limit_selects_the_cuda_image(gpus, image):
    pod = template(resources={"limits": {"nvidia.com/gpu": gpus}})["spec"]
    assert pod["containers"][0]["image"] == pod["initContainers"][0]["image"] == image


def test_resource_wins_over_the_charts_defaults():
    defaults = {"nodeSelector": {"a": "1", "b": "1"}, "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "1"}]}
    own = {"nodeSelector": {"b": "2"}, "env": [{"name": "B", "value": "2"}, {"name": "HF_ENDPOINT", "value": "mine"}]}
    pod = template({"modelDefaults": defaults, "hubEndpoint": "http://mirror"}, pod=own)["spec"]
    assert pod["nodeSelector"] == {"a": "1", "b": "2"}
    assert [item["value"] for item in pod["initContainers"][0]["env"]] == ["1", "2", "mine"]


@pytest.mark.parametrize(
    ("pods", "phase", "reason"),
    [
        ([], "Pending", "Pending"),
        ([fetch(state={"running": {}})], "Downloading", "Downloading"),
        ([fetch(**FETCHED)], "Loading", "Loading"),
        ([fetch(**FETCHED, lastState={"terminated": {"exitCode": 1}})], "Loading", "Loading"),
        ([READY], "Ready", "Serving"),
        ([{"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}], "Pending", "Unschedulable"),
        ([fetch(state={"waiting": {"reason": "ImagePullBackOff"}})], "Failed", "ImageUnavailable"),
        ([fetch(state={"terminated": {"exitCode": 137, "reason": "OOMKilled"}})], "Failed", "OOMKilled"),
        ([READY, fetch(state={"terminated": {"exitCode": 1}})], "Degraded", "Serving"),
    ],
)
def test_phase_follows_the_pods(pods, phase, reason):
    status, conditions = status_of(running(*pods))
    assert (status.phase, conditions["Ready"].reason) == (phase, reason)
    assert conditions["Ready"].status == str(reason == "Serving")


def test_failure_stays_in_status_while_the_next_try_runs():
    ended = {"exitCode": 1, "message": '{"reason": "ModelNotFound", "message": "No such repository."}'}
    _, conditions = status_of(running(fetch(state={"running": {}}, lastState={"terminated": ended})))
    assert (conditions["Degraded"].reason, conditions["Degraded"].message) == ("ModelNotFound", "No such repository.")


@pytest.mark.parametrize(
    "message", ["a traceback", '{"reason": "not a word", "message": ""}', '{"reason": "A", "message": 7}']
)
def test_malformed_report_is_not_copied_into_status(message):
    _, conditions = status_of(running(fetch(state={"terminated": {"exitCode": 1, "message": message}})))
    assert conditions["Degraded"].reason == "ContainerFailed"


def test_pod_that_only_wears_our_label_does_not_count():
    observed = running(READY)
    observed.labelled_pods[0]["metadata"] |= owned_by("someone else")
    assert status_of(observed)[0].ready_replicas == 0


def test_old_pods_keep_it_ready_while_it_rolls():
    old = running(READY)
    _, conditions = status_of(
        Observed(resource(servedName="new"), old.deployment, old.service, old.replica_sets, old.labelled_pods)
    )
    assert (conditions["Ready"].status, conditions["Progressing"].status) == ("True", "True")


def test_status_is_the_same_a_day_later():
    observed = running(READY)
    first, conditions = status_of(observed)
    observed.resource["status"] = first.model_dump(mode="json")
    assert status_of(observed, NOW + timedelta(days=1))[0] == first
    assert (first.resolved.backend, first.url, conditions["Progressing"].status) == (
        "transformers",
        "http://test.ns.svc/v1",
        "False",
    )
