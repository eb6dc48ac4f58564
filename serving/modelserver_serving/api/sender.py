"""Works out who sent a request: what the sender has proved, and which `Caller` it is in queues and the prefix cache."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field

from modelserver_core.keys.key_file import KeyEntry
from modelserver_core.protocol import credentials, internal, siblings
from modelserver_core.protocol.caller import ANONYMOUS, Caller
from modelserver_core.protocol.request_ids import is_request_id

_MAX_CALLER_ID_CHARACTERS = 128


@dataclass(frozen=True)
class Sender:
    """What a request's connection and headers say about its sender, as far as it can be trusted."""

    address: str = ""
    is_peer: bool = False
    """Whether it has the peer token or the credential, and so gets load reports and checkpoints."""
    has_credential: bool = False
    """Whether it is known to be the gateway or the operator."""
    named_caller: Caller = ANONYMOUS
    """The caller that the gateway speaks for. Without the credential, only the cache scope is set."""
    key: KeyEntry | None = None
    """The model key that it has shown."""
    request_id: str = ""
    """The id that the gateway has given the request."""
    sibling_token: str = field(default="", repr=False)
    """What it offers as proof that it is another pod of this model. Not checked yet."""

    def caller(self, hash_key: str, cache_salt: str = "") -> Caller:
        """Return the caller of a request with this `cache_salt`.

        Keys and salts are hashed with `hash_key`, so that an upstream which is given the scope cannot test guesses.
        """
        named = self.named_caller
        scope_parts = [named.cache_scope, self.key.cache_owner if self.key else "", cache_salt]
        scope = _keyed_hash(hash_key, scope_parts) if any(scope_parts) else ""
        # A gateway without keys sends no scope, and knows only an address. A model key then says more.
        if named.id and (named.cache_scope or self.key is None):
            return Caller(f"gateway {named.id}", named.priority, scope)
        if self.key:
            return Caller(f"key {_keyed_hash(hash_key, [self.key.key])}", self.key.priority, scope)
        return Caller(f"address {self.address}", 0, scope)

    def owner(self, hash_key: str) -> str:
        """Return a name for the sender's keys. Keys that share a prefix cache still differ, and addresses do not."""
        named = self.named_caller
        parts = [named.cache_scope, named.id if named.cache_scope else "", self.key.key if self.key else ""]
        return _keyed_hash(hash_key, ["owner", *parts]) if any(parts) else ""


def identify(headers: Mapping[str, str], address: str, peer_token: str | None, credential_digest: str) -> Sender:
    """Check a request's peer token and credential, and read what they allow it to say."""
    has_credential = credentials.is_valid(headers.get(internal.CREDENTIAL_HEADER, ""), credential_digest)
    offered_token = headers.get(internal.TOKEN_HEADER, "")
    has_token = peer_token is not None and hmac.compare_digest(peer_token.encode(), offered_token.encode())
    named_caller = Caller(cache_scope=headers.get(internal.CACHE_SCOPE_HEADER, ""))
    if has_credential:
        named_caller = named_caller._replace(
            id=headers.get(internal.CALLER_HEADER, "")[:_MAX_CALLER_ID_CHARACTERS],
            priority=_priority(headers.get(internal.PRIORITY_HEADER, "")),
        )
    request_id = headers.get(internal.REQUEST_ID_HEADER, "")
    return Sender(
        address,
        is_peer=has_token or has_credential,
        has_credential=has_credential,
        named_caller=named_caller,
        request_id=request_id if has_credential and is_request_id(request_id) else "",
        sibling_token=headers.get(siblings.TOKEN_HEADER, ""),
    )


def _priority(header: str) -> int:
    try:
        return int(header)
    except ValueError:
        return 0


def _keyed_hash(hash_key: str, parts: list[str]) -> str:
    # `ascii` quotes each part, so that no two lists give the same text.
    return hmac.digest(hash_key.encode(), ascii(parts).encode(), "sha256").hex()[:32]
