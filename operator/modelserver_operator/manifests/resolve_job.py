"""Builds the resolve Job, which pins and measures a model's weights, and the ControllerRevision for its result."""

import contextlib
from typing import get_args

from pydantic import ValidationError

from modelserver_core import names
from modelserver_core.protocol.internal import identity_of
from modelserver_core.sizing.footprint import DOWNLOAD_MEMORY, mebibytes
from modelserver_core.sizing.resolution import Architecture, Resolution
from modelserver_core.spec.resource import Runtime, Spec
from modelserver_core.spec.status import Resolved
from modelserver_core.spec.workload import Pod
from modelserver_operator.manifests import placement, pod_base, volumes
from modelserver_operator.manifests.child import build_child
from modelserver_operator.manifests.limit_fitting import fit_to_namespace
from modelserver_operator.manifests.pod_defaults import with_defaults
from modelserver_operator.settings import Settings
from modelserver_operator.state.claims import source_access_scope
from modelserver_operator.state.hashing import digest
from modelserver_operator.state.helper_labels import resolve_job_label
from modelserver_operator.state.objects import Object, annotation
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pods import success_message

# The resolution of every remote model, which has no weights to measure.
REMOTE = Resolution(resolved=Resolved(backend="remote"), architecture=Architecture(), file_bytes=0, node_cores=1)
_RESOURCES = {
    "requests": {"cpu": "50m", "memory": mebibytes(DOWNLOAD_MEMORY)},
    # A ResourceQuota may require both limits.
    "limits": {"cpu": "1", "memory": mebibytes(2 * DOWNLOAD_MEMORY)},
}
_UNLIMITED_RETRIES = 2**31 - 1
_PLATFORM_LABELS = ("kubernetes.io/arch", "kubernetes.io/os")


def build_job(observed: Observed, spec: Spec, settings: Settings) -> Object:
    resource = observed.resource
    name = observed.key.name
    pod = placement.on_architectures(_job_pod(observed, spec, settings), settings.architectures)
    source_volumes, source_mounts = volumes.source_volumes(spec, has_cache_volume=False)
    container = pod_base.build_container("resolve", "resolve", pod, settings.serving_image, settings, source_mounts)
    container |= pod_base.download_environment(spec, pod, settings)
    container["resources"] = fit_to_namespace(_RESOURCES, observed.namespace_limits)
    if spec.sidecar:
        container["env"] = [*container["env"], {"name": names.FOR_SIDECAR_VARIABLE, "value": "true"}]

    manifest = {"spec": _weights_fields(spec)}
    template = pod_base.base_template(name, resolve_job_label(name), manifest, pod, source_volumes)
    pod_spec = template["spec"]
    pod_spec["containers"] = [container]
    # The kubelet's restarts are our retries, and each one reads the Secret again.
    pod_spec["restartPolicy"] = "OnFailure"
    pod_spec["affinity"] = _affinity(observed, spec, pod)
    pod_spec.pop("topologySpreadConstraints", None)

    # A Job's template cannot be edited, so another template gets another name.
    suffix = digest([resolution_name(resource, spec), template])[:8]
    body = {"spec": {"backoffLimit": _UNLIMITED_RETRIES, "template": template}}
    return build_child(resource, "batch/v1", "Job", body, f"{names.child_name(name)[:40]}-resolve-{suffix}")


def reported_resolution(job_pods: list[Object]) -> Resolution | None:
    """Return the valid result that one of the Job's pods left as its termination message, if any did."""
    for pod in job_pods:
        with contextlib.suppress(ValidationError):
            resolution = Resolution.model_validate_json(success_message(pod, "resolve"))
            if resolution.resolved.backend in get_args(Runtime):
                return resolution
    return None


def resolution_name(resource: Object, spec: Spec) -> str:
    """Return the name of the ControllerRevision that stores the resolution for this spec."""
    refresh = annotation(resource, names.REFRESH_ANNOTATION)
    # These features need facts that older stored resolutions lack, so they resolve again.
    features = [name for name in ("sharding", "sidecar") if getattr(spec, name)]
    suffix = digest([identity_of(resource), _weights_fields(spec), refresh, *features])[:10]
    return f"{names.child_name(resource['metadata']['name'])[:50]}-{suffix}"


def build_stored_resolution(resource: Object, spec: Spec, resolution: Resolution) -> Object:
    """Build the ControllerRevision that stores a resolution."""
    body = {"revision": resource["metadata"]["generation"], "data": {"resolution": resolution.model_dump(mode="json")}}
    return build_child(resource, "apps/v1", "ControllerRevision", body, resolution_name(resource, spec))


def with_current_metadata(resource: Object, stored: Object) -> Object:
    """Build a stored resolution again, for its labels and annotations. Its data can never change."""
    body = {name: stored[name] for name in ("revision", "data")}
    return build_child(resource, "apps/v1", "ControllerRevision", body, stored["metadata"]["name"])


def stored_resolution(observed: Observed, spec: Spec) -> Resolution | None:
    """Return the resolution for this spec, or None if the Job has yet to find it."""
    if spec.remote:
        return REMOTE
    stored = observed.stored_revision(resolution_name(observed.resource, spec))
    return Resolution.model_validate(stored["data"]["resolution"]) if stored else None


def _weights_fields(spec: Spec) -> Object:
    """Return the fields that choose the weights. Changing any other field never changes which weights are served."""
    return {
        "model": spec.model.strip(),
        "backend": spec.for_weights.backend,
        "quantization": spec.wanted_quantization,
        "download": {"sha256": spec.download.sha256},
    }


def _job_pod(observed: Observed, spec: Spec, settings: Settings) -> Pod:
    """Return the pod settings for the Job: the model's own, except where they lead to a GPU node.

    An autoscaler would start such a node just to read headers. GKE Autopilot also refuses a pod that tolerates GPU
    nodes and requests no GPU.
    """
    pod = spec.pod
    if not any(part and part.resources.wants_gpu for part in (spec, spec.sidecar, spec.sharding)):
        return with_defaults(pod, settings.model_defaults)
    given = pod.as_given()
    may_be_on_one_node = _may_be_on_one_node(observed, spec)
    has_host_path = any("hostPath" in volume for volume in pod.volumes)
    if has_host_path or (may_be_on_one_node and not settings.is_autopilot):
        # Many clusters add this toleration only to pods that request a GPU.
        given["tolerations"] = [*pod.tolerations, {"key": names.GPU_RESOURCE, "operator": "Exists"}]
        return with_defaults(Pod.model_validate(given), settings.model_defaults)

    given.pop("affinity", None)
    given["nodeSelector"] = {key: value for key, value in pod.node_selector.items() if key in _PLATFORM_LABELS}
    given["tolerations"] = [item for item in pod.tolerations if item.get("key") != names.GPU_RESOURCE]
    if may_be_on_one_node:  # The volume leads the Job to its node. Autopilot refuses only a toleration by `Exists`.
        given["tolerations"].append({"key": names.GPU_RESOURCE, "operator": "Equal", "value": "present"})
    if "nvidia" in (pod.runtime_class_name or ""):
        del given["runtimeClassName"]
    return with_defaults(Pod.model_validate(given), settings.model_defaults)


def _may_be_on_one_node(observed: Observed, spec: Spec) -> bool:
    """Return whether the Job mounts a volume that perhaps only the model's nodes can reach."""
    if source_access_scope(spec, observed.claims) != "cluster":
        return True
    return any(volume.keys() & {"hostPath", "persistentVolumeClaim"} for volume in spec.pod.volumes)


def _affinity(observed: Observed, spec: Spec, pod: Pod) -> Object:
    """Place the Job on the kind of node that the model will get, and beside its pods if they hold its volume."""
    affinity = {key: value for key, value in pod.affinity.items() if key == "nodeAffinity"}
    if source_access_scope(spec, observed.claims) != "node":
        return affinity
    if any(model_pod["spec"].get("nodeName") for model_pod in observed.pods):
        return placement.require_same_node(affinity, names.child_name(observed.key.name))
    return affinity
