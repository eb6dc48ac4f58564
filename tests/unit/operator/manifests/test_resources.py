import pytest

from modelserver_core import names
from modelserver_core.sizing import parking
from modelserver_core.spec.quantity import parse_quantity
from tests.support.plans import EIGHT_BILLION, kinds, live_template, plan_for, resolved, running, template

GIB = 2**30


def test_pod_gets_memory_for_weights_and_kv_cache():
    sizing = plan_for(resolved()).sizing
    assert sizing.context_length == 32768
    assert sizing.requests["cpu"] == "6"
    assert 9 * GIB < parse_quantity(sizing.requests["memory"]) == parse_quantity(sizing.limits["memory"]) < 11 * GIB
    weights_and_parking = parse_quantity(sizing.requests["ephemeral-storage"])
    assert 5 * GIB < weights_and_parking - 4 * GIB < 6 * GIB


@pytest.mark.parametrize(
    ("job_node_cores", "resources", "wanted_cores"),
    [(2, {}, "6"), (32, {}, None), (2, {"requests": {"cpu": "1"}}, None), (2, {"limits": {"cpu": "1"}}, None)],
)
def test_pod_is_told_the_cores_that_a_small_node_under_the_job_took(
    monkeypatch, job_node_cores, resources, wanted_cores
):
    monkeypatch.setitem(EIGHT_BILLION, "nodeCores", job_node_cores)
    server, _ = live_template(running(resources=resources))["spec"]["containers"]
    values = {variable["name"]: variable.get("value") for variable in server["env"]}
    assert values.get(names.WANTED_CORES_VARIABLE) == wanted_cores


def test_users_resources_win_and_the_context_follows():
    sizing = plan_for(resolved(resources={"limits": {"memory": "7Gi", "cpu": 2}})).sizing
    assert sizing.limits == {"memory": "7Gi", "cpu": "2"}
    assert sizing.requests["memory"] == "7Gi"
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
    assert kinds(plan.changes) == ["Service"]
    assert plan.blocking_problem.reason == reason


def test_gpu_model_gets_no_computed_memory_limit():
    assert plan_for(resolved(resources={"limits": {"nvidia.com/gpu": 1}})).sizing.limits == {"nvidia.com/gpu": "1"}


def test_task_that_the_job_found_impossible_gets_no_pod(monkeypatch):
    refusal = {"reason": "UnsupportedTask", "message": "It cannot."}
    monkeypatch.setitem(EIGHT_BILLION, "refusedTasks", {"rerank": refusal})
    plan = plan_for(resolved(task="rerank"))
    assert kinds(plan.changes) == ["Service"]
    assert plan.blocking_problem.reason == "UnsupportedTask"
    assert "Deployment" in kinds(plan_for(resolved()).changes)


@pytest.mark.parametrize(
    ("spec", "budget"),
    [
        ({"contextLength": 512, "maxConcurrency": 1}, lambda disk: disk < GIB),
        ({"resources": {"limits": {"ephemeral-storage": "6Gi"}}}, lambda disk: 0 < disk < GIB),
        ({"resources": {"requests": {"ephemeral-storage": "1Gi"}}}, lambda disk: disk == 0),
    ],
)
def test_parking_gets_less_disk_for_a_small_cache_or_under_the_users_own_amount(spec, budget):
    server, _ = template(**spec)["spec"]["containers"]
    [variable] = [variable for variable in server["env"] if variable["name"] == parking.BUDGET_VARIABLE]
    assert budget(int(variable["value"]))


def test_parking_in_memory_is_added_to_the_memory_and_takes_no_disk():
    off, in_memory = (
        plan_for(resolved(engine={"parking": settings})).sizing
        for settings in ({"size": 0}, {"medium": "memory", "size": "2Gi"})
    )
    assert in_memory.requests["ephemeral-storage"] == off.requests["ephemeral-storage"]
    assert in_memory.context_length == off.context_length
    assert 2 * GIB <= parse_quantity(in_memory.limits["memory"]) - parse_quantity(off.limits["memory"]) < 2.3 * GIB


def test_large_response_store_is_added_to_the_memory_or_takes_its_room_from_the_users_limit():
    usual, large = (plan_for(resolved(responses=settings)).sizing for settings in ({}, {"maxSize": "1056Mi"}))
    assert GIB <= parse_quantity(large.limits["memory"]) - parse_quantity(usual.limits["memory"]) < 1.2 * GIB
    limited = {"resources": {"limits": {"memory": usual.limits["memory"]}}}
    assert plan_for(resolved(**limited)).blocking_problem is None
    assert plan_for(resolved(**limited, responses={"maxSize": "20Gi"})).blocking_problem.reason == "InsufficientMemory"


def test_password_of_the_response_store_is_mounted_in_the_server():
    pod = template(responses={"redis": {"url": "redis://valkey", "secretRef": {"name": "database"}}})["spec"]
    assert any(mount["mountPath"].endswith("/database") for mount in pod["containers"][0]["volumeMounts"])
