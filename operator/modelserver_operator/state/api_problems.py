"""Explains to the user what Kubernetes has rejected or warned about."""

import re

from modelserver_core.spec.status import Problem
from modelserver_operator.state.objects import Object


def name_conflict(foreign: Object) -> Problem:
    """Return the problem that someone else's object has a name that the ModelServer needs."""
    return Problem.of(
        "NameConflict",
        f"A {foreign['kind']} named {foreign['metadata']['name']} exists and is not this ModelServer's: "
        "delete it, or give the ModelServer another name.",
    )


def rejected_object(kind: str, message: str) -> Problem:
    """Return why the API server rejected an object, given its message."""
    # Drop the pod's name, which differs at each attempt and would change the status each time.
    message = re.sub(r'^.*pods "[^"]*" is forbidden: ', "", message)
    if "quota" in message:
        return Problem.of("QuotaExceeded", f"Raise the namespace's quota, or change spec.resources: {message}")
    if re.search(r"usage per (Container|Pod)|limit to request ratio", message):
        return Problem.of("PodRefused", f"Change spec.resources, or the namespace's LimitRange: {message}")
    if "violates PodSecurity" in message:
        remedy = "Change spec.pod, or the namespace's Pod Security level, from which the node cache needs an exemption"
        return Problem.of("PodSecurityRefused", f"{remedy}: {message}")
    return Problem.of("PodRefused" if kind == "Pod" else "ObjectRefused", f"Kubernetes refuses the {kind}: {message}")


def event_problem(event: Object) -> Problem | None:
    """Return the problem that a warning Event reports, if the user can act on it."""
    reason = event.get("reason")
    message = event.get("message", "")
    if reason == "FailedCreate":
        return rejected_object("Pod", message)
    if reason == "ProvisioningFailed":
        return Problem.of("ClaimPending", f"The claim gets no volume, so check its class and access mode: {message}")
    # "failed to sync" passes by itself: a kubelet that has only just seen a pod often fails its first mount.
    if reason in ("FailedMount", "FailedAttachVolume") and "failed to sync" not in message:
        return Problem.of("VolumeUnavailable", f"A volume cannot be mounted: {message}")
    return None
