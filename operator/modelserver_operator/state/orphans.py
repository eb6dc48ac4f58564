"""Finds the objects that a deleted ModelServer of the same name has left behind, as `--cascade=orphan` does."""

import contextlib

from modelserver_operator.state.objects import OWNER_ANNOTATION, Object, annotation, is_deleting, manifest_of
from modelserver_operator.state.observed import Observed

_MAX_UID_LENGTH = 64


def orphans_of(observed: Observed, own_claim: str | None) -> list[Object]:
    """Return the objects that the operator made for this name and that have no owner, the revisions first.

    `own_claim` is the claim that the spec asks the operator for. One that it only names must outlive the model.
    """
    candidates = [
        *observed.revisions,
        observed.deployment,
        observed.service,
        observed.canary_deployment,
        observed.canary_service,
        observed.disruption_budget,
        observed.wake_slice,
        observed.network_policy,
        observed.adapter_list,
        observed.inference_pool,
        *observed.jobs,
        observed.claims.get(own_claim or ""),
    ]
    return [item for item in candidates if item and _is_orphan(item, observed.key.name)]


def former_identity(observed: Observed) -> str | None:
    """Return the uid that the model's pods were made for, if that is not the ModelServer's own.

    The uid is part of the pod template, so building the template with the new one would replace every pod.
    """
    for revision in observed.owned(observed.revisions):
        # A tenant may write a ControllerRevision of any shape.
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            uid = str(manifest_of(revision["data"]["pods"]["template"])["metadata"]["uid"])[:_MAX_UID_LENGTH]
            return None if uid == observed.resource["metadata"]["uid"] else uid
    return None


def _is_orphan(item: Object, name: str) -> bool:
    has_owner = bool(item["metadata"].get("ownerReferences"))
    return annotation(item, OWNER_ANNOTATION) == name and not has_owner and not is_deleting(item)
