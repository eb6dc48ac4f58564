"""Revisions: the pod templates that have been rolled out, each with the status of its rollout.

They are stored in ControllerRevisions, since a ModelServer's status may be lost in a restore. An alias is a field's
stored name, which must never change.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self, TypedDict, Unpack

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from modelserver_core import names
from modelserver_core.protocol.internal import identity_of
from modelserver_core.spec.status import FailedCheck, Problem, Resolved, RolloutStatus, Sizing
from modelserver_operator.manifests.child import build_child
from modelserver_operator.rollout.traffic import Traffic
from modelserver_operator.state.hashing import digest
from modelserver_operator.state.objects import OWNER_ANNOTATION, REVISION_ANNOTATION, Key, Object, annotation
from modelserver_operator.state.observed import Observed

_STATUS_ANNOTATION = f"{names.GROUP}/verdict"

Purpose = Literal["spec", "upgrade", "memory"]
"""Why a revision exists: the user changed the spec, the operator or its settings changed, or a pod needs memory."""


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True)


class RevisionPods(_Stored):
    """What a revision runs. This is the ControllerRevision's data, which Kubernetes never lets change."""

    template: Object
    worker_template: Object | None = None
    workers: int = 0
    resolved: Resolved | None = None
    sizing: Sizing | None = None
    has_exclusive_volume: bool = Field(default=False, alias="is_exclusive")
    """Whether the pods mount a volume that only one pod can use at a time."""
    has_computed_memory_limit: bool = Field(default=False, alias="has_our_limit")
    """Whether the operator chose the memory limit, and so may raise it."""
    memory_raises: int = Field(default=0, alias="raises")
    """How often the memory limit has been raised."""


class Rejection(_Stored):
    """A rollout that failed, and must not be tried again."""

    attempt_hash: str = Field(alias="attempt")
    """The spec under which it failed. The rejection ends when the spec changes."""
    revision_id: str | None = Field(default=None, alias="revision")
    """Set if the operator started the rollout. None rejects the spec itself, whichever revision it leads to."""
    problem: Problem | None = None
    """None for an upgrade that found no room to surge."""
    rollout: RolloutStatus | None = None
    """Where the rollout stood when it was rolled back. None if it never had a pod."""
    failed_check: FailedCheck | None = None


@dataclass(frozen=True)
class Stopwatch:
    """Times a canary step or a soak. What is stored changes only when it starts or stops."""

    running_since: float | None = None
    earlier_seconds: float = 0

    @property
    def is_running(self) -> bool:
        return self.running_since is not None

    def seconds(self, now: float) -> float:
        return self.earlier_seconds + (0 if self.running_since is None else now - self.running_since)

    def started(self, now: float) -> "Stopwatch":
        return self if self.is_running else Stopwatch(now, self.earlier_seconds)

    def stopped(self, now: float) -> "Stopwatch":
        return Stopwatch(None, self.seconds(now))


@dataclass(frozen=True)
class Progress:
    """How far a candidate has come: see `stages.py`. The fields' names are stored, and must never change."""

    id: str
    """What `status.rollout.id` shows."""
    stage: Literal["checking", "canary", "promoting"] = "promoting"
    step: int = 0
    """How many canary steps have ended."""
    weight: int = 0
    stopwatch: Stopwatch = Stopwatch()
    replicas: int = 0
    """How many replicas the candidate must bring up. 0 until the model wants any."""
    restarts: dict[str, int] = field(default_factory=dict)
    """Each pod's restart count when it was first seen ready, by its short uid."""
    baselines: dict[str, Traffic] = field(default_factory=dict)
    """Each pod's counters when the canary step or the promotion began, by its short uid."""
    old_error_rate: float | None = None
    """The old pods' rate of server errors when the rollout began."""
    failure: Rejection | None = None
    """Set if a first revision failed a check, since there is no last good revision to record it on."""

    @property
    def step_number(self) -> int | None:
        """The canary step that is under way, counted from 1. The checks after a step belong to it."""
        if self.stage == "canary":
            return self.step + 1
        return self.step if self.stage == "checking" and self.step else None


class RevisionStatus(_Stored):
    """How a revision's rollout is going or went. This is stored in an annotation, which can change."""

    intent_hash: str = Field(alias="intent")
    """A hash of what the spec asks of the pods. Another template for the same intent is an upgrade."""
    resolution_name: str = Field(default="", alias="resolution")
    number: int = 0
    purpose: Purpose = "spec"
    is_good: bool = False
    started_at: float | None = Field(default=None, alias="tried_since")
    """When the rollout's deadline started to run. It runs only while the rollout waits for pods or checks."""
    progress: Progress | None = None
    no_capacity_since: float | None = Field(default=None, alias="crowded_since")
    """Since when a new pod has been waiting for room."""
    in_place: bool = False
    """Whether old pods stop before new ones start."""
    rejections: tuple[Rejection, ...] = ()
    """The rollouts that were rolled back to this revision."""
    replacements: int = 0
    """How often crash-looping pods have been replaced lately."""
    replaced_at: float = 0
    last_problem: Problem | None = Field(default=None, alias="last_failure")
    """Why the last pod was replaced, until another one is ready."""


class _StatusChanges(TypedDict, total=False):
    """The fields of RevisionStatus, so that the type checker can check an update."""

    intent_hash: str
    resolution_name: str
    number: int
    purpose: Purpose
    is_good: bool
    started_at: float | None
    progress: Progress | None
    no_capacity_since: float | None
    in_place: bool
    rejections: tuple[Rejection, ...]
    replacements: int
    replaced_at: float
    last_problem: Problem | None


@dataclass(frozen=True)
class Revision:
    """One pod template, and the status of its rollout."""

    pods: RevisionPods
    status: RevisionStatus

    @property
    def id(self) -> str:
        return annotation(self.pods.template, REVISION_ANNOTATION) or ""

    def with_status(self, **changes: Unpack[_StatusChanges]) -> Self:
        return type(self)(self.pods, self.status.model_copy(update=changes))


@dataclass(frozen=True)
class History:
    """The at most two revisions that a model keeps."""

    last_good: Revision | None = None
    """The last revision that has proved good, which is where a rollback goes."""
    candidate: Revision | None = None
    """The revision that is being rolled out."""

    @property
    def running(self) -> Revision | None:
        """The newest revision that has pods, or is about to."""
        return self.candidate or self.last_good

    @property
    def behind_service(self) -> Revision | None:
        """The revision that the model's own Deployment is built from. A candidate gets there when it is promoted."""
        progress = self.candidate.status.progress if self.candidate else None
        return self.last_good if progress and progress.stage != "promoting" else self.running

    @property
    def all(self) -> list[Revision]:
        return [revision for revision in (self.last_good, self.candidate) if revision]

    def with_running(self, revision: Revision) -> "History":
        """Return this history with `revision` in place of the running one."""
        return History(self.last_good, revision) if self.candidate else History(revision)


def read_history(observed: Observed) -> History:
    """Read the model's revisions from its ControllerRevisions, skipping any that are not valid."""
    revisions = []
    for item in observed.owned(observed.revisions):
        with contextlib.suppress(ValidationError):
            if status := _stored_status(item):
                revisions.append(Revision(RevisionPods.model_validate(item["data"].get("pods")), status))
    if not revisions:
        return History()
    revisions.sort(key=lambda revision: revision.status.number, reverse=True)
    newest = revisions[0]
    last_good = next((revision for revision in revisions if revision.status.is_good), None)
    return History(last_good, candidate=None if newest is last_good else newest)


def adopt_deployment(observed: Observed, intent_hash: str, is_resolved: bool) -> History:
    """Make a history from a live Deployment that has no stored revision, as after the revisions were deleted."""
    assert observed.deployment is not None
    template = observed.deployment["spec"]["template"]
    status = observed.resource.get("status", {})
    is_rolled_out = not observed.pods_of_other_revisions(annotation(template, REVISION_ANNOTATION) or "")
    has_seen_spec = status.get("observedGeneration") == observed.resource["metadata"]["generation"]
    matches_spec = is_resolved and is_rolled_out and has_seen_spec
    pods = RevisionPods(template=template, resolved=status.get("resolved"), sizing=status.get("sizing"))
    return History(candidate=Revision(pods, RevisionStatus(intent_hash=intent_hash if matches_spec else "")))


def build_controller_revision(observed: Observed, revision: Revision) -> Object:
    """Build the ControllerRevision that stores a revision."""
    resource = observed.resource
    suffix = digest([identity_of(resource), revision.id])[:10]
    name = f"{names.child_name(observed.key.name)[:50]}-pods-{suffix}"
    live = observed.stored_revision(name)
    # The data of a live one is immutable, so repeat it exactly.
    data = live["data"] if live else {"pods": revision.pods.model_dump(mode="json", exclude_none=True)}
    body = {"revision": revision.status.number, "data": data}
    annotations = {_STATUS_ANNOTATION: revision.status.model_dump_json(exclude_defaults=True)}
    return build_child(resource, "apps/v1", "ControllerRevision", body, name, annotations)


def upgrades_in_progress(controller_revisions: Iterable[Object]) -> list[Key]:
    """Return the ModelServers that are in the middle of an upgrade, which a new leader must count."""
    keys = []
    for item in controller_revisions:
        status = _stored_status(item)
        if status and status.purpose == "upgrade" and status.started_at:
            keys.append(Key(item["metadata"]["namespace"], annotation(item, OWNER_ANNOTATION) or ""))
    return keys


def _stored_status(controller_revision: Object) -> RevisionStatus | None:
    with contextlib.suppress(ValidationError):
        return RevisionStatus.model_validate_json(annotation(controller_revision, _STATUS_ANNOTATION) or "")
    return None
