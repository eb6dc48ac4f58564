import json
from dataclasses import replace

import pytest

from modelserver_operator.state.observed import Observed
from tests.support.plans import READY, claim, edited, plan_for, resource, running


def test_job_can_reach_a_claim_that_the_old_pod_holds():
    observed = edited(running(READY), model="pvc://mine/new.gguf")
    [job] = plan_for(replace(observed, claims={"mine": claim("ReadWriteOnce")})).changes
    assert "podAffinity" in job["spec"]["template"]["spec"]["affinity"]
    _, deployment = plan_for(replace(observed, claims={"mine": claim("ReadWriteOncePod")})).changes
    assert deployment["spec"]["replicas"] == 0


GPU = {"limits": {"nvidia.com/gpu": 1}}
ON_GPU_NODES = {
    "nodeSelector": {"cloud.google.com/gke-accelerator": "nvidia-l4", "kubernetes.io/arch": "amd64"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}, {"key": "team", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    "runtimeClassName": "nvidia",
}


def job_pod(claims=None, defaults=None, **spec):
    observed = Observed(resource(**spec), claims=claims or {})
    _, job = plan_for(observed, modelDefaults=defaults or {}).changes
    return job["spec"]["template"]["spec"]


def test_job_of_a_gpu_model_needs_no_gpu_node():
    pod = job_pod(resources=GPU, pod=ON_GPU_NODES, defaults={"nodeSelector": {"pool": "models"}})
    assert pod["nodeSelector"] == {"kubernetes.io/arch": "amd64", "pool": "models"}
    assert [item["key"] for item in pod["tolerations"]] == ["team"]
    assert pod["affinity"] == job_pod()["affinity"]
    assert "nvidia" not in json.dumps(pod)


def test_job_of_a_cpu_model_is_placed_as_the_model_is():
    pod = job_pod(pod=ON_GPU_NODES)
    pod["affinity"]["nodeAffinity"].pop("requiredDuringSchedulingIgnoredDuringExecution")  # The architecture.
    assert pod.items() >= ON_GPU_NODES.items()


@pytest.mark.parametrize(
    ("model", "volumes"),
    [("pvc://mine/a.gguf", []), ("/models/a.gguf", [{"name": "models", "hostPath": {"path": "/models"}}])],
)
def test_job_may_run_on_gpu_nodes_to_reach_a_volume_and_takes_no_gpu(model, volumes):
    selector = ON_GPU_NODES["nodeSelector"]
    mounts = [{"name": volume["name"], "mountPath": "/models"} for volume in volumes]
    given = {"nodeSelector": selector, "volumes": volumes, "volumeMounts": mounts}
    pod = job_pod({"mine": claim("ReadWriteOnce")}, model=model, resources=GPU, pod=given)
    assert pod["nodeSelector"] == selector
    assert pod["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert "gpu" not in json.dumps(pod["containers"][0]["resources"])
