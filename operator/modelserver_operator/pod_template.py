"""Builds a model's pod."""

from modelserver_core import names
from modelserver_core.resource import Spec
from modelserver_core.status import Resolved
from modelserver_core.workload import Pod
from modelserver_operator import containers, storage
from modelserver_operator.allotment import Allotment
from modelserver_operator.observed import REVISION_ANNOTATION, Key, Object, annotation, digest
from modelserver_operator.settings import Settings

_IMAGE_GROUP = 65532
_KEYS = "modelserver-keys"
# Left out of what the containers read, so that changing them rolls no pod without need.
_NOT_FOR_CONTAINERS = ("replicas", "autoscaling", "aliases", "rollout", "service", "storage", "pod")
_TEMPLATE_LABEL = f"{names.GROUP}/template"
# Kubernetes takes about 50 s to give a node up, and by default leaves its pods there for 300 more.
_LOST_NODE_SECONDS = 10


def pod_settings(spec: Spec) -> Object:
    seen = {name: value for name, value in spec.as_given().items() if name not in _NOT_FOR_CONTAINERS}
    drain = spec.rollout.as_given().get("drainSeconds")
    return seen if drain is None else seen | {"rollout": {"drainSeconds": drain}}


def pod_template(
    resource: Object, spec: Spec, resolved: Resolved, allotment: Allotment, access: storage.Access, settings: Settings
) -> Object:
    key = Key(resource["metadata"]["namespace"], resource["metadata"]["name"])
    pod, child = containers.with_defaults(spec.pod, settings.model_defaults), names.child_name(key.name)
    manifest = {
        "metadata": {"name": key.name, "uid": resource["metadata"]["uid"]},
        "spec": pod_settings(spec) | {"resources": allotment.server},
        "status": {"resolved": resolved.model_dump(exclude_none=True)},
    }
    volumes, mounts = storage.model_volumes(spec, with_cache=True)
    volumes.append(storage.cache_volume(*key, spec, settings))
    image = settings.serving_cuda_image if spec.resources.wants_gpu else settings.serving_image
    cache = {"name": storage.CACHE_VOLUME, "mountPath": names.CACHE_FOLDER}

    fetch = containers.container("fetch", "fetch", pod, image, settings, [*mounts, cache])
    fetch |= containers.download_environment(spec, pod, settings) | {"resources": allotment.fetch}
    server = containers.container("server", "serve", pod, image, settings, [*mounts, cache | {"readOnly": True}])
    server |= _PORTS_AND_PROBES | {"resources": allotment.server}
    if spec.auth:
        # Optional, so that a Secret that comes late is picked up. Until then nobody is admitted.
        volumes.append({"name": _KEYS, "secret": {"secretName": spec.auth.secret_ref.name, "optional": True}})
        server["volumeMounts"].append({"name": _KEYS, "mountPath": names.KEYS_FOLDER, "readOnly": True})

    template = containers.base_template(key.name, child, manifest, pod, volumes)
    body = template["spec"]
    body["initContainers"] = [_opening(fetch, cache), fetch] if storage.uses_node_cache(spec, settings) else [fetch]
    body |= {"containers": [server], "terminationGracePeriodSeconds": spec.rollout.drain_seconds + 10}
    if spec.storage:
        # A new volume belongs to root.
        writable = {"fsGroup": _IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
        body["securityContext"] = writable | body["securityContext"]
    if access == "node":
        body["affinity"] = on_one_node(pod.affinity, child)
    if access == "cluster":
        _make_movable(template, pod, child)
    annotations = template["metadata"]["annotations"]
    if restart := annotation(resource, names.RESTART_ANNOTATION):
        annotations[names.RESTART_ANNOTATION] = restart
    annotations.setdefault("kubectl.kubernetes.io/default-container", "server")
    annotations[REVISION_ANNOTATION] = digest(template)
    return template


def _make_movable(template: Object, pod: Pod, child: str) -> None:
    """Whatever the number of replicas, so that scaling rolls no pod."""
    body, labels = template["spec"], template["metadata"]["labels"]
    tolerated = {item.get("key") for item in pod.tolerations if item.get("effect", "NoExecute") in ("", "NoExecute")}
    body["tolerations"] = pod.tolerations + [
        {"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
        for taint in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
        if not tolerated & {taint, None, ""}
    ]
    if not pod.topology_spread_constraints and "podAntiAffinity" not in pod.affinity:
        # Away from pods of the same template only: those of the last one are about to go.
        labels[_TEMPLATE_LABEL] = digest(template)
        alike = {"matchLabels": {names.NAME_LABEL: child, _TEMPLATE_LABEL: labels[_TEMPLATE_LABEL]}}
        term = {"weight": 100, "podAffinityTerm": {"topologyKey": "kubernetes.io/hostname", "labelSelector": alike}}
        apart = {"preferredDuringSchedulingIgnoredDuringExecution": [term]}
        body["affinity"] = pod.affinity | {"podAntiAffinity": apart}


def on_one_node(affinity: Object, child: str) -> Object:
    """Beside the model's pods. On another node, a pod would wait for their volume for ever."""
    rule, own = "requiredDuringSchedulingIgnoredDuringExecution", affinity.get("podAffinity", {})
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {names.NAME_LABEL: child}}}
    return affinity | {"podAffinity": own | {rule: [*own.get(rule, ()), term]}}


def _opening(fetch: Object, cache: Object) -> Object:
    """The kubelet makes a node's folder for root alone."""
    as_root = containers.RESTRICTED_CONTAINER | {"runAsUser": 0, "runAsNonRoot": False}
    kept = {name: fetch[name] for name in ("image", "imagePullPolicy", "resources")}
    command = ["chmod", "0777", names.CACHE_FOLDER]
    return {"name": "open-cache", **kept, "command": command, "securityContext": as_root, "volumeMounts": [cache]}


def _probe(path: str, period: int, failures: int) -> Object:
    target = {"path": path, "port": "http"}
    return {"httpGet": target, "periodSeconds": period, "failureThreshold": failures, "timeoutSeconds": 5}


_PORTS_AND_PROBES = {
    "ports": [{"name": "http", "containerPort": names.PORT}],
    # /livez passes while the model loads, so a large model needs no longer allowance than a small one.
    "startupProbe": _probe("/livez", 1, 120),
    # A server that has failed has no answers left to finish.
    "livenessProbe": _probe("/livez", 5, 3) | {"terminationGracePeriodSeconds": 5},
    # Patient enough that a restart of the engine, during which requests are held, keeps the pod in service.
    "readinessProbe": _probe("/readyz", 1, 10),
}
