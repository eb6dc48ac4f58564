"""The rollout's decisions: which revision is the candidate, when to promote it, and when to roll it back.

Each reconcile calls `mark_good_if_proved`, `select_candidate`, `stages.advance` and `roll_back_if_failed`,
in that order.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from modelserver_core import names
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import FailedCheck, Problem, RolloutStatus
from modelserver_operator.manifests.deployment import UpdateStrategy
from modelserver_operator.rollout import remediation, verdicts
from modelserver_operator.rollout.replicas import can_surge, has_all_replicas
from modelserver_operator.rollout.revision_problems import deadline_problem, permanent_problem, revision_problem
from modelserver_operator.rollout.revisions import History, Progress, Rejection, Revision
from modelserver_operator.state.capacity import exceeds_whole_quota, is_too_large
from modelserver_operator.state.checks import CheckRun
from modelserver_operator.state.events import Event
from modelserver_operator.state.objects import Object, condition, parse_time
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pod_problems import is_lack_of_capacity
from modelserver_operator.state.pods import is_ready, is_unschedulable

# How long to wait for the room that an old pod frees. Once that pod is gone, the scheduler needs only moments.
_RESCHEDULE_SECONDS = 30
_MAX_REJECTIONS = 4

UpgradeDelay = Literal["UpgradeQueued", "UpgradeHeld"]


@dataclass(frozen=True)
class RolloutState:
    """A model's revisions, and what this reconcile has decided about them so far."""

    history: History = field(default_factory=History)
    events: tuple[Event, ...] = ()
    upgrade_delay: UpgradeDelay | None = None
    """Why the pods are not yet the ones that this operator would create."""
    check_run: CheckRun | None = None
    """The checks that the candidate is waiting for."""

    @property
    def failed_rollout(self) -> RolloutStatus | None:
        """Where the latest rollout under the present spec stood when it was rolled back."""
        return next((rejection.rollout for rejection in reversed(self._rejections) if rejection.rollout), None)

    def check_obstacle(self, observed: Observed) -> Problem | None:
        """Return why the candidate's pod does not run the checks."""
        report = observed.check_report
        if self.check_run and report and report.run_id == self.check_run.id and report.obstacle:
            return Problem.of("ChecksUnavailable", f"The new revision does not run the checks. {report.obstacle}")
        return None

    @property
    def rollback_cause(self) -> Problem | None:
        """Why a rollout under the present spec was rolled back."""
        return next((rejection.problem for rejection in self._rejections if rejection.problem), None)

    @property
    def is_spec_rejected(self) -> bool:
        return any(rejection.revision_id is None for rejection in self._rejections)

    def is_rejected(self, revision: Revision) -> bool:
        """Return whether the operator has already tried this revision on its own initiative, and given up."""
        return any(rejection.revision_id == revision.id for rejection in self._rejections)

    @property
    def _rejections(self) -> tuple[Rejection, ...]:
        last_good = self.history.last_good
        return last_good.status.rejections if last_good else ()


def mark_good_if_proved(history: History, observed: Observed, spec: Spec, attempt_hash: str) -> RolloutState:
    """Make the candidate the last good revision after its soak, and forget rejections under another spec.

    `attempt_hash` identifies the present spec: see `desired_revision.hash_attempt`.
    """
    last_good = history.last_good
    candidate = history.candidate
    rejections: tuple[Rejection, ...] = ()
    if last_good:
        rejections = tuple(item for item in last_good.status.rejections if item.attempt_hash == attempt_hash)
    if candidate and _has_proved_good(history, observed, spec):
        last_good = candidate.with_status(
            is_good=True, started_at=None, progress=None, no_capacity_since=None, in_place=False
        )
        candidate = None
    if last_good:
        last_good = last_good.with_status(rejections=rejections)
    return RolloutState(History(last_good, candidate))


def select_candidate(state: RolloutState, desired: Revision | None, observed: Observed, spec: Spec) -> RolloutState:
    """Choose the revision to roll out. `desired` is None while the spec is unresolved or rejected."""
    last_good = state.history.last_good
    candidate = state.history.candidate
    upgrade_delay = None
    if desired and last_good and desired.id == last_good.id:
        last_good = _with_origin_of(last_good, desired)
        desired = None
    elif desired and _is_new_upgrade(desired, state.history):
        upgrade_delay = _upgrade_delay(state, desired, observed, spec)
        desired = None if upgrade_delay else desired.with_status(purpose="upgrade")

    if desired and candidate and desired.id == candidate.id:
        candidate = _with_origin_of(candidate, desired)
    elif desired:
        candidate = desired
    elif last_good and candidate and candidate.status.purpose != "memory":
        # The spec no longer asks for this candidate. A memory raise goes on, since the spec never asked for it.
        candidate = None

    events = state.events
    if raised := _memory_raise(state, History(last_good, candidate), observed):
        candidate = raised
        events = (*events, remediation.memory_raised_event(raised))
    if candidate:
        candidate = _numbered(candidate, state.history)
    return RolloutState(History(last_good, candidate), events, upgrade_delay)


def roll_back_if_failed(state: RolloutState, observed: Observed, spec: Spec, attempt_hash: str) -> RolloutState:
    """Go on with the candidate, switch to replacing pods in place, or roll back to the last good revision."""
    last_good = state.history.last_good
    candidate = state.history.candidate
    if last_good is None or candidate is None:
        return state
    problem = observed.deployment_problem or revision_problem(observed, candidate) or state.check_obstacle(observed)
    candidate = _update_timers(candidate, problem, observed, spec)

    if cause := _rollback_cause(candidate, problem, observed, spec):
        return roll_back_candidate(state, attempt_hash, cause)

    events = state.events
    if _has_waited_too_long_for_capacity(candidate, spec, observed.now):
        if candidate.status.purpose == "upgrade":
            # The user asked for no change, so an upgrade is held rather than allowed to stop a serving pod.
            return roll_back_candidate(state, attempt_hash, None)
        if candidate.status.in_place or not can_surge(candidate, spec) or _can_never_fit(candidate, problem, observed):
            return roll_back_candidate(state, attempt_hash, problem)
        if spec.rollout.strategy == "Auto" and observed.pods_of_other_revisions(candidate.id):
            candidate = candidate.with_status(in_place=True, no_capacity_since=None)
            waited = spec.rollout.surge_wait_seconds
            message = f"There was no room for another pod within {waited} s, so old pods stop first, one at a time."
            events = (*events, Event("Warning", "ReplacingInPlace", message))
    return replace(state, history=History(last_good, candidate), events=events)


def roll_back_candidate(
    state: RolloutState, attempt_hash: str, problem: Problem | None, failed_check: FailedCheck | None = None
) -> RolloutState:
    """Reject the candidate, and with it the spec if that asked for it. If `problem` is None, the upgrade is held."""
    candidate = state.history.candidate
    assert candidate is not None
    operator_initiated_id = None if candidate.status.purpose == "spec" else candidate.id
    rollout = None
    if problem and (progress := candidate.status.progress):
        rollout = RolloutStatus(
            id=progress.id,
            revision=candidate.id,
            state="RolledBack",
            step=progress.step_number,
            failed_check=failed_check,
        )
    rejection = Rejection(
        attempt_hash=attempt_hash, revision_id=operator_initiated_id, problem=problem, rollout=rollout
    )
    return roll_back(state, rejection)


def roll_back(state: RolloutState, rejection: Rejection) -> RolloutState:
    """Drop the candidate, if there is one, and record the rejection."""
    last_good = state.history.last_good
    assert last_good is not None
    rejections = (*last_good.status.rejections, rejection)[-_MAX_REJECTIONS:]
    history = History(last_good.with_status(rejections=rejections))
    return RolloutState(history, state.events, upgrade_delay=None if rejection.problem else "UpgradeHeld")


def is_paused(progress: Progress, observed: Observed) -> bool:
    """Return whether the user holds the candidate where it is. Once it is being promoted, that is too late."""
    return progress.stage != "promoting" and verdicts.is_requested(names.PAUSE_ROLLOUT_ANNOTATION, progress, observed)


def choose_update_strategy(history: History, observed: Observed, spec: Spec) -> UpdateStrategy:
    """Choose how the model's own Deployment replaces the pods of other revisions."""
    running = history.behind_service
    assert running is not None
    if not can_surge(running, spec):
        return "recreate"
    old_pods = observed.pods_of_other_revisions(running.id)
    if not old_pods:
        return "surge"
    if not any(map(is_ready, old_pods)):
        # They serve nobody, and may still hold the only GPU.
        return "all at once"
    is_rolling_back = running is history.last_good
    problem = revision_problem(observed, running) if is_rolling_back else None
    if problem:
        return "in place" if is_lack_of_capacity(problem) else "surge"
    return "in place" if running.status.in_place else "surge"


def _has_proved_good(history: History, observed: Observed, spec: Spec) -> bool:
    candidate = history.candidate
    if candidate is None or candidate is not history.behind_service:
        return False
    if history.last_good is None:
        # With nothing to go back to, a soak would only leave the next edit with nothing to go back to either.
        return observed.has_ready_pod and not observed.pods_of_other_revisions(candidate.id)
    progress = candidate.status.progress
    if progress is None or not has_all_replicas(candidate, progress, observed, spec):
        return False
    soak_seconds = 0 if candidate.status.purpose == "memory" else spec.rollout.soak_seconds
    has_soaked = progress.stopwatch.seconds(observed.now) >= soak_seconds
    return has_soaked and verdicts.reason_to_roll_back(candidate, observed, spec) is None


def _with_origin_of(revision: Revision, desired: Revision) -> Revision:
    """Record that an existing revision is also what the present spec and resolution lead to."""
    return revision.with_status(intent_hash=desired.status.intent_hash, resolution_name=desired.status.resolution_name)


def _is_new_upgrade(desired: Revision, history: History) -> bool:
    """Return whether the template has changed though the spec has not, and its rollout has yet to start."""
    if history.last_good is None or (history.candidate and history.candidate.id == desired.id):
        return False
    return desired.status.intent_hash == history.last_good.status.intent_hash


def _upgrade_delay(state: RolloutState, upgrade: Revision, observed: Observed, spec: Spec) -> UpgradeDelay | None:
    if state.is_rejected(upgrade):
        return "UpgradeHeld"
    if not observed.has_ready_pod:  # There is no service to disturb.
        return None
    if not can_surge(upgrade, spec):
        return "UpgradeHeld"
    return None if observed.may_upgrade else "UpgradeQueued"


def _memory_raise(state: RolloutState, history: History, observed: Observed) -> Revision | None:
    """Return a candidate with more memory if the running revision needs one, and it has not been rejected."""
    if history.running is None:
        return None
    raised = remediation.revision_with_more_memory(history.running, observed)
    if raised is None or state.is_rejected(raised):
        return None
    # If a rollout is under way, the revision with more memory keeps that rollout's purpose.
    return raised if history.candidate else raised.with_status(purpose="memory")


def _numbered(candidate: Revision, history: History) -> Revision:
    """Give a candidate that is not yet in the history the next revision number."""
    if any(revision.id == candidate.id for revision in history.all):
        return candidate
    highest = max((revision.status.number for revision in history.all), default=0)
    return candidate.with_status(number=highest + 1)


def _update_timers(candidate: Revision, problem: Problem | None, observed: Observed, spec: Spec) -> Revision:
    """Start or clear the timers for the rollout's deadline and for the wait for capacity."""
    progress = candidate.status.progress
    has_nothing_to_wait_for = progress and (progress.stopwatch.is_running or is_paused(progress, observed))
    if has_nothing_to_wait_for or not spec.replicas:
        return candidate.with_status(started_at=None, no_capacity_since=None)
    started_at = candidate.status.started_at or observed.now
    no_capacity_since = None
    if problem and is_lack_of_capacity(problem) and not _will_free_capacity(candidate, observed):
        no_capacity_since = candidate.status.no_capacity_since or observed.now
    return candidate.with_status(started_at=started_at, no_capacity_since=no_capacity_since)


def _will_free_capacity(candidate: Revision, observed: Observed) -> bool:
    """Return whether an old pod is stopping, or will stop once a new pod that has a node has loaded."""
    for pod in observed.owned_pods:
        deletion_deadline = parse_time(pod["metadata"].get("deletionTimestamp"))
        # A pod that is long past its deadline is on a lost node, and will never go.
        if deletion_deadline and observed.now < deletion_deadline + _RESCHEDULE_SECONDS:
            return True
    for pod in observed.pods_of_revision(candidate.id):
        is_scheduled = not any(map(is_unschedulable, [pod, *observed.workers_of(pod)]))
        if is_scheduled and not is_ready(pod):
            return True
    return False


def _can_never_fit(candidate: Revision, problem: Problem | None, observed: Observed) -> bool:
    """Return whether a new pod is too large for the quota, or for the nodes on which old pods could make room."""
    if problem and exceeds_whole_quota(problem):
        return True
    pods = observed.pods_of_revision(candidate.id)
    unschedulable = filter(is_unschedulable, [*pods, *observed.workers_of(*pods)])
    return any(is_too_large(pod, list(observed.nodes)) for pod in unschedulable)


def _rollback_cause(candidate: Revision, problem: Problem | None, observed: Observed, spec: Spec) -> Problem | None:
    """Return why the candidate has failed: a rejected Deployment, a permanent problem, or the deadline."""
    pods = observed.pods_of_revision(candidate.id)
    if cause := observed.deployment_problem or permanent_problem(observed, pods):
        return cause
    if candidate.status.started_at is None:
        return None
    # Each pod that becomes ready restarts the deadline.
    last_progress_at = max([candidate.status.started_at, *_ready_times(pods)])
    return deadline_problem(last_progress_at, problem, spec, observed.now)


def _ready_times(pods: list[Object]) -> list[float]:
    return [parse_time(condition(pod, "Ready").get("lastTransitionTime")) for pod in pods if is_ready(pod)]


def _has_waited_too_long_for_capacity(candidate: Revision, spec: Spec, now: float) -> bool:
    status = candidate.status
    if not status.no_capacity_since:
        return False
    if status.in_place:
        wait_seconds = _RESCHEDULE_SECONDS
    elif can_surge(candidate, spec):
        wait_seconds = spec.rollout.surge_wait_seconds
    else:
        wait_seconds = max(spec.rollout.surge_wait_seconds, _RESCHEDULE_SECONDS)
    return now >= status.no_capacity_since + wait_seconds
