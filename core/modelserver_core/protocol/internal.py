"""What a model's pods, the gateway and the operator say to each other. None of it is offered to clients.

Programs of different releases meet during an upgrade, so every header, path and JSON key here must keep its spelling.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal, NamedTuple, cast

from pydantic import BaseModel, ConfigDict, Field

from modelserver_core.protocol.description import Description
from modelserver_core.protocol.errors import RequestError

HEADER_PREFIX: Final = "x-modelserver-"
TOKEN_HEADER: Final = f"{HEADER_PREFIX}peer"
"""On a request: the model's peer token. It lets the sender read a pod's load, and get a stream with checkpoints."""
CREDENTIAL_HEADER: Final = f"{HEADER_PREFIX}credential"
"""On a request: the proof from `credentials.py`. Resuming a stream and naming a caller take it."""
CALLER_HEADER: Final = f"{HEADER_PREFIX}caller"
"""On a request with a credential: `Caller.id`."""
PRIORITY_HEADER: Final = f"{HEADER_PREFIX}priority"
"""On a request with a credential: `Caller.priority`."""
CACHE_SCOPE_HEADER: Final = f"{HEADER_PREFIX}cache-scope"
"""On a request: `Caller.cache_scope`. It needs no credential, since it cannot be guessed and only narrows a scope."""
ADAPTER_HEADER: Final = f"{HEADER_PREFIX}adapter"
"""On a request whose `model` is one of `spec.adapters`: that name, which the pod may not have heard of yet."""
RESUME_HEADER: Final = f"{HEADER_PREFIX}resume"
"""On a request: the length of the resume envelope that comes before its JSON body."""
PREFIX_HEADER: Final = f"{HEADER_PREFIX}prefix"
"""On a request: its prompt's block hashes, which the pod repeats to every gateway."""
REQUEST_ID_HEADER: Final = f"{HEADER_PREFIX}request-id"
"""On a request with a credential: the id that the gateway has given it."""
USED_TOKENS_HEADER: Final = f"{HEADER_PREFIX}tokens"
"""On an unstreamed response: the number of prompt and completion tokens."""
RESUMABLE_HEADER: Final = f"{HEADER_PREFIX}trail"
"""On a stream that carries checkpoints."""
RETRY_HEADER: Final = f"{HEADER_PREFIX}retry"
"""On an error that another replica might not give."""
NOT_STORED_HEADER: Final = f"{HEADER_PREFIX}not-stored"
"""On an error about a stored response that another replica may have."""

LOAD_PATH: Final = "/internal/load"
"""On a pod: its `Load`."""
GENERATE_PATH: Final = "/internal/generate"
"""On a pod: answers one WebSocket message as server-sent events, so that it fails over like any stream."""
ENGINE_PATH: Final = "/internal/engine"
"""On a pod: the liveness probe of a sidecar's engine."""
WAITING_REQUESTS_PATH: Final = "/held"
"""On a gateway's control port: an endless stream of `WaitingRequests`, one a line."""
WORKER_QUERY: Final = b"?"
"""Asks a shard worker's RPC proxy for its memory and its work. No RPC command begins with this byte."""

FIRST_TOKEN_SECONDS: Final = tuple(0.01 * 1.25**index for index in range(48))
"""The upper bounds of the buckets in `Load.first_token_counts`, from 10 ms to six minutes."""

ENVELOPE_VERSION: Final = 1
MAX_ENVELOPE_BYTES: Final = 16 * 2**20
OTHER_REVISION: Final = 409
"""The status with which a pod rejects a resume envelope that another revision began."""

CheckpointKind = Literal["open", "frame", "ping", "end"]
Count = Annotated[int, Field(ge=0, le=2**53)]


def identity_of(resource: Mapping[str, Any]) -> str:
    """Return the uid by which a ModelServer's pods know it: its own, or that of the one whose pods it has adopted."""
    uid: str = (resource.get("status") or {}).get("adoptedFrom") or resource["metadata"]["uid"]
    return uid


def peer_token(uid: str) -> str:
    """Derive a model's peer token from its identity.

    Whoever may read the ModelServer can derive it, so it grants little. The rest takes a credential.
    """
    return hashlib.sha256(f"peer {uid}".encode()).hexdigest()


def url(address: str, port: int) -> str:
    """Return the HTTP URL of an IPv4 or IPv6 address."""
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def resume_forbidden() -> RequestError:
    return RequestError("Only the gateway may resume an answer.", "invalid_envelope", 403)


class Load(BaseModel):
    """A pod's report of its load, which the operator reads for autoscaling and the gateway for load balancing."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    requests: Count
    """The requests that are running or waiting."""
    begun: Count
    """All requests since the pod started, counting only those that passed the key check."""
    slots: Annotated[Count, Field(ge=1)]
    """How many requests it runs at once."""
    cache_tokens: Count = 0
    """The capacity of its KV cache, and what it has parked."""
    prefixes: list[str] = []
    """The block hashes of the recent prompts that the caller has not had yet."""
    prefixes_seen: Count = 0
    """How many prompts it has recorded in all. The caller sends this back as `after`."""
    shards: list[tuple[str, Count, Count]] = Field(default_factory=list, max_length=16)
    """Each shard worker's address, with its first and last layer."""
    upstream_error: str | None = Field(default=None, alias="trouble")
    """Why no upstream can serve."""
    finished: Count = 0
    """The inference requests that have ended since the pod started, less those abandoned, invalid or shed."""
    server_errors: Count = 0
    """Those of them that failed through the server's fault."""
    first_token_counts: list[Count] = Field(default_factory=list, max_length=128)
    """How many first tokens fell into each bucket of FIRST_TOKEN_SECONDS, and last how many beyond. Not cumulative."""
    engine_restarts: Count = 0
    """How often the pod has restarted its engine."""
    description: Description | None = None
    """What the model can do, once it is loaded."""


class WaitingRequests(BaseModel):
    """A gateway's report of its wait queue, from which the operator learns which models to wake."""

    models: dict[str, bool]
    """For each `namespace/name` that requests wait for, whether any of those requests is known to be authorized."""


class Checkpoint(NamedTuple):
    """An SSE comment that comes before each part of a stream, and says what it takes to resume after that part."""

    kind: CheckpointKind
    length: int
    """The bytes in the part."""
    tokens: int
    """The prompt and completion tokens so far."""
    payload: bytes = b""
    """At `open`, the response's identity as JSON. At `frame`, the engine events that led to the part, as JSON items."""

    def __bytes__(self) -> bytes:
        return b":%s %d %d %s\n\n" % (self.kind.encode(), self.length, self.tokens, self.payload)


_CHECKPOINT = re.compile(rb":(open|frame|ping|end) (\d{1,10}) (\d{1,16}) (.*)")


def parse_checkpoint(line: bytes) -> Checkpoint:
    """Parse a checkpoint without its final blank line. Raises ValueError for anything else."""
    match = _CHECKPOINT.fullmatch(line)
    if match is None:
        raise ValueError("not a checkpoint")
    kind, length, tokens, payload = match.groups()
    return Checkpoint(cast(CheckpointKind, kind.decode()), int(length), int(tokens), payload)


def envelope(identity: bytes, engine_events: bytes, frames: int) -> bytes:
    """Return the resume envelope, the JSON that lets another pod go on with a stream.

    `identity` is the payload of the `open` checkpoint. `engine_events` is the payloads of the `frame` checkpoints, each
    followed by a comma. `frames` is how many frames the client has.
    """
    events = engine_events.removesuffix(b",")
    return b'{"version":%d,"opening":%s,"frames":%d,"events":[%s]}' % (ENVELOPE_VERSION, identity, frames, events)
