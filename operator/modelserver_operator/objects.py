"""Builds a model's Deployment and Service, and tells whether the live ones still match."""

from typing import Any

from modelserver_core import names
from modelserver_core.quantity import parse_quantity
from modelserver_core.resource import Spec
from modelserver_operator.observed import OWNER_ANNOTATION, Object
from modelserver_operator.pod_template import digest, pod_template
from modelserver_operator.settings import Settings

_APPLIED_ANNOTATION = f"{names.GROUP}/applied"


def selector(name: str) -> dict[str, str]:
    return {names.NAME_LABEL: names.child_name(name)}


def deployment(resource: Object, spec: Spec, settings: Settings) -> Object:
    name = resource["metadata"]["name"]
    body = {
        "replicas": spec.replicas,
        "revisionHistoryLimit": 2,
        "selector": {"matchLabels": selector(name)},
        # An old pod goes only once its replacement answers.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 0}},
        "template": pod_template(name, spec, settings),
    }
    return _child(resource, "apps/v1", "Deployment", body, {})


def service(resource: Object, spec: Spec) -> Object:
    body = {
        "type": spec.service.type,
        "selector": selector(resource["metadata"]["name"]),
        "ports": [{"name": "http", "port": 80, "targetPort": "http", "protocol": "TCP"}],
    }
    return _child(resource, "v1", "Service", body, spec.service.annotations)


def _child(resource: Object, api_version: str, kind: str, body: Object, annotations: dict[str, str]) -> Object:
    name, uid = resource["metadata"]["name"], resource["metadata"]["uid"]
    owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": name, "uid": uid, "controller": True}
    metadata = {
        "name": names.child_name(name),
        "namespace": resource["metadata"]["namespace"],
        "labels": selector(name) | {"app.kubernetes.io/managed-by": "modelserver"},
        # The digest shows a field that we no longer want, which comparing the wanted ones would miss.
        "annotations": annotations | {OWNER_ANNOTATION: name, _APPLIED_ANNOTATION: digest([body, annotations])},
        "ownerReferences": [owner],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": body}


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
