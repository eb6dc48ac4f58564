"""Builds the Secret with the token that a model's pods show each other to get the weights.

The operator may create Secrets, but neither read nor change them, so it could not adopt this one. That is why the
model's Service owns it: the Service is adopted, and the Secret stays with it.
"""

from modelserver_core import names
from modelserver_core.protocol.credentials import sibling_token_for
from modelserver_core.protocol.internal import identity_of
from modelserver_operator.manifests.child import build_child, owner_reference
from modelserver_operator.state.hashing import digest
from modelserver_operator.state.objects import Object, key_of

_FIELD = "token"


def build_sibling_secret(resource: Object, service: Object, peer_secret: bytes) -> Object:
    token = sibling_token_for(peer_secret, str(key_of(resource)), identity_of(resource))
    secret = build_child(resource, "v1", "Secret", {"immutable": True}, _secret_name(resource))
    secret["metadata"]["ownerReferences"] = [owner_reference("v1", "Service", service) | {"blockOwnerDeletion": False}]
    return secret | {"stringData": {_FIELD: token}}


def sibling_token_variable(resource: Object) -> Object:
    """Build the variable for the token. It is optional, since a pod without it simply goes to the source."""
    reference = {"name": _secret_name(resource), "key": _FIELD, "optional": True}
    return {"name": names.SIBLING_TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": reference}}


def _secret_name(resource: Object) -> str:
    return f"{names.child_name(resource['metadata']['name'])}-siblings-{digest(identity_of(resource))[:8]}"
