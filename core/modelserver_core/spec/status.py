"""A ModelServer's status, and the reports that its containers leave for it."""

from typing import Literal

from pydantic import ConfigDict, Field

from modelserver_core.spec.resource import Backend
from modelserver_core.spec.schema import Schema

Phase = Literal["Unseen", "Pending", "Downloading", "Loading", "Ready", "Sleeping", "Degraded", "Failed", "Terminating"]
RolloutPhase = Literal["Starting", "Checking", "Canary", "Paused", "Promoting", "Soaking", "RolledBack", "Failed"]
AdapterState = Literal["Pending", "Loading", "Ready", "Failed"]
FetchStep = Literal["downloading", "converting", "quantizing"]

# A termination message holds 4,096 bytes, and JSON may escape one character as six bytes.
MAX_MESSAGE_LENGTH = 640


class _Output(Schema):
    """A model that our own programs write. Another release may have written it, so unknown fields are ignored."""

    model_config = ConfigDict(validate_by_name=True, extra="ignore")


class Problem(_Output):
    """A reason and a message that say what is wrong. A failed container leaves one as its termination message."""

    reason: str = Field(pattern=r"^[A-Z][A-Za-z]{0,63}$")
    """The cause, as one CamelCase word."""
    message: str = Field(max_length=MAX_MESSAGE_LENGTH)
    """A description of the cause, and how to fix it."""

    @classmethod
    def of(cls, reason: str, message: str) -> "Problem":
        """Create a Problem, truncating a message that is too long."""
        return cls(reason=reason, message=message[:MAX_MESSAGE_LENGTH])


class ModelServerError(Exception):
    """An error that the user can act on. Its message names the cause and the fix."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem.of(reason, message)


class Resolved(_Output):
    """The backend and the exact version of the weights that `spec.model` resolved to."""

    backend: Backend
    """The backend that runs the model."""
    commit: str | None = Field(default=None, pattern=r"^[0-9a-f]{40}$")
    """The Hugging Face commit that every replica serves."""
    digest: str | None = Field(default=None, pattern=r"^sha256:[0-9a-f]{64}$")
    """The version that every replica serves, for sources other than Hugging Face. It is an OCI image's digest, or else
    a digest of the files' sizes and versions."""
    reads_images: bool | None = None
    """True if the model has an image encoder."""

    @property
    def pin(self) -> str | None:
        """The commit or digest that every replica must serve. None for files that are used in place."""
        return self.commit or self.digest


class Sizing(_Output):
    """The resources that each replica gets, and the context length that they allow."""

    context_length: int | None = None
    """The context length that is expected to fit in a replica's memory. `/v1/models` reports the exact value."""
    requests: dict[str, str] = Field(default_factory=dict)
    """Each replica's resource requests: those in the spec, and those computed from the model."""
    limits: dict[str, str] = Field(default_factory=dict)
    """Each replica's resource limits: those in the spec, and those computed from the model."""


class Transfer(_Output):
    """The progress of a download."""

    percent: int | None = Field(default=None, ge=0, le=100)
    """The percentage downloaded so far."""
    bytes_per_second: int = Field(ge=0, le=2**50)
    """The recent download speed."""
    seconds_left: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """The estimated time left at the recent speed."""

    def in_words(self) -> str:
        """Format the progress as one line, such as `40%, 12.5 MB/s, 1m05s left`."""
        parts = []
        if self.percent is not None:
            parts.append(f"{self.percent}%")
        parts.append(f"{self.bytes_per_second / 1e6:.1f} MB/s")
        if self.seconds_left is not None:
            minutes, seconds = divmod(self.seconds_left, 60)
            parts.append(f"{minutes}m{seconds:02}s left")
        return ", ".join(parts)


class FetchProgress(Transfer):
    """The progress of one of the `fetch` container's steps. It logs this, and the operator reads it from that log."""

    step: FetchStep = "downloading"

    def in_words(self) -> str:
        words = super().in_words()
        return words if self.step == "downloading" else f"{self.step}: {words}"


class DownloadStatus(Transfer):
    """The progress of a download, as the status shows it."""

    summary: str
    """The percentage, the speed and the time left, as one line of text."""


class Shard(_Output):
    """The range of layers that one worker holds."""

    head: str
    """The replica's head pod, which receives the requests."""
    worker: str
    """The worker pod that holds these layers."""
    node: str
    """The node on which the worker runs."""
    layers: str
    """The first and the last layer on this worker, counted from 0."""


class AutoscalingStatus(_Output):
    """The autoscaler's current decision."""

    replicas: int
    """The number of replicas that the autoscaler wants for the current load."""
    wake_port: int | None = None
    """The gateway port to which the Service points while the model is scaled to zero."""


class FailedCheck(_Output):
    """One of `spec.rollout.checks` that failed, and what came back."""

    name: str = Field(max_length=63)
    """The check's name."""
    message: str = Field(max_length=MAX_MESSAGE_LENGTH)
    """How the answer fell short."""
    answer: str = Field(max_length=MAX_MESSAGE_LENGTH)
    """The start of the answer, or of the error."""


class RolloutStatus(_Output):
    """The progress of a new revision. `names.canary_label` says how the gateway splits the traffic by it."""

    id: str
    """Identifies this rollout. It is the value for the annotations that pause, promote and abort it. Another attempt
    at the same revision gets another id."""
    revision: str
    """The new revision."""
    state: RolloutPhase
    """Starting: the canary's first pod is not ready yet. Checking: the checks run, and it has no traffic. Canary: it
    gets `weight`. Paused: it stays at this step. Promoting: the model's own pods are being replaced. Soaking: they are
    all ready, and `soakSeconds` has yet to pass. RolledBack: it failed or was aborted. Failed: a
    first revision failed a check, and there is nothing to go back to."""
    step: int | None = None
    """The canary step that is under way, counted from 1."""
    steps: int | None = None
    """The number of canary steps."""
    weight: int = Field(default=0, ge=0, le=100)
    """The percentage of its traffic that the gateway sends to the canary's pods now."""
    failed_check: FailedCheck | None = None
    """The check that ended the rollout."""


class AdapterStatus(_Output):
    """The state of one of `spec.adapters`."""

    name: str
    """The adapter's name."""
    state: AdapterState
    """Pending: no replica is ready. Loading: some ready replicas do not have it yet. Ready: all of them serve it.
    Failed: a replica cannot, and `reason` says why."""
    version: str | None = None
    """The Hugging Face commit, or the digest, that every replica serves. Files on a volume have none."""
    reason: str | None = None
    """Why it has failed, as one CamelCase word."""
    message: str | None = None
    """A description of the cause, and how to fix it."""


class Condition(_Output):
    """A standard Kubernetes status condition."""

    type: str
    """The type of the condition: Ready, Progressing, Degraded, Reconciled, Reconciling, Stalled or
    AuthNotEnforced."""
    status: Literal["True", "False", "false"]
    """Whether the condition holds. Only the Ready condition of a model that is scaled to zero has `false` in lower
    case: kstatus would take `False` for a rollout that never ends."""
    reason: str
    """The cause, as one CamelCase word."""
    message: str
    """A description of the cause, and what to do about it."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When the condition's `status` last changed."""
    observed_generation: int | None = None
    """The `metadata.generation` that this condition describes."""


class Status(_Output):
    """The state of the model, as the operator last observed it."""

    observed_generation: int | None = None
    """The `metadata.generation` that this status describes. It is -1 until an operator has seen the resource."""
    phase: Phase | None = None
    """A one-word summary of the state. Unseen means that no operator has looked at it. Sleeping means that the model is
    scaled to zero. Degraded means that it serves requests, but something needs attention."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Ready is true if at least one replica serves requests. Progressing is true while a change is under way. Degraded
    is true if something needs attention. Reconciled is true once the spec has been carried out. Until then, either
    Reconciling or Stalled is present, as kstatus expects. AuthNotEnforced is present, and first, only while pods that
    do not enforce `spec.auth` may serve."""
    warnings: list[Problem] | None = None
    """Things that work, but probably not as intended."""
    url: str | None = None
    """The base URL for OpenAI clients inside the cluster."""
    service_name: str | None = None
    """The name of the model's Service. It is the name of this resource, unless that is not a valid Service name."""
    current_revision: str | None = None
    """The most recent revision of the pod template that has proved good."""
    target_revision: str | None = None
    """The revision of the pod template that the spec asks for. It is set once the model has been resolved."""
    rollout: RolloutStatus | None = None
    """The progress of a new revision. It is present until that revision is good, and after a rollback."""
    replicas: int = 0
    """The number of replicas that exist. A canary's pods are extra, and not counted."""
    ready_replicas: int = 0
    """The number of replicas that are ready to serve requests."""
    readiness: str | None = None
    """The ready replicas and the wanted ones, such as `1/2`."""
    selector: str | None = None
    """The label selector of the model's pods, for the scale subresource."""
    resolved: Resolved | None = None
    """The backend and the exact version of the weights that `spec.model` resolved to."""
    sizing: Sizing | None = None
    """The resources that each replica gets, and the context length that they allow."""
    download: DownloadStatus | None = None
    """The progress of the download. It is present only during one."""
    autoscaling: AutoscalingStatus | None = None
    """The autoscaler's current decision."""
    adapters: list[AdapterStatus] | None = None
    """The state of each of `spec.adapters`."""
    shards: list[Shard] | None = None
    """For a sharded model, which worker holds which layers."""
    inference_pool: str | None = None
    """The name of the model's InferencePool, if it has one."""
    adopted_from: str | None = None
    """The uid of the deleted ModelServer whose pods and revisions this one has adopted."""
