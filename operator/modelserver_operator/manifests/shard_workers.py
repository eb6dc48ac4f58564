"""Builds a sharded model's workers. Each head pod owns its own, so they are created, rolled and deleted with it."""

import copy

from modelserver_core import names
from modelserver_core.spec.resource import Spec
from modelserver_operator.manifests import placement, pod_base
from modelserver_operator.manifests.child import build_child, owner_reference, selector_labels
from modelserver_operator.manifests.resources import PodResources
from modelserver_operator.settings import Settings
from modelserver_operator.state.helper_labels import worker_label
from modelserver_operator.state.objects import Key, Object, parse_time
from modelserver_operator.state.observed import Observed
from modelserver_operator.state.pods import has_finished

# The uid of the head that the workers belong to.
_GROUP_LABEL = f"{names.GROUP}/group"


def build_worker_template(key: Key, spec: Spec, resources: PodResources, settings: Settings) -> Object:
    """Build the part of a worker's pod template that is the same for every head."""
    assert spec.sharding is not None
    pod = pod_base.pod_settings(spec, spec.sharding.resources, settings)
    # The head sends a worker its layers, so the worker is not even told the model's source.
    manifest: Object = {"spec": {"model": "/", "resources": resources.worker_or_sidecar, "logLevel": spec.log_level}}
    if not spec.engine.kernels:
        manifest["spec"]["engine"] = {"kernels": False}
    tensors_volume = {"name": "tensors", "emptyDir": {}}
    tensors_mount = {"name": "tensors", "mountPath": names.CACHE_FOLDER}
    image = pod_base.serving_image(spec.sharding.resources, pod, settings)
    worker = pod_base.build_container("worker", "worker", pod, image, settings, [tensors_mount]) | {
        "ports": [{"name": "relay", "containerPort": names.WORKER_PORT}],
        "readinessProbe": {"tcpSocket": {"port": "relay"}, "periodSeconds": 1},
        "resources": resources.worker_or_sidecar,
    }
    worker["env"] = [*worker["env"], *resources.engine_environment]
    template = pod_base.base_template(key.name, worker_label(key.name), manifest, pod, [tensors_volume])
    template["spec"] |= {
        "containers": [worker],
        "tolerations": placement.with_lost_node_tolerations(pod),
        "terminationGracePeriodSeconds": 5,
    }
    pod_base.add_resource_claims(template["spec"], pod)
    return template


def build_worker_group(observed: Observed, head: Object, template: Object, workers: int) -> list[Object]:
    """Build one head's Deployment of workers, which admit only its address, and the Service in which it finds them."""
    labels = {names.NAME_LABEL: worker_label(observed.key.name), _GROUP_LABEL: head["metadata"]["uid"]}
    template = copy.deepcopy(template)
    template["metadata"]["labels"] |= labels
    template["spec"]["containers"][0]["env"].append({"name": names.HEAD_VARIABLE, "value": head["status"]["podIP"]})
    template["spec"]["affinity"] = placement.prefer_other_nodes(template["spec"].get("affinity", {}), labels)
    service = {"clusterIP": "None", "selector": labels, "ports": [{"name": "relay", "port": names.WORKER_PORT}]}
    # Not a StatefulSet, which never replaces a pod on a lost node. Any worker can take any shard.
    deployment = {
        "replicas": workers,
        "revisionHistoryLimit": 0,
        "selector": {"matchLabels": labels},
        "template": template,
    }
    return [
        _build_child_of_head(observed, head, "v1", "Service", service, labels),
        _build_child_of_head(observed, head, "apps/v1", "Deployment", deployment, labels),
    ]


def scale_down_orphaned_workers(observed: Observed) -> list[tuple[Object, Object]]:
    """Return (desired, live) pairs that scale to zero the workers of each head that was evicted or is on a lost node.

    Such a head's pod object can stay for a long time, and its workers would keep their resources until it goes.
    """
    pairs = []
    for head in observed.owned_pods:
        deletion_deadline = parse_time(head["metadata"].get("deletionTimestamp"))
        is_stuck_terminating = 0 < deletion_deadline < observed.now
        if has_finished(head) or is_stuck_terminating:
            pairs += [(_scaled_to_zero(live), live) for live in observed.worker_deployments_of(head)]
    return pairs


def build_network_policy(observed: Observed) -> Object:
    """Build the NetworkPolicy that lets only the model's heads reach its workers."""
    name = observed.key.name
    heads = {"podSelector": {"matchLabels": selector_labels(name)}}
    canary_heads = {"podSelector": {"matchLabels": {names.NAME_LABEL: names.canary_label(name)}}}
    spec = {
        "podSelector": {"matchLabels": {names.NAME_LABEL: worker_label(name)}},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [heads, canary_heads], "ports": [{"port": names.WORKER_PORT, "protocol": "TCP"}]}],
    }
    policy_name = network_policy_name(name)
    return build_child(observed.resource, "networking.k8s.io/v1", "NetworkPolicy", {"spec": spec}, policy_name)


def network_policy_name(name: str) -> str:
    return f"{names.child_name(name)}.workers"


def _build_child_of_head(
    observed: Observed, head: Object, api_version: str, kind: str, spec: Object, labels: dict[str, str]
) -> Object:
    head_uid = head["metadata"]["uid"]
    name = names.group_name(observed.key.name, head_uid)
    child = build_child(observed.resource, api_version, kind, {"spec": spec}, name)
    child["metadata"]["labels"] |= labels
    child["metadata"]["ownerReferences"] = [owner_reference("v1", "Pod", head)]
    return child


def _scaled_to_zero(live: Object) -> Object:
    kept_metadata = ("namespace", "name", "labels", "annotations", "ownerReferences")
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {name: live["metadata"][name] for name in kept_metadata},
        "spec": {"replicas": 0, "selector": live["spec"]["selector"], "template": live["spec"]["template"]},
    }
