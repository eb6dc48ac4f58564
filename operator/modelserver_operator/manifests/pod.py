"""Builds the template of a model's pods."""

import copy
from collections.abc import Sequence

from modelserver_core import names
from modelserver_core.protocol import credentials
from modelserver_core.protocol.internal import identity_of
from modelserver_core.sizing.request_budget import BUDGET_VARIABLE, default_budget
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.workload import Pod
from modelserver_operator.manifests import placement, pod_base, shard_workers, sidecar, volumes
from modelserver_operator.manifests.adapter_sync import add_adapter_sync
from modelserver_operator.manifests.resources import PodResources
from modelserver_operator.manifests.sibling_secret import sibling_token_variable
from modelserver_operator.settings import Settings
from modelserver_operator.state.claims import access_scope
from modelserver_operator.state.hashing import digest
from modelserver_operator.state.objects import REVISION_ANNOTATION, Object, annotation, key_of
from modelserver_operator.state.observed import Observed

# Containers do not get these fields of the spec, so that changing one rolls no pod without need.
_OPERATOR_ONLY_FIELDS = (
    "replicas",
    "autoscaling",
    "aliases",
    "adapters",
    "rollout",
    "service",
    "inferencePool",
    "commonMetadata",
    "storage",
    "pod",
)
# A hash of the workers' template, so that a change to the workers rolls their heads.
_WORKERS_ANNOTATION = f"{names.GROUP}/workers"
_TEMPLATE_LABEL = f"{names.GROUP}/template"


def spec_for_containers(spec: Spec) -> Object:
    """Return the part of the spec that a pod's containers read."""
    fields = {name: value for name, value in spec.as_given().items() if name not in _OPERATOR_ONLY_FIELDS}
    drain_seconds = spec.rollout.as_given().get("drainSeconds")
    if drain_seconds is not None:
        fields["rollout"] = {"drainSeconds": drain_seconds}
    return fields


def build_pod_template(
    observed: Observed,
    spec: Spec,
    resolution: Resolution,
    resources: PodResources,
    settings: Settings,
    adapter_claims: Sequence[str],
) -> Object:
    """Build the pod template, annotated with its revision id, which is a hash of the rest of it."""
    resource = observed.resource
    key = observed.key
    child_name = names.child_name(key.name)
    pod = pod_base.pod_settings(spec, spec.resources, settings)
    manifest = {
        "metadata": {"namespace": key.namespace, "name": key.name, "uid": identity_of(resource)},
        "spec": spec_for_containers(spec) | {"resources": resources.server},
        "status": {"resolved": resolution.resolved.model_dump(exclude_none=True)},
    }
    template = pod_base.base_template(key.name, child_name, manifest, pod, [])
    pod_spec = template["spec"]
    annotations = template["metadata"]["annotations"]

    server = _server_container(spec, pod, resources, settings)
    if resources.request_memory != default_budget(spec.resources.wants_gpu):
        server["env"] = [*server["env"], {"name": BUDGET_VARIABLE, "value": str(resources.request_memory)}]
    if settings.peer_secret:
        server["env"] = [*server["env"], _credential_digest(resource, settings.peer_secret)]
    pod_spec["containers"] = [server]
    pod_spec["terminationGracePeriodSeconds"] = spec.rollout.drain_seconds + 10
    _mount_secrets(pod_spec, spec)
    if not spec.remote:
        _add_weights(pod_spec, resource, spec, pod, resolution, resources, settings)
    if spec.allows_adapters and resolution.generates(spec.task):
        add_adapter_sync(pod_spec, key.name, spec, pod, adapter_claims, observed.namespace_limits, settings)
    pod_base.add_resource_claims(pod_spec, pod)
    if spec.sharding:
        pod_uid = {"name": names.POD_UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
        server["env"] = [*server["env"], pod_uid]
        worker_template = shard_workers.build_worker_template(key, spec, resources, settings)
        annotations[_WORKERS_ANNOTATION] = digest(worker_template)
    else:
        server["env"] = [*server["env"], *resources.engine_environment]
    volume_scope = access_scope(observed.claims)
    if volume_scope == "node":
        pod_spec["affinity"] = placement.require_same_node(pod.affinity, child_name)
    if volume_scope == "cluster":
        _spread_over_nodes(template, pod, child_name)
    if restart := annotation(resource, names.RESTART_ANNOTATION):
        annotations[names.RESTART_ANNOTATION] = restart
    annotations.setdefault("kubectl.kubernetes.io/default-container", "server")
    annotations[REVISION_ANNOTATION] = digest(template)
    return template


def _server_container(spec: Spec, pod: Pod, resources: PodResources, settings: Settings) -> Object:
    image = pod_base.serving_image(spec.resources, pod, settings)
    return pod_base.build_container("server", "serve", pod, image, settings, []) | {
        "ports": [{"name": "http", "containerPort": names.PORT}],
        # /livez passes while the model loads, so a large model needs no more time here than a small one.
        "startupProbe": _http_probe("/livez", period_seconds=1, failure_threshold=120),
        # A short grace period: a server that has failed has no answers left to finish.
        "livenessProbe": {
            **_http_probe("/livez", period_seconds=5, failure_threshold=3),
            "terminationGracePeriodSeconds": 5,
        },
        # Tolerant enough to keep the pod in service while its engine restarts and requests wait.
        "readinessProbe": _http_probe("/readyz", period_seconds=1, failure_threshold=10),
        "resources": resources.server,
    }


def _credential_digest(resource: Object, peer_secret: bytes) -> Object:
    """Build the environment variable by which the server recognizes the gateway and the operator."""
    credential = credentials.credential_for(peer_secret, str(key_of(resource)), identity_of(resource))
    return {"name": credentials.DIGEST_VARIABLE, "value": credentials.digest_of(credential)}


def _http_probe(path: str, period_seconds: int, failure_threshold: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period_seconds,
        "failureThreshold": failure_threshold,
        "timeoutSeconds": 5,
    }


def _mount_secrets(pod_spec: Object, spec: Spec) -> None:
    """Mount the Secrets with the model's API keys, its upstreams' keys and its database's password in the server."""
    secrets_by_folder = {}
    if spec.auth:
        secrets_by_folder[names.KEYS_FOLDER] = spec.auth.secret_ref.name
    for name in spec.server_secrets:
        secrets_by_folder[f"{names.SECRETS_FOLDER}/{name}"] = name
    [server] = pod_spec["containers"]
    for index, (folder, secret_name) in enumerate(secrets_by_folder.items()):
        volume_name = f"modelserver-secret-{index}"
        # Optional, so that a Secret that is created later is picked up. Until then, the server admits nobody.
        pod_spec["volumes"].append({"name": volume_name, "secret": {"secretName": secret_name, "optional": True}})
        server["volumeMounts"].append({"name": volume_name, "mountPath": folder, "readOnly": True})


def _add_weights(
    pod_spec: Object,
    resource: Object,
    spec: Spec,
    pod: Pod,
    resolution: Resolution,
    resources: PodResources,
    settings: Settings,
) -> None:
    """Add the volumes for the weights, the init container that fetches them, and any sidecar that reads them."""
    [server] = pod_spec["containers"]
    source_volumes, source_mounts = volumes.source_volumes(spec, has_cache_volume=True)
    cache_mount = {"name": volumes.CACHE_VOLUME, "mountPath": names.CACHE_FOLDER}
    read_only_mounts = [*source_mounts, cache_mount | {"readOnly": True}]
    server["volumeMounts"] += read_only_mounts
    pod_spec["volumes"] += [*source_volumes, volumes.cache_volume(key_of(resource), spec, settings)]

    fetch = pod_base.build_container("fetch", "fetch", pod, server["image"], settings, [*source_mounts, cache_mount])
    fetch |= pod_base.download_environment(spec, pod, settings)
    fetch["resources"] = resources.fetch
    pod_spec["initContainers"] = [fetch]
    if settings.peer_secret and volumes.is_downloaded(spec):
        for container in (fetch, server):
            container["env"] = [*container["env"], sibling_token_variable(resource)]
    if volumes.uses_node_cache(spec, settings):
        pod_spec["initContainers"].insert(0, _cache_chmod_container(fetch, cache_mount))
    if spec.sidecar:
        fetch["volumeMounts"].append(sidecar.LINKS_MOUNT)
        pod_spec["volumes"] += sidecar.VOLUMES
        engine = sidecar.build_engine_container(spec.sidecar, resolution, pod, read_only_mounts, settings)
        pod_spec["initContainers"].append(engine | {"resources": resources.worker_or_sidecar})
    if spec.storage and not settings.is_openshift:
        # A new volume belongs to root, so give it to our user's group. OpenShift allows only a group of its choice.
        writable = {"fsGroup": pod_base.IMAGE_USER, "fsGroupChangePolicy": "OnRootMismatch"}
        pod_spec["securityContext"] = writable | pod_spec["securityContext"]


def _cache_chmod_container(fetch: Object, cache_mount: Object) -> Object:
    """Build the init container that makes the node cache writable. The kubelet creates that folder for root alone."""
    like_fetch = {name: copy.deepcopy(fetch[name]) for name in ("image", "imagePullPolicy", "resources")}
    return {
        "name": "open-cache",
        **like_fetch,
        "command": ["chmod", "0777", names.CACHE_FOLDER],
        "securityContext": pod_base.RESTRICTED_CONTAINER | {"runAsUser": 0, "runAsNonRoot": False},
        "volumeMounts": [cache_mount],
    }


def _spread_over_nodes(template: Object, pod: Pod, child_name: str) -> None:
    """Add short tolerations for a lost node, and soft anti-affinity.

    They are set even for one replica, so that scaling up does not change the template.
    """
    template["spec"]["tolerations"] = placement.with_lost_node_tolerations(pod)
    if pod.topology_spread_constraints:
        return
    # Avoid only pods of the same template: those of the previous one are about to go.
    template_hash = digest(template)
    template["metadata"]["labels"][_TEMPLATE_LABEL] = template_hash
    same_template = {names.NAME_LABEL: child_name, _TEMPLATE_LABEL: template_hash}
    template["spec"]["affinity"] = placement.prefer_other_nodes(pod.affinity, same_template)
