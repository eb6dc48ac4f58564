import json

import pytest

from modelserver_core.protocol import credentials
from modelserver_core.spec.manifest import parse_manifest
from modelserver_operator.state.observed import Observed
from tests.support.plans import plan_for, resolved, resource, template


def test_only_changes_that_concern_a_pod_roll_it():
    assert template(replicas=3, service={"type": "NodePort"}) == template()
    assert template(aliases=["a"], autoscaling={"maxReplicas": 2}, rollout={"strategy": "Surge"}) == template()
    assert template(servedName="other") != template()


def test_pod_gets_the_digest_of_its_credential_and_no_object_reveals_more():
    settings = {"peerSecret": b"the peer secret"}
    credential = credentials.credential_for(settings["peerSecret"], "ns/test", resource()["metadata"]["uid"])
    server, _ = template(settings)["spec"]["containers"]
    [digest] = [variable["value"] for variable in server["env"] if variable["name"] == credentials.DIGEST_VARIABLE]
    assert credentials.is_valid(credential, digest)
    assert not credentials.is_valid(digest, digest)
    assert not credentials.is_valid(credentials.credential_for(settings["peerSecret"], "other/test", "u"), digest)
    written = json.dumps(plan_for(resolved(), **settings).changes)
    assert credential not in written
    assert "the peer secret" not in written


def test_pod_reads_the_spec_with_text_untouched():
    system = 'costs $(HF_TOKEN) and "$$"\n'
    text = template(defaults={"system": system})["metadata"]["annotations"]["modelserver.dev/manifest"]
    assert parse_manifest(text.encode(), "pod").spec.defaults.system == system


def test_download_secret_reaches_only_the_containers_that_download():
    pod = template(download={"secretRef": {"name": "token"}})["spec"]
    server, adapter_sync = pod["containers"]
    assert pod["initContainers"][0]["envFrom"] == adapter_sync["envFrom"] == [{"secretRef": {"name": "token"}}]
    assert "token" not in json.dumps(server)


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


def test_users_toleration_of_a_lost_node_wins():
    own = {"key": "node.kubernetes.io/unreachable", "operator": "Exists"}
    tolerations = template(pod={"tolerations": [own]})["spec"]["tolerations"]
    assert [item.get("tolerationSeconds") for item in tolerations] == [None, 10]


def test_download_settings_of_the_chart_reach_the_job_and_not_the_server():
    settings = {"proxy": "http://proxy", "caBundle": "PEM"}
    _, job = plan_for(Observed(resource()), **settings).changes
    pod = template(settings)["spec"]
    variables = job["spec"]["template"]["spec"]["containers"][0]["env"]
    assert {item["name"] for item in variables} == {"HTTP_PROXY", "HTTPS_PROXY", "MODELSERVER_CA_BUNDLE"}
    assert pod["initContainers"][0]["env"] == variables
    assert pod["containers"][0]["env"] == []
