from dataclasses import replace

from modelserver_core.protocol.adapters import AdapterList, AdapterProgress, AdapterReport
from modelserver_core.spec.status import Problem
from tests.support.plans import (
    READY,
    claim,
    edited,
    kinds,
    live_template,
    plan_for,
    reconciled,
    rolling_out,
    running,
    status_of,
    template,
)

SQL = {"name": "sql", "model": "org/sql"}
CHAT = {"name": "chat", "model": "org/chat"}
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
LOADED = {"state": "Ready", "pin": OLD_COMMIT}


def listed(observed):
    [content] = observed.adapter_list["data"].values()
    return AdapterList.model_validate_json(content)


def reporting(observed, *pods):
    """Have each pod report on the present list, with one entry for each adapter."""
    wanted = listed(observed)
    reports = {}
    for name, entries in enumerate(pods):
        progress = [AdapterProgress(id=each.id, **entry) for each, entry in zip(wanted.adapters, entries, strict=True)]
        reports[str(name)] = AdapterReport(list_digest=wanted.digest, adapters=progress)
    return replace(observed, adapter_reports=reports)


def states(observed):
    return [adapter.state for adapter in status_of(observed)[0].adapters]


def test_adding_changing_and_removing_adapters_writes_only_their_list():
    observed = running(READY)
    for adapters in ([SQL], [SQL | {"model": "org/sql-2"}, CHAT], []):
        observed = edited(observed, adapters=adapters)
        plan = plan_for(observed)
        assert (kinds(plan.changes), kinds(plan.removals)) == (["ConfigMap"], [])
        observed = reconciled(observed)
        assert [entry.model for entry in listed(observed).adapters] == [entry["model"] for entry in adapters]


def test_adapter_is_ready_once_every_pod_serves_the_version_that_the_first_one_found():
    observed = running(READY, READY, replicas=2, adapters=[SQL])
    observed = reconciled(reporting(observed, [LOADED], [{"state": "Loading"}]))
    assert (listed(observed).adapters[0].pin, states(observed)) == (OLD_COMMIT, ["Loading"])
    observed = reconciled(reporting(observed, [LOADED | {"pin": NEW_COMMIT}], [LOADED]))
    assert (listed(observed).adapters[0].pin, states(observed)) == (OLD_COMMIT, ["Loading"])
    assert states(reporting(observed, [LOADED], [LOADED])) == ["Ready"]


def test_bad_adapter_is_named_and_the_model_stays_ready():
    failed = {"state": "Failed", "problem": Problem.of("WrongBaseModel", "It does not fit.")}
    observed = reporting(running(READY, adapters=[SQL, CHAT]), [LOADED, failed])
    _, conditions = status_of(observed)
    assert states(observed) == ["Ready", "Failed"]
    assert (conditions["Ready"].status, conditions["Degraded"].reason) == ("True", "AdapterFailed")
    assert "chat has failed with WrongBaseModel" in conditions["Degraded"].message


def test_pod_that_has_not_seen_the_list_is_nudged():
    observed = reporting(running(READY, adapters=[SQL]), [{"state": "Loading"}])
    assert not plan_for(observed).changes
    observed = reconciled(edited(observed, adapters=[SQL, CHAT]))
    assert kinds(plan_for(observed).changes) == ["Pod"]


def test_adapter_on_a_claim_that_does_not_exist_leaves_the_pods_alone():
    before = running(READY)
    after = reconciled(edited(before, adapters=[{"name": "sql", "model": "pvc://typo/sql"}]))
    assert live_template(after) == live_template(before)
    assert status_of(after)[0].adapters[0].reason == "ClaimNotFound"


def test_pod_without_lora_has_only_the_server():
    assert [container["name"] for container in template(engine={"lora": False})["spec"]["containers"]] == ["server"]


def test_claim_that_comes_late_is_the_users_change_and_is_not_held_like_an_upgrade():
    observed = running(READY, rollout={"strategy": "Recreate"}, adapters=[{"name": "sql", "model": "pvc://late/sql"}])
    observed = reconciled(replace(observed, claims={"late": claim("ReadWriteMany")}))
    assert "late" in str(live_template(observed)["spec"]["volumes"])


def test_old_pod_that_cannot_load_the_new_models_adapter_does_not_fail_it():
    failed = {"state": "Failed", "problem": Problem.of("WrongBaseModel", "It does not fit.")}
    observed = reporting(rolling_out({}, adapters=[SQL], contextLength=999), [failed])
    assert states(observed) == ["Loading"]


def test_adapter_with_one_of_the_models_names_fails():
    status, _ = status_of(running(READY, servedName="other", aliases=["sql"], adapters=[SQL, CHAT | {"name": "test"}]))
    assert [adapter.reason for adapter in status.adapters] == ["NameInUse"] * 2
