"""Builds the conditions of a status, with the time at which each last changed."""

from typing import Literal, NamedTuple

from modelserver_core.spec.status import Condition, Problem
from modelserver_operator.state.kstatus import Outcome
from modelserver_operator.state.objects import condition, format_time
from modelserver_operator.state.observed import Observed


class ConditionValue(NamedTuple):
    """A condition without its type and timestamps."""

    is_true: bool
    reason: str
    message: str


def build_condition(observed: Observed, condition_type: str, value: ConditionValue) -> Condition:
    previous = condition(observed.resource, condition_type)
    is_unchanged = bool(previous) and (previous["status"] == "True") == value.is_true
    status: Literal["True", "False", "false"] = "True" if value.is_true else "False"
    if value.reason == "ScaledToZero":
        # kstatus waits forever on Ready: "False", and passes over any other spelling. `kubectl wait` ignores the case.
        status = "false"
    return Condition(
        type=condition_type,
        status=status,
        reason=value.reason,
        message=value.message,
        last_transition_time=previous["lastTransitionTime"] if is_unchanged else format_time(observed.now),
        observed_generation=observed.resource["metadata"]["generation"],
    )


def outcome_conditions(observed: Observed, outcome: Outcome) -> list[Condition]:
    """Build Reconciled, for `kubectl wait`, and the one of kstatus's two conditions that holds."""
    is_done = outcome.state == "Reconciled"
    conditions = [build_condition(observed, "Reconciled", ConditionValue(is_done, outcome.reason, outcome.message))]
    if not is_done:
        value = ConditionValue(True, outcome.reason, outcome.message)
        conditions.append(build_condition(observed, outcome.state, value))
    return conditions


def degraded_value(degradation: Problem | None) -> ConditionValue:
    if degradation:
        return ConditionValue(True, degradation.reason, degradation.message)
    return ConditionValue(False, "Healthy", "Nothing needs attention.")
