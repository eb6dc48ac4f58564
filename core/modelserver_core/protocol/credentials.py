"""How a pod knows that a request comes from the gateway or the operator.

An installation has one random *peer secret*, which only those two can read. They derive a *credential* for each model,
and send it to the model's pods. A pod is given only the credential's digest. So nothing in a ModelServer, a pod or a
revision reveals the credential, and a tenant's pod learns only the one for its own model.
"""

import hashlib
import hmac
import secrets
from typing import Final

DIGEST_VARIABLE: Final = "MODELSERVER_CREDENTIAL_SHA256"
"""The environment variable in which a replica gets the digest."""


def new_peer_secret() -> bytes:
    return secrets.token_bytes(32)


def credential_for(peer_secret: bytes, model_id: str, identity: str) -> str:
    """Derive the credential for the model `namespace/name`, given its `internal.identity_of`.

    A tenant can choose an identity by making up orphans. With `model_id`, that gains no other model's credential.
    """
    return hmac.new(peer_secret, f"credential {model_id} {identity}".encode(), "sha256").hexdigest()


def sibling_token_for(peer_secret: bytes, model_id: str, identity: str) -> str:
    """Derive the token with which a model's pods ask each other for the weights."""
    return hmac.new(peer_secret, f"siblings {model_id} {identity}".encode(), "sha256").hexdigest()


def digest_of(credential: str) -> str:
    return hashlib.sha256(credential.encode()).hexdigest()


def is_valid(credential: str, digest: str) -> bool:
    """Tell whether a request's credential is the one that a replica expects. With no digest, none is."""
    return hmac.compare_digest(digest_of(credential).encode(), digest.encode())
