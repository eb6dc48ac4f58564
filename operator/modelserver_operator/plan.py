"""Decides, with no I/O, what to write."""

from dataclasses import dataclass

from pydantic import ValidationError

from modelserver_core.manifest import describe
from modelserver_core.resource import Spec
from modelserver_core.status import Problem
from modelserver_operator import objects
from modelserver_operator.observed import REVISION_ANNOTATION, Object, Observed, annotation, is_owned
from modelserver_operator.settings import Settings


@dataclass(frozen=True)
class Plan:
    spec: Spec | None = None
    revision: str | None = None
    changes: tuple[Object, ...] = ()
    """The objects that differ from what is wanted."""
    obstacle: Problem | None = None


def make_plan(observed: Observed, settings: Settings) -> Plan:
    resource = observed.resource
    try:
        spec = Spec.model_validate(resource["spec"])
    except ValidationError as error:
        return Plan(obstacle=Problem.of("InvalidSpec", describe(error)))

    deployment = objects.deployment(resource, spec, settings)
    revision = annotation(deployment["spec"]["template"], REVISION_ANNOTATION)
    pairs = ((objects.service(resource, spec), observed.service), (deployment, observed.deployment))
    for wanted, live in pairs:
        if live is not None and not is_owned(live, resource):
            message = (
                f"A {wanted['kind']} named {wanted['metadata']['name']} exists and is not this ModelServer's: "
                "delete it, or give the ModelServer another name."
            )
            return Plan(spec, revision, obstacle=Problem.of("NameConflict", message))
    return Plan(spec, revision, tuple(wanted for wanted, live in pairs if not objects.is_contained(wanted, live)))
