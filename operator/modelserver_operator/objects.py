"""Builds a model's Deployment and Service, and tells whether the live ones still match."""

from typing import Any

from modelserver_core import names
from modelserver_core.quantity import parse_quantity
from modelserver_core.resource import Spec
from modelserver_operator.observed import OWNER_ANNOTATION, Object, digest

_APPLIED_ANNOTATION = f"{names.GROUP}/applied"


def selector(name: str) -> dict[str, str]:
    return {names.NAME_LABEL: names.child_name(name)}


def deployment(resource: Object, spec: Spec, template: Object, can_surge: bool) -> Object:
    # An old pod goes only once its replacement answers, unless it holds the one volume.
    pace = {"maxSurge": "25%", "maxUnavailable": 0} if can_surge else {"maxSurge": 0, "maxUnavailable": "100%"}
    body = {
        "replicas": spec.replicas,
        "revisionHistoryLimit": 2,
        "selector": {"matchLabels": selector(resource["metadata"]["name"])},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
        "template": template,
    }
    return child(resource, "apps/v1", "Deployment", {"spec": body})


def scale(deployment: Object, replicas: int) -> Object:
    metadata = {name: deployment["metadata"][name] for name in ("namespace", "name")}
    return {"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": metadata, "spec": {"replicas": replicas}}


def service(resource: Object, spec: Spec) -> Object:
    body = {
        "type": spec.service.type,
        "selector": selector(resource["metadata"]["name"]),
        "ports": [{"name": "http", "port": 80, "targetPort": "http", "protocol": "TCP"}],
    }
    return child(resource, "v1", "Service", {"spec": body}, annotations=spec.service.annotations)


def child(
    resource: Object, api_version: str, kind: str, body: Object, name: str = "", annotations: Object | None = None
) -> Object:
    owner_name, uid = resource["metadata"]["name"], resource["metadata"]["uid"]
    owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": owner_name, "uid": uid, "controller": True}
    # The digest shows a field that we no longer want, which comparing the wanted ones would miss.
    ours = {OWNER_ANNOTATION: owner_name, _APPLIED_ANNOTATION: digest([body, annotations])}
    metadata = {
        "name": name or names.child_name(owner_name),
        "namespace": resource["metadata"]["namespace"],
        "labels": selector(owner_name) | {"app.kubernetes.io/managed-by": "modelserver"},
        "annotations": (annotations or {}) | ours,
        "ownerReferences": [owner],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def is_contained(wanted: Any, live: Any) -> bool:
    """Whether `live` has all of `wanted`. The API server adds defaults, drops empty values and rewrites quantities."""
    if live is None:
        return not wanted
    if isinstance(wanted, dict):
        return isinstance(live, dict) and all(is_contained(value, live.get(key)) for key, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(live, list) and all(any(is_contained(item, other) for other in live) for item in wanted)
    try:
        return bool(wanted == live) or parse_quantity(wanted) == parse_quantity(live)
    except ValueError:
        return False
