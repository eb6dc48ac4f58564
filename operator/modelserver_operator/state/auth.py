"""Finds out whether `spec.auth` is in force. Pods enforce it, and those of an older revision do not know of it."""

import contextlib

from modelserver_core.spec.status import Problem
from modelserver_operator.state.objects import Object, manifest_of
from modelserver_operator.state.observed import Observed


def auth_problem(observed: Observed) -> Problem | None:
    """Return a problem if a pod that does not ask for the keys of `spec.auth` runs, or could start."""
    # The stored spec, since the rest of it need not be valid.
    spec = observed.resource["spec"]
    if not spec.get("auth"):
        return None
    pods_and_template = observed.pods_holding_resources
    if observed.deployment and (observed.scaling or spec.get("replicas", 1)):
        pods_and_template.append(observed.deployment["spec"]["template"])
    enforced = [_auth_of(item) for item in pods_and_template]
    if None in enforced:
        effect = "The model is open: pods of an earlier revision answer without an API key."
    elif any(auth != spec["auth"] for auth in enforced):
        effect = "Pods of an earlier revision still accept the keys of the previous Secret."
    else:
        return None
    remedy = "spec.auth holds once they are replaced: see the Progressing condition."
    return Problem.of("AuthNotEnforced", f"{effect} {remedy}")


def _auth_of(pod_or_template: Object) -> Object | None:
    with contextlib.suppress(LookupError, TypeError):
        auth: Object = manifest_of(pod_or_template)["spec"]["auth"]
        return auth
    return None
