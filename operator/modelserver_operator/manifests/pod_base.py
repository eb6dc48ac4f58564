"""Builds what all of our pods have in common: a model's pod, a worker and the resolve Job's pod."""

import json
from pathlib import PurePosixPath

from modelserver_core import names
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_core.spec.workload import Pod, Resources
from modelserver_operator.manifests import placement
from modelserver_operator.manifests.child import MANAGED_BY
from modelserver_operator.manifests.pod_defaults import merge_lists, with_defaults
from modelserver_operator.settings import Settings
from modelserver_operator.state.objects import MANIFEST_ANNOTATION, OWNER_ANNOTATION, Object

IMAGE_USER = 65532
RESTRICTED_CONTAINER = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
_RESTRICTED_POD = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
_CUDA_ARCHITECTURES = ["amd64"]
_MANIFEST_PATH = PurePosixPath(names.MANIFEST_FILE)
# The fields of `spec.pod` that are merged in one by one. All others are copied straight into the pod's spec.
_MERGED_FIELDS = (
    "labels",
    "annotations",
    "image",
    "env",
    "envFrom",
    "volumeMounts",
    "volumes",
    "securityContext",
    "resourceClaims",
)


def base_template(name: str, label: str, manifest: Object, pod: Pod, volumes: list[Object]) -> Object:
    """Build a pod template with no containers yet. `manifest` is the part of the ModelServer that they will read."""
    manifest = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}, **manifest}
    annotations = {OWNER_ANNOTATION: name, MANIFEST_ANNOTATION: json.dumps(manifest, ensure_ascii=False)}
    manifest_file = {
        "path": _MANIFEST_PATH.name,
        "fieldRef": {"fieldPath": f"metadata.annotations['{MANIFEST_ANNOTATION}']"},
    }
    our_volumes: list[Object] = [
        {"name": "modelserver-manifest", "downwardAPI": {"items": [manifest_file]}},
        {"name": "modelserver-tmp", "emptyDir": {}},
    ]
    copied_fields = {key: value for key, value in pod.as_given().items() if key not in _MERGED_FIELDS}
    return {
        "metadata": {
            "labels": MANAGED_BY | pod.labels | {names.NAME_LABEL: label},
            "annotations": pod.annotations | annotations,
        },
        "spec": {
            **copied_fields,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": _RESTRICTED_POD | pod.security_context,
            "volumes": [*our_volumes, *volumes, *pod.volumes],
        },
    }


def build_container(
    name: str,
    command: str,
    pod: Pod,
    image: str,
    settings: Settings,
    mounts: list[Object],
    tmp_volume: str = "modelserver-tmp",
) -> Object:
    """Build a container that runs `modelserver COMMAND`, from `image` unless `spec.pod` names another."""
    return {
        "name": name,
        "image": pod.image or image,
        "imagePullPolicy": settings.pull_policy,
        "args": [command],
        "env": pod.env,
        "envFrom": pod.env_from,
        "securityContext": RESTRICTED_CONTAINER,
        "volumeMounts": [
            {"name": "modelserver-manifest", "mountPath": str(_MANIFEST_PATH.parent), "readOnly": True},
            {"name": tmp_volume, "mountPath": "/tmp"},
            *mounts,
            *pod.volume_mounts,
        ],
    }


def add_resource_claims(pod_spec: Object, pod: Pod) -> None:
    """Add the claims that the pod's containers use, and no others: a claim holds its device even when unused."""
    containers = [*pod_spec.get("initContainers", ()), *pod_spec["containers"]]
    used = {claim["name"] for container in containers for claim in container["resources"].get("claims", ())}
    claims = [claim for claim in pod.resource_claims if claim.get("name") in used]
    if missing := used - {claim["name"] for claim in claims}:
        raise ModelServerError("InvalidSpec", f"The claim {min(missing)} is not in spec.pod.resourceClaims: add it.")
    if claims:
        pod_spec["resourceClaims"] = claims


def serving_image(resources: Resources, pod: Pod, settings: Settings) -> str:
    """Return the image for a container with these resources. Raises ModelServerError if none of ours can use them."""
    if resources.other_accelerators and not pod.image:
        raise ModelServerError(
            "UnsupportedGpu",
            f"ModelServer's images cannot use {resources.other_accelerators[0]}: set spec.pod.image to an image "
            "that can, or run the vendor's engine with backend: sidecar.",
        )
    return settings.serving_cuda_image if resources.wants_gpu else settings.serving_image


def pod_settings(spec: Spec, resources: Resources, settings: Settings) -> Pod:
    """Return `spec.pod` with the chart's defaults, kept to the nodes that the image for these resources runs on."""
    architectures = _CUDA_ARCHITECTURES if resources.wants_gpu else settings.architectures
    return placement.on_architectures(with_defaults(spec.pod, settings.model_defaults), architectures)


def download_environment(spec: Spec, pod: Pod, settings: Settings) -> Object:
    """Return `env` and `envFrom` for a container that reaches the model's source. The server gets none of this."""
    from_chart = {
        "HF_ENDPOINT": settings.hub_endpoint,
        "HTTPS_PROXY": settings.proxy,
        "HTTP_PROXY": settings.proxy,
        "NO_PROXY": settings.no_proxy,
        names.CA_VARIABLE: settings.ca_bundle,
    }
    # "$$" keeps Kubernetes from expanding a $(NAME).
    variables = [{"name": name, "value": value.replace("$", "$$")} for name, value in from_chart.items() if value]
    sources = list(pod.env_from)
    if spec.download.secret_ref:
        sources.append({"secretRef": {"name": spec.download.secret_ref.name}})
    return {"env": merge_lists(variables, pod.env), "envFrom": sources}
