from modelserver_operator.state.events import Write, action_of, status_change_events, write_events
from tests.support.plans import READY, crashed, edited, plan_for, running, status_of, with_pod


def test_events_are_recorded_only_for_changes():
    observed = running(READY)
    status = status_of(observed)[0]
    observed.resource["status"] = status.model_dump(mode="json", exclude_none=True)
    assert status_change_events(observed.resource, status) == []
    broken = status_of(with_pod(observed, crashed(0), "0"))[0]
    assert status_change_events(observed.resource, broken) == [
        ("Warning", "NoReplicaAnswers", "No replica answers any more. its own words"),
        ("Warning", "EngineCrashed", "its own words"),
    ]


def test_write_is_told_apart_by_its_cause():
    observed = running(READY)
    served = observed.resource | {"status": {"currentRevision": "a", "serviceName": "test"}}
    [edited_service] = plan_for(edited(observed, service={"type": "NodePort"})).changes
    assert action_of(observed.service, None, observed.resource) == "Created"
    assert action_of(observed.service, None, served) == "Recreated"
    assert action_of(edited_service, observed.service, served) == "Updated"
    assert action_of(observed.service, observed.service | {"spec": {}}, served) == "Reverted"


def test_writes_of_one_kind_of_action_share_an_event_and_notes_get_none():
    writes = [
        Write("Created", "Service", "a"),
        Write("Updated", "ControllerRevision", "b"),
        Write("Created", "Job", "c"),
    ]
    assert write_events(writes) == [("Normal", "Created", "Created Service a, Job c.")]
