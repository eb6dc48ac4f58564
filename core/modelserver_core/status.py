"""A ModelServer's status, and the reports that its containers leave for it."""

from typing import Literal

from pydantic import ConfigDict, Field

from modelserver_core.resource import Backend
from modelserver_core.schema import Schema

Phase = Literal["Pending", "Downloading", "Loading", "Ready", "Sleeping", "Degraded", "Failed"]

# A termination message holds 4,096 bytes, and JSON may spend six on a character.
MAX_MESSAGE_LENGTH = 640


class _Output(Schema):
    model_config = ConfigDict(validate_by_name=True, extra="ignore")


class Problem(_Output):
    """Why something failed. A container leaves one as its termination message."""

    reason: str = Field(pattern=r"^[A-Z][A-Za-z]{0,63}$")
    message: str = Field(max_length=MAX_MESSAGE_LENGTH)

    @classmethod
    def of(cls, reason: str, message: str) -> "Problem":
        return cls(reason=reason, message=message[:MAX_MESSAGE_LENGTH])


class Failure(Exception):
    """A failure that the user can act on: its message names the cause and the way out."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.problem = Problem.of(reason, message)


class Resolved(_Output):
    backend: Backend
    """The engine that runs the model."""
    commit: str | None = Field(default=None, pattern=r"^[0-9a-f]{40}$")
    """The Hub commit that was fetched."""


class Condition(_Output):
    type: str
    """Ready, Progressing or Degraded."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word."""
    message: str
    """The cause in full, and what to do about it."""
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})
    """When `status` last changed."""
    observed_generation: int | None = None
    """The generation of the spec that this describes."""


class Status(_Output):
    observed_generation: int | None = None
    """The generation of the spec that this describes."""
    phase: Phase | None = None
    """The state in one word."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Ready: a replica answers. Progressing: a change is under way. Degraded: something needs attention."""
    url: str | None = None
    """The base address for OpenAI clients inside the cluster."""
    replicas: int = 0
    """Pods that exist."""
    ready_replicas: int = 0
    """Pods that answer."""
    selector: str | None = None
    """Label selector of the pods, for the scale subresource."""
    resolved: Resolved | None = None
    """What `spec.model` turned out to be."""
