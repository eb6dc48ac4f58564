"""Decides which Events to record: one for each change of state or object, and none while nothing changes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from modelserver_core.spec.status import Condition, Status
from modelserver_operator.state.objects import APPLIED_ANNOTATION, Object, annotation, condition


class Event(NamedTuple):
    """The content of a Kubernetes Event about a ModelServer."""

    type: Literal["Normal", "Warning"]
    reason: str
    message: str


Action = Literal["Created", "Recreated", "Updated", "Reverted", "Deleted", "Adopted"]

_EVENT_BY_ACTION: dict[Action, tuple[Literal["Normal", "Warning"], str]] = {
    "Created": ("Normal", "Created {}."),
    "Recreated": ("Warning", "Made {} again, which someone had deleted."),
    "Updated": ("Normal", "Updated {}."),
    "Reverted": ("Warning", "Undid someone's change to {}. Change the ModelServer instead."),
    "Deleted": ("Normal", "Deleted {}."),
    "Adopted": ("Normal", "Adopted {}, left by an earlier ModelServer of this name."),
}
# Their updates are the operator's own notes, or follow the gateway's pods. The log has them.
_KINDS_UPDATED_QUIETLY = ("ControllerRevision", "EndpointSlice", "Pod")
# They repeat what the other conditions say.
_SUMMARY_CONDITIONS = ("Reconciled", "Reconciling", "Stalled")


class Write(NamedTuple):
    """Something that the operator has done to an object."""

    action: Action
    kind: str
    name: str


def action_of(desired: Object, live: Object | None, resource: Object) -> Action:
    """Say what it means to write `desired` over `live`, going by what the ModelServer's status remembers."""
    if live:
        applied = annotation(desired, APPLIED_ANNOTATION)
        return "Reverted" if applied and applied == annotation(live, APPLIED_ANNOTATION) else "Updated"
    status = resource.get("status", {})
    has_served = "currentRevision" in status and desired["metadata"]["name"] == status.get("serviceName")
    return "Recreated" if has_served and desired["kind"] in ("Service", "Deployment") else "Created"


def write_events(writes: Sequence[Write]) -> list[Event]:
    """Return one event for each kind of action among a reconcile's writes."""
    worth_telling = [item for item in writes if not (item.action == "Updated" and item.kind in _KINDS_UPDATED_QUIETLY)]
    events = []
    for action, (event_type, message) in _EVENT_BY_ACTION.items():
        if objects := [f"{item.kind} {item.name}" for item in worth_telling if item.action == action]:
            events.append(Event(event_type, action, message.format(", ".join(objects))))
    return events


def status_change_events(resource: Object, status: Status) -> list[Event]:
    """Return the events for what differs between the resource's stored status and this new one."""
    # By reason, since several conditions often change for the same one.
    events: dict[str, Event] = {}
    for new in status.conditions:
        if event := _condition_event(condition(resource, new.type), new):
            events[event.reason] = event
    old_warnings = [warning["reason"] for warning in resource.get("status", {}).get("warnings", ())]
    new_warnings = [warning for warning in status.warnings or () if warning.reason not in old_warnings]
    return [*events.values(), *(Event("Warning", warning.reason, warning.message) for warning in new_warnings)]


def _condition_event(old: Object, new: Condition) -> Event | None:
    if new.type == "Degraded" and new.reason != old.get("reason", "Healthy"):
        return Event("Warning" if new.status == "True" else "Normal", new.reason, new.message)
    # AuthNotEnforced comes with a warning, which has its own event.
    if not old or new.type in ("AuthNotEnforced", *_SUMMARY_CONDITIONS):
        return None
    if new.type == "Ready" and old["status"] == "True" and new.status == "False" and new.reason != "Deleting":
        return Event("Warning", "NoReplicaAnswers", f"No replica answers any more. {new.message}")
    has_changed = old["reason"] != new.reason
    if new.type == "Ready":  # Its reason changes at each stage of a start, which is not worth an event.
        has_changed = (old["status"] == "True") != (new.status == "True")
    return Event("Normal", new.reason, new.message) if has_changed else None
