"""One ModelServer and its surroundings, as last read from the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelserver_core.names import GROUP

Object = dict[str, Any]

OWNER_ANNOTATION = f"{GROUP}/owner"
"""The ModelServer's full name, which may be too long for a label."""
REVISION_ANNOTATION = f"{GROUP}/revision"


class Key(NamedTuple):
    namespace: str
    name: str


@dataclass(frozen=True)
class Observed:
    resource: Object
    deployment: Object | None = None
    service: Object | None = None
    replica_sets: Sequence[Object] = ()
    labelled_pods: Sequence[Object] = ()

    @property
    def key(self) -> Key:
        return Key(self.resource["metadata"]["namespace"], self.resource["metadata"]["name"])

    @property
    def pods(self) -> list[Object]:
        """The live pods that are ours by ownership. Anyone can put our label on a pod."""
        if self.deployment is None or not is_owned(self.deployment, self.resource):
            return []
        sets = [item for item in self.replica_sets if is_owned(item, self.deployment)]
        return [
            pod
            for pod in self.labelled_pods
            if any(is_owned(pod, item) for item in sets)
            and "deletionTimestamp" not in pod["metadata"]
            and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        ]


def is_owned(child: Object, owner: Object) -> bool:
    references = child["metadata"].get("ownerReferences", ())
    return any(item["uid"] == owner["metadata"]["uid"] and item.get("controller") for item in references)


def annotation(item: Object, name: str) -> str | None:
    value: str | None = item["metadata"].get("annotations", {}).get(name)
    return value


def condition(item: Object, kind: str) -> Object:
    return next((entry for entry in item.get("status", {}).get("conditions", ()) if entry["type"] == kind), {})
