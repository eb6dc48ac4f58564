"""Simulates a model's life with no cluster: builds what the operator observes, and applies what it plans."""

import copy
from dataclasses import replace
from datetime import UTC, datetime

from modelserver_core import names
from modelserver_core.protocol.internal import Load
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.resource import Spec
from modelserver_operator.manifests import resolve_job
from modelserver_operator.plan import make_plan
from modelserver_operator.settings import Settings
from modelserver_operator.state.observed import Observed
from modelserver_operator.status import make_status
from tests.support.hub import COMMIT
from tests.support.manifests import manifest

SETTINGS = {"servingImage": "cpu:1", "servingCudaImage": "cuda:1"}
NOW = 1_800_000_000
FETCHED = {"state": {"terminated": {"exitCode": 0}}}
READY = {"conditions": [{"type": "Ready", "status": "True"}], "initContainerStatuses": [{"name": "fetch", **FETCHED}]}
EIGHT_BILLION = {
    "resolved": {"backend": "llama-cpp", "commit": COMMIT},
    "architecture": {"trainedContext": 131072, "vocabularySize": 128256, "width": 4096, "tokenValues": 65536},
    "downloadBytes": 5 * 2**30,
    "fileBytes": 5 * 2**30,
    "nodeCores": 32,
}

# Where `Observed` keeps each kind.
_LIST_FIELDS = {"ControllerRevision": "revisions", "Job": "jobs", "Pod": "labelled_pods"}
_SINGLE_FIELDS = {
    "Deployment": "deployment",
    "Service": "service",
    "PodDisruptionBudget": "disruption_budget",
    "NetworkPolicy": "network_policy",
    "EndpointSlice": "wake_slice",
    "ConfigMap": "adapter_list",
    "InferencePool": "inference_pool",
}
_CANARY = names.canary_name("test")


def resource(**spec):
    return manifest(**spec) | {"metadata": {"name": "test", "namespace": "ns", "uid": "u", "generation": 3}}


def resolved(**spec):
    """Return the state of a model whose resolution is stored, and that has no other object yet."""
    given = resource(**spec)
    revision = resolve_job.build_stored_resolution(
        given, Spec.model_validate(given["spec"]), Resolution.model_validate(EIGHT_BILLION)
    )
    return Observed(given, revisions=[revision], now=NOW)


def running(*pod_statuses, **spec):
    """Return the state once the planned objects exist and have pods with these statuses, named "0", "1" and so on."""
    spec_of_any = {"template": {"metadata": {}}}
    replica_sets = [
        {"metadata": {"uid": "rs", **owned_by("deployment")}, "spec": spec_of_any},
        {"metadata": {"uid": "canary rs", **owned_by("canary_deployment")}, "spec": spec_of_any},
    ]
    observed = replace(reconciled(resolved(**spec)), replica_sets=replica_sets)
    for index, status in enumerate(pod_statuses):
        observed = with_pod(observed, status, str(index))
    if READY in pod_statuses:  # One more reconcile promotes the revision.
        return reconciled(observed)
    return observed


def rolling_out(status, settings=None, **spec):
    """Return the state with a ready pod "0" and, after an edit or a change of settings, a pod "new" of this status."""
    settings = settings or {}
    before = running(READY, rollout=spec.get("rollout"))
    started = reconciled(edited(before, **spec), **settings)
    return reconciled(with_pod(started, status), **settings)


def edited(observed, **spec):
    return replace(observed, resource=resource(**spec))


def reconciled(observed, seconds=0, **settings):
    """Return the state after a reconcile that runs this many seconds later."""
    observed = replace(observed, now=observed.now + seconds)
    plan = plan_for(observed, **settings)
    for item in copy.deepcopy(plan.changes):
        if item["kind"] == "Pod":
            item = _annotated_pod(observed, item)
        item["metadata"].setdefault("uid", _field_of(item["kind"], item["metadata"]["name"]))
        observed = _with_object(observed, item)
    for item in plan.removals:
        observed = _without_object(observed, item["kind"], item["metadata"]["name"])
    return observed


def with_pod(observed, status, name="new", canary=False):
    """Add a pod of the Deployment's template, or of the canary's, in place of any pod with that name."""
    deployment = observed.canary_deployment if canary else observed.deployment
    metadata = copy.deepcopy(deployment["spec"]["template"]["metadata"])
    metadata |= {"name": name, "namespace": "ns", "uid": name, **owned_by("canary rs" if canary else "rs")}
    return _with_object(observed, {"kind": "Pod", "metadata": metadata, "spec": {"nodeName": "a"}, "status": status})


def without_pod(observed, name):
    return _without_object(observed, "Pod", name)


def with_traffic(observed, **counters_by_pod):
    """Have pods report these fields of `Load`."""
    loads = {name: Load(requests=0, begun=0, slots=1, **counters) for name, counters in counters_by_pod.items()}
    return replace(observed, loads={**observed.loads, **loads})


def annotated(observed, annotations):
    metadata = observed.resource["metadata"] | {"annotations": annotations}
    return replace(observed, resource=observed.resource | {"metadata": metadata})


def plan_for(observed, **settings):
    spec = Spec.model_validate(observed.resource["spec"])
    return make_plan(observed, spec, Settings.model_validate(SETTINGS | settings))


def status_of(observed, **settings):
    """Return the status, and its conditions by type."""
    status = make_status(observed, plan_for(observed, **settings), None, Settings.model_validate(SETTINGS | settings))
    return status, {condition.type: condition for condition in status.conditions}


def condition_of(observed, condition_type, **settings):
    _, conditions = status_of(observed, **settings)
    return conditions[condition_type]


def template(settings=None, **spec):
    """Return the pod template that a new model with this spec gets."""
    return live_template(reconciled(resolved(**spec), **settings or {}))


def live_template(observed):
    return observed.deployment["spec"]["template"]


def kinds(objects):
    return [item["kind"] for item in objects]


def owned_by(uid):
    return {"ownerReferences": [{"uid": uid, "controller": True}]}


def crashed(restarts, reason="EngineCrashed", state="waiting"):
    """Return the status of a pod whose server has exited, and reported this reason."""
    time = datetime.fromtimestamp(NOW, UTC).isoformat()
    report = f'{{"reason": "{reason}", "message": "its own words"}}'
    ended = {"exitCode": 1, "message": report, "startedAt": time, "finishedAt": time}
    server = {"name": "server", "restartCount": restarts, "state": {state: {}}, "lastState": {"terminated": ended}}
    return {"initContainerStatuses": [{"name": "fetch", **FETCHED}], "containerStatuses": [server]}


def claim(access_mode):
    spec = {"accessModes": [access_mode], "resources": {"requests": {"storage": "9Gi"}}}
    return {"metadata": {"uid": "c"}, "spec": spec}


def _annotated_pod(observed, patch):
    [pod] = [pod for pod in observed.labelled_pods if pod["metadata"]["name"] == patch["metadata"]["name"]]
    annotations = pod["metadata"]["annotations"] | patch["metadata"]["annotations"]
    return pod | {"metadata": pod["metadata"] | {"annotations": annotations}}


def _field_of(kind, name):
    field = (_SINGLE_FIELDS | _LIST_FIELDS)[kind]
    return f"canary_{field}" if name == _CANARY else field


def _with_object(observed, item):
    kind = item["kind"]
    field = _field_of(kind, item["metadata"]["name"])
    if kind in _SINGLE_FIELDS:
        return replace(observed, **{field: item})
    others = getattr(_without_object(observed, kind, item["metadata"]["name"]), field)
    return replace(observed, **{field: [*others, item]})


def _without_object(observed, kind, name):
    field = _field_of(kind, name)
    if kind in _SINGLE_FIELDS:
        return replace(observed, **{field: None})
    others = [item for item in getattr(observed, field) if item["metadata"]["name"] != name]
    return replace(observed, **{field: others})
