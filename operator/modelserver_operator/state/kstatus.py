"""Sums up a status for kstatus, by which Helm and Flux tell whether a resource is done, on its way, or has failed."""

from typing import Literal, NamedTuple

from modelserver_core.spec.status import Problem
from modelserver_operator.state.objects import condition, parse_time
from modelserver_operator.state.observed import Observed

# These often end by themselves, as when a node is added, or a Secret comes from another controller a moment later.
_REASONS_WORTH_A_WAIT = (
    "ChecksUnavailable",
    "ClaimNotFound",
    "ClaimNotShareable",
    "ClaimPending",
    "Evicted",
    "ImageUnavailable",
    "OOMKilled",
    "QuotaExceeded",
    "RateLimited",
    "SecretNotFound",
    "Unreachable",
    "Unschedulable",
    "UpstreamUnavailable",
    "VolumeUnavailable",
    "WeightsDamaged",
)


class Outcome(NamedTuple):
    """How far a spec has been carried out. `state` is the type of the condition that is true."""

    state: Literal["Reconciled", "Reconciling", "Stalled"]
    reason: str
    message: str


def outcome_of_problem(problem: Problem, is_overdue: bool) -> Outcome:
    """Judge what keeps the spec from being carried out. `is_overdue` says that it has outlasted the deadline."""
    may_pass = problem.reason in _REASONS_WORTH_A_WAIT and not is_overdue
    return Outcome("Reconciling" if may_pass else "Stalled", problem.reason, problem.message)


def has_waited_for(observed: Observed, seconds: int) -> bool:
    """Return whether a problem has held up the present spec for this long, going by the stored status."""
    resource = observed.resource
    if stalled := condition(resource, "Stalled"):
        is_same_spec = stalled.get("observedGeneration") == resource["metadata"]["generation"]
        return is_same_spec and stalled["reason"] in _REASONS_WORTH_A_WAIT
    waits = [condition(resource, "Reconciling"), condition(resource, "Degraded")]
    return all(
        wait.get("status") == "True" and observed.now > parse_time(wait["lastTransitionTime"]) + seconds
        for wait in waits
    )
