"""Builds a model's pod."""

import hashlib
import json
from pathlib import PurePosixPath
from typing import Any

from modelserver_core import names
from modelserver_core.resource import Spec
from modelserver_core.workload import Pod
from modelserver_operator.observed import OWNER_ANNOTATION, REVISION_ANNOTATION, Object
from modelserver_operator.settings import Settings

# The pod reads its spec from this annotation. In a variable, Kubernetes would expand a $(NAME) in a prompt.
_MANIFEST_ANNOTATION = f"{names.GROUP}/manifest"
_MANIFEST = PurePosixPath(names.MANIFEST_FILE)
_RESTRICTED_POD = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
_RESTRICTED_CONTAINER = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
_OURS_TO_PLACE = ("labels", "annotations", "image", "env", "envFrom", "volumeMounts", "volumes", "securityContext")


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def pod_template(name: str, spec: Spec, settings: Settings) -> Object:
    pod = _with_defaults(spec.pod, settings.model_defaults)
    # Neither the number of replicas nor the Service concerns a pod, so changing them rolls nothing.
    seen = {key: value for key, value in spec.as_given().items() if key not in ("replicas", "service", "pod")}
    manifest = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}, "spec": seen}
    annotations = {OWNER_ANNOTATION: name, _MANIFEST_ANNOTATION: json.dumps(manifest, ensure_ascii=False)}
    template: Object = {
        "metadata": {
            "labels": pod.labels | {names.NAME_LABEL: names.child_name(name)},
            "annotations": {"kubectl.kubernetes.io/default-container": "server"} | pod.annotations | annotations,
        },
        "spec": {
            **{key: value for key, value in pod.as_given().items() if key not in _OURS_TO_PLACE},
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": names.DRAIN_SECONDS + 10,
            "securityContext": _RESTRICTED_POD | pod.security_context,
            "initContainers": [_fetch(spec, pod, settings)],
            "containers": [_server(spec, pod, settings)],
            "volumes": [*_volumes(spec), *pod.volumes],
        },
    }
    template["metadata"]["annotations"][REVISION_ANNOTATION] = digest(template)
    return template


def _with_defaults(pod: Pod, defaults: Pod) -> Pod:
    """Maps are merged and lists are joined; for the rest, and for entries of one name, the resource wins."""
    merged = defaults.as_given()
    for key, value in pod.as_given().items():
        if isinstance(value, dict):
            merged[key] = merged.get(key, {}) | value
        else:
            merged[key] = _joined(merged.get(key, []), value) if isinstance(value, list) else value
    return Pod.model_validate(merged)


def _joined(weaker: list[Object], stronger: list[Object]) -> list[Object]:
    def identity(item: Object) -> Any:
        return item.get("mountPath") or item.get("name") or item

    taken = [identity(item) for item in stronger]
    return [item for item in weaker if identity(item) not in taken] + stronger


def _container(name: str, command: str, spec: Spec, pod: Pod, settings: Settings) -> Object:
    image = settings.serving_cuda_image if spec.resources.wants_gpu else settings.serving_image
    return {
        "name": name,
        "image": pod.image or image,
        "imagePullPolicy": settings.pull_policy,
        "args": [command],
        "env": pod.env,
        "envFrom": pod.env_from,
        "resources": spec.resources.as_given(),
        "securityContext": _RESTRICTED_CONTAINER,
        "volumeMounts": [
            {"name": "modelserver-manifest", "mountPath": str(_MANIFEST.parent), "readOnly": True},
            {"name": "modelserver-cache", "mountPath": names.CACHE_FOLDER, "readOnly": name == "server"},
            {"name": "modelserver-tmp", "mountPath": "/tmp"},
            *pod.volume_mounts,
        ],
    }


def _fetch(spec: Spec, pod: Pod, settings: Settings) -> Object:
    container = _container("fetch", "fetch", spec, pod, settings)
    if settings.hub_endpoint:
        container["env"] = _joined([{"name": "HF_ENDPOINT", "value": settings.hub_endpoint}], pod.env)
    if secret := spec.download.secret_ref:
        container["envFrom"] = [*pod.env_from, {"secretRef": {"name": secret.name}}]
    return container


def _server(spec: Spec, pod: Pod, settings: Settings) -> Object:
    def probe(path: str, period: int, failures: int) -> Object:
        target = {"path": path, "port": "http"}
        return {"httpGet": target, "periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 5}

    container = _container("server", "serve", spec, pod, settings)
    if spec.auth:
        container["volumeMounts"].append({"name": "modelserver-keys", "mountPath": names.KEYS_FOLDER, "readOnly": True})
    return container | {
        "ports": [{"name": "http", "containerPort": names.PORT}],
        # /livez passes while the model loads, so a large model needs no longer allowance than a small one.
        "startupProbe": probe("/livez", 1, 120),
        "livenessProbe": probe("/livez", 5, 3),
        # Patient enough that a restart of the engine, during which requests are held, keeps the pod in service.
        "readinessProbe": probe("/readyz", 1, 10),
    }


def _volumes(spec: Spec) -> list[Object]:
    field = {"fieldPath": f"metadata.annotations['{_MANIFEST_ANNOTATION}']"}
    volumes: list[Object] = [
        {"name": "modelserver-manifest", "downwardAPI": {"items": [{"path": _MANIFEST.name, "fieldRef": field}]}},
        {"name": "modelserver-cache", "emptyDir": {}},
        {"name": "modelserver-tmp", "emptyDir": {}},
    ]
    if spec.auth:
        # Optional, so that a Secret that comes late is picked up. Until then nobody is admitted.
        secret = {"secretName": spec.auth.secret_ref.name, "optional": True}
        volumes.append({"name": "modelserver-keys", "secret": secret})
    return volumes
