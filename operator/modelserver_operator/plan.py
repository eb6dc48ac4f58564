"""Decides, with no I/O, what to write."""

from dataclasses import dataclass, replace

from modelserver_core.quantity import parse_quantity
from modelserver_core.resolution import Resolution
from modelserver_core.resource import Spec
from modelserver_core.status import Failure, Problem, Resolved, Sizing
from modelserver_operator import diagnosis, objects, resolving, storage
from modelserver_operator.allotment import allot
from modelserver_operator.observed import REVISION_ANNOTATION, Object, Observed, annotation, is_owned
from modelserver_operator.pod_template import pod_template
from modelserver_operator.settings import Settings


@dataclass(frozen=True)
class Plan:
    spec: Spec | None = None
    changes: tuple[Object, ...] = ()
    """The objects that differ from what is wanted."""
    removals: tuple[Object, ...] = ()
    obstacle: Problem | None = None
    job: Object | None = None
    """The Job that is awaited, until the model is resolved."""
    resolved: Resolved | None = None
    sizing: Sizing | None = None
    revision: str | None = None
    """That of the pods that are wanted."""


def make_plan(observed: Observed, spec: Spec, settings: Settings) -> Plan:
    resource, claims = observed.resource, dict(observed.claims)
    pairs = [(objects.service(resource, spec), observed.service)]
    name = storage.cache_claim_name(observed.key.name, spec)
    if name and (body := storage.claim_body(spec, settings, claims[name])):
        claim = objects.child(resource, "v1", "PersistentVolumeClaim", {"spec": body}, name)
        pairs.append((claim, claims[name]))
        claims[name] = claim
    for live in (observed.deployment, *(live for _, live in pairs)):
        if live is not None and not is_owned(live, resource):
            message = (
                f"A {live['kind']} named {live['metadata']['name']} exists and is not this ModelServer's: "
                "delete it, or give the ModelServer another name."
            )
            return Plan(spec, obstacle=Problem.of("NameConflict", message))

    plan = Plan(spec, tuple(wanted for wanted, live in pairs if not objects.is_contained(wanted, live)))
    plan, resolution = _resolve(replace(plan, obstacle=storage.obstacle(claims)), observed, spec, settings)
    if resolution and not plan.obstacle:
        try:
            return _deploy(plan, replace(observed, claims=claims), spec, resolution, settings)
        except Failure as failure:
            plan = replace(plan, obstacle=failure.problem)
    # The old pods go on serving meanwhile, in the number that is wanted, unless the Job needs their volume.
    replicas = 0 if resolution is None and storage.model_access(spec, claims) == "pod" else spec.replicas
    if observed.deployment and observed.deployment["spec"]["replicas"] != replicas:
        return replace(plan, changes=(*plan.changes, objects.scale(observed.deployment, replicas)))
    return plan


def _resolve(plan: Plan, observed: Observed, spec: Spec, settings: Settings) -> tuple[Plan, Resolution | None]:
    jobs = observed.own(observed.jobs)
    if resolution := resolving.stored(observed, spec):
        return replace(plan, removals=tuple(jobs), resolved=resolution.resolved), resolution
    if plan.obstacle or not spec.replicas:
        return replace(plan, removals=tuple(jobs)), None
    wanted = resolving.job(observed, spec, settings)
    live = next((job for job in jobs if job["metadata"]["name"] == wanted["metadata"]["name"]), None)
    plan = replace(plan, removals=tuple(job for job in jobs if job is not live))
    if live is None:
        return replace(plan, changes=(*plan.changes, wanted), job=wanted), None
    if resolution := resolving.reported(observed.pods_of(live)):
        # Stored first, and used on the next pass: pods must never run on a result that could still be lost.
        return replace(plan, changes=(*plan.changes, resolving.revision(observed.resource, spec, resolution))), None
    if live.get("status", {}).get("succeeded"):  # Its pod is gone, or left no report that we can read.
        message = "The resolve Job left no report. If spec.pod.image is set, it must be of this release."
        is_due = not observed.pods_of(live)
        obstacle = None if is_due else Problem.of("ContainerFailed", message)
        return replace(plan, removals=(*plan.removals, *[live] * is_due), obstacle=obstacle), None
    return replace(plan, job=live), None


def _deploy(plan: Plan, observed: Observed, spec: Spec, resolution: Resolution, settings: Settings) -> Plan:
    cache = observed.claims.get(storage.cache_claim_name(observed.key.name, spec) or "")
    allotment = allot(spec, resolution, _size(cache) if cache else None, not cache and not settings.node_cache_path)
    access = storage.access(observed.claims)
    template = pod_template(observed.key, spec, resolution.resolved, allotment, access, settings)
    deployment = objects.deployment(observed.resource, spec, template, can_surge=access != "pod")
    revision = annotation(template, REVISION_ANNOTATION)
    # Earlier resolutions stay until their pods are gone, so that undoing a bad edit brings back the same bytes.
    is_rolled_out = {annotation(pod, REVISION_ANNOTATION) for pod in observed.pods} == {revision}
    current = resolving.revision_name(observed.resource, spec)
    outdated = [item for item in observed.own(observed.revisions) if item["metadata"]["name"] != current]
    return replace(
        plan,
        changes=(*plan.changes, *[deployment] * (not objects.is_contained(deployment, observed.deployment))),
        removals=(*plan.removals, *outdated * is_rolled_out, *filter(diagnosis.has_damaged_weights, observed.pods)),
        sizing=allotment.status,
        revision=revision,
    )


def _size(claim: Object) -> float:
    sizes = claim["spec"]["resources"]["requests"], claim.get("status", {}).get("capacity", {})
    return max(parse_quantity(amounts.get("storage", 0)) for amounts in sizes)
