"""The metadata that every object of a ModelServer has: name, labels, annotations and owner reference."""

from modelserver_core import names
from modelserver_operator.state.hashing import digest
from modelserver_operator.state.objects import APPLIED_ANNOTATION, OWNER_ANNOTATION, Object

MANAGED_BY = {"app.kubernetes.io/managed-by": "modelserver"}


def selector_labels(name: str) -> dict[str, str]:
    """Return the labels that select the pods of the ModelServer with this name."""
    return {names.NAME_LABEL: names.child_name(name)}


def owner_reference(api_version: str, kind: str, owner: Object) -> Object:
    """Build the reference to an object's controller, whose foreground deletion then waits for the object."""
    identity = {name: owner["metadata"][name] for name in ("name", "uid")}
    return {"apiVersion": api_version, "kind": kind, **identity, "controller": True, "blockOwnerDeletion": True}


def build_child(
    resource: Object, api_version: str, kind: str, body: Object, name: str = "", annotations: Object | None = None
) -> Object:
    """Build an object that the ModelServer owns, named after it by default. `body` is all but the metadata."""
    owner_name = resource["metadata"]["name"]
    common = resource["spec"].get("commonMetadata", {})
    annotations = common.get("annotations", {}) | (annotations or {})
    metadata = {
        "name": name or names.child_name(owner_name),
        "namespace": resource["metadata"]["namespace"],
        "labels": common.get("labels", {}) | selector_labels(owner_name) | MANAGED_BY,
        "annotations": annotations | {OWNER_ANNOTATION: owner_name},
        "ownerReferences": [owner_reference(names.API_VERSION, names.KIND, resource)],
    }
    # The hash reveals that a field is no longer desired, which comparing only the desired fields would miss.
    metadata["annotations"][APPLIED_ANNOTATION] = digest([body, metadata])
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def annotate_pod(pod: Object, annotations: dict[str, str]) -> Object:
    """Build a change to a live pod. It is merged in, so it leaves the operator's other annotations alone."""
    metadata = {name: pod["metadata"][name] for name in ("namespace", "name", "uid")}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata | {"annotations": annotations}}
