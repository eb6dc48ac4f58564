"""Reads fields of Kubernetes objects, which the operator keeps as plain dictionaries."""

import contextlib
import json
from datetime import UTC, datetime
from typing import Any, NamedTuple

from modelserver_core.names import GROUP

Object = dict[str, Any]

OWNER_ANNOTATION = f"{GROUP}/owner"
"""The owning ModelServer's full name, which may be too long for a label."""
REVISION_ANNOTATION = f"{GROUP}/revision"
"""The id of the revision that a pod or a pod template belongs to."""
APPLIED_ANNOTATION = f"{GROUP}/applied"
"""A hash of what the operator last wrote to an object."""
MANIFEST_ANNOTATION = f"{GROUP}/manifest"
"""The spec that a pod reads. In an environment variable, Kubernetes would expand a $(NAME) in a prompt."""


class Key(NamedTuple):
    """Identifies a ModelServer."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def key_of(resource: Object) -> Key:
    return Key(resource["metadata"]["namespace"], resource["metadata"]["name"])


def short_uid(item: Object) -> str:
    """Return enough of an object's uid to tell it from the model's other objects."""
    uid: str = item["metadata"]["uid"]
    return uid[:8]


def is_owned(child: Object, owner: Object) -> bool:
    """Return whether `owner` is the controller of `child`."""
    references = child["metadata"].get("ownerReferences", ())
    return any(item["uid"] == owner["metadata"].get("uid") and item.get("controller") for item in references)


def is_deleting(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def annotation(item: Object, name: str) -> str | None:
    value: str | None = item["metadata"].get("annotations", {}).get(name)
    return value


def manifest_of(pod_or_template: Object) -> Object:
    """Return the part of a ModelServer that a pod reads, or an empty dictionary if someone has spoilt it."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(annotation(pod_or_template, MANIFEST_ANNOTATION) or ""))
    return {}


def condition(item: Object, condition_type: str) -> Object:
    """Return the status condition of this type, or an empty dictionary."""
    conditions = item.get("status", {}).get("conditions", ())
    return next((entry for entry in conditions if entry["type"] == condition_type), {})


def phase_of(item: Object) -> str | None:
    phase: str | None = item.get("status", {}).get("phase")
    return phase


def parse_time(timestamp: str | None) -> float:
    """Convert a Kubernetes timestamp to seconds since the epoch. A missing one gives 0."""
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else 0


def format_time(seconds: float) -> str:
    """Convert seconds since the epoch to a Kubernetes timestamp."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
