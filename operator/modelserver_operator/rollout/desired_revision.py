"""Builds the revision that a spec asks for, and the hashes that tell an edit of the spec from an upgrade."""

from modelserver_core import names
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.resource import Spec
from modelserver_operator.manifests import resolve_job, shard_workers, volumes
from modelserver_operator.manifests.pod import build_pod_template, spec_for_containers
from modelserver_operator.manifests.resources import compute_resources_within
from modelserver_operator.rollout import remediation
from modelserver_operator.rollout.revisions import History, Revision, RevisionPods, RevisionStatus
from modelserver_operator.settings import Settings
from modelserver_operator.state.claims import access_scope, claim_size
from modelserver_operator.state.hashing import digest
from modelserver_operator.state.objects import annotation
from modelserver_operator.state.observed import Observed


def hash_intent(observed: Observed, spec: Spec) -> str:
    """Hash what the user asks of the pods. Neither the operator's version nor its settings are part of it."""
    resource = observed.resource
    return digest(
        [
            spec_for_containers(spec),
            spec.pod.as_given(),
            volumes.cache_claim_name(resource["metadata"]["name"], spec),
            resolve_job.resolution_name(resource, spec),
            annotation(resource, names.RESTART_ANNOTATION),
            *_adapter_claims(observed, spec),
        ]
    )


def hash_attempt(intent_hash: str, spec: Spec) -> str:
    """Hash everything that the user can change to have a failed rollout tried again."""
    storage = spec.storage.as_given() if spec.storage else None
    return digest([intent_hash, spec.rollout.as_given(), storage])


def build_desired_revision(
    observed: Observed, spec: Spec, resolution: Resolution, settings: Settings, intent_hash: str, history: History
) -> Revision:
    """Build the revision for this spec and these settings. Raises ModelServerError if it is certain to fail."""
    resolution.check_task(spec.task)
    pods = _build_pods(observed, spec, resolution, settings)
    resolution_name = resolve_job.resolution_name(observed.resource, spec)
    if pods.has_computed_memory_limit:
        # The same weights are likely to need the same headroom again.
        same_weights = [revision for revision in history.all if revision.status.resolution_name == resolution_name]
        earlier_raises = max((revision.pods.memory_raises for revision in same_weights), default=0)
        for _ in range(earlier_raises):
            if remediation.may_raise_memory(pods, observed):
                pods = remediation.raise_memory_limit(pods)
    return Revision(pods, RevisionStatus(intent_hash=intent_hash, resolution_name=resolution_name))


def _build_pods(observed: Observed, spec: Spec, resolution: Resolution, settings: Settings) -> RevisionPods:
    cache_claim = observed.claims.get(volumes.cache_claim_name(observed.key.name, spec) or "")
    cache_size = claim_size(cache_claim) if cache_claim else None
    has_ephemeral_cache = not cache_claim and not settings.node_cache_path
    resources = compute_resources_within(observed.namespace_limits, spec, resolution, cache_size, has_ephemeral_cache)
    worker_template = None
    if spec.sharding:
        worker_template = shard_workers.build_worker_template(observed.key, spec, resources, settings)
    resolved = resolution.resolved
    if spec.sidecar:
        resolved = resolved.model_copy(update={"backend": "sidecar"})
    return RevisionPods(
        template=build_pod_template(observed, spec, resolution, resources, settings, _adapter_claims(observed, spec)),
        worker_template=worker_template,
        workers=spec.sharding.workers if spec.sharding else 0,
        resolved=resolved,
        sizing=resources.status,
        has_exclusive_volume=access_scope(observed.claims) == "pod",
        has_computed_memory_limit="memory" in resources.server["limits"] and "memory" not in spec.resources.limits,
    )


def _adapter_claims(observed: Observed, spec: Spec) -> list[str]:
    """Return those that exist. A pod with a missing claim would never start, and only the adapter should fail."""
    return [name for name in volumes.adapter_claim_names(observed.key.name, spec) if observed.claims.get(name)]
