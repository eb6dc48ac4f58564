"""Says who sent a request: to the gateway itself, and to a model's pods, which must not learn who it is.

What pods are told is a keyed hash. It differs from model to model, and cannot be guessed without the peer secret.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass, field

from modelserver_core.protocol.caller import Caller
from modelserver_gateway.auth.key_holders import KeyHolder


@dataclass(frozen=True)
class Client:
    """The sender of a request."""

    address: str
    holder: KeyHolder | None = field(default=None, repr=False)
    """None if the gateway has no keys, and on a wake port."""

    @property
    def identity(self) -> str:
        """What the gateway's shares are counted by. It may hold a key, so it must never leave the process."""
        if self.holder:
            return f"key {self.holder.entry.key}"
        return f"address {self.address}"


def caller_for(peer_secret: bytes, model_id: str, client: Client) -> Caller:
    """Describe a client to one model's pods."""
    caller_id = _keyed_hash(peer_secret, ["caller", model_id, client.identity])
    if client.holder is None:
        return Caller(caller_id)
    entry = client.holder.entry
    return Caller(caller_id, entry.priority, _keyed_hash(peer_secret, ["cache", model_id, entry.cache_owner]))


def routing_scope(
    peer_secret: bytes, caller: Caller, model_keys: Sequence[str], cache_salt: str, adapter: str = ""
) -> str:
    """Return the scope of a request's block hashes, from the same parts of which a pod makes its cache scope.

    It is empty, and shared by all, if there is no key, salt or adapter.
    """
    parts = [caller.cache_scope, cache_salt + adapter, *model_keys]
    return _keyed_hash(peer_secret, ["routing", *parts]) if any(parts) else ""


def _keyed_hash(peer_secret: bytes, parts: Sequence[str]) -> str:
    # `ascii` quotes each part, so that no two lists give the same text.
    return hmac.digest(peer_secret, ascii(parts).encode(), "sha256").hex()[:32]
