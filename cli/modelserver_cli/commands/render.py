"""`modelserver render`: builds the objects that the operator would create, without a cluster."""

from dataclasses import replace

from modelserver_cli.commands.plan import resolve_for_generic_node
from modelserver_core import __version__
from modelserver_core.spec.resource import ModelServer
from modelserver_core.spec.status import ModelServerError
from modelserver_operator.manifests import resolve_job, shard_workers, volumes
from modelserver_operator.plan import make_plan
from modelserver_operator.settings import Settings
from modelserver_operator.state.objects import Object
from modelserver_operator.state.observed import Observed

# Placeholders for what only a cluster can supply.
_ZERO_UID = "00000000-0000-0000-0000-000000000000"
_HEAD_POD = {"metadata": {"name": "each-head-pod", "uid": _ZERO_UID}, "status": {"podIP": "0.0.0.0"}}
_USERS_CLAIM = {"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Ei"}}}}


def render_objects(resource: ModelServer, namespace: str | None, registry: str) -> list[Object]:
    """Return the operator's objects for a new ModelServer, with the Helm chart's default values."""
    manifest = _as_stored(resource, namespace)
    settings = _default_settings(registry)
    observed = Observed(manifest, claims=_claims_before_first_reconcile(resource))
    spec = resource.spec
    if spec.autoscaling:
        spec = spec.model_copy(update={"replicas": max(1, spec.autoscaling.min_replicas)})

    # The operator reconciles twice: first it starts the resolve Job, and then it acts on the Job's result.
    job = make_plan(observed, spec, settings).job
    job_result = resolve_job.build_stored_resolution(manifest, spec, resolve_for_generic_node(spec))
    plan = make_plan(replace(observed, revisions=[job_result]), spec, settings)
    if plan.blocking_problem:
        raise ModelServerError(plan.blocking_problem.reason, plan.blocking_problem.message)

    objects = [job] if job else []
    objects += [change for change in plan.changes if change["kind"] != "ControllerRevision"]
    pods = plan.running.pods if plan.running else None
    if pods and pods.worker_template:
        objects += shard_workers.build_worker_group(observed, _HEAD_POD, pods.worker_template, pods.workers)
    return objects


def _as_stored(resource: ModelServer, namespace: str | None) -> Object:
    """Return the resource as the API server would return it just after its creation."""
    manifest = resource.as_given()
    manifest["metadata"] |= {
        "namespace": namespace or resource.metadata.namespace or "default",
        "uid": _ZERO_UID,
        "generation": 1,
    }
    manifest.pop("status", None)
    return manifest


def _default_settings(registry: str) -> Settings:
    return Settings.model_validate(
        {
            "servingImage": f"{registry}/modelserver-serving:{__version__}",
            "servingCudaImage": f"{registry}/modelserver-serving-cuda:{__version__}",
        }
    )


def _claims_before_first_reconcile(resource: ModelServer) -> dict[str, Object | None]:
    """Return the model's claims by name. The user's claims exist, and the one that the operator creates does not."""
    name = resource.metadata.name
    spec = resource.spec
    operators_claim = volumes.cache_claim_name(name, spec) if spec.storage and spec.storage.size else None
    claims: dict[str, Object | None] = {}
    for claim_name in volumes.claim_names(name, spec) + volumes.adapter_claim_names(name, spec):
        claims[claim_name] = None if claim_name == operators_claim else _USERS_CLAIM
    return claims
