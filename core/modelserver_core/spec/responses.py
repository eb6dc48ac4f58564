"""The part of the spec that says where the Responses API keeps its responses."""

from pydantic import Field

from modelserver_core.spec.backends import KeyRef
from modelserver_core.spec.quantity import Quantity, parse_quantity
from modelserver_core.spec.schema import Schema

_DEFAULT_SIZE_IN_MEMORY = "32Mi"


class RedisStoreSpec(Schema):
    """A Redis or Valkey database."""

    url: str = Field(
        max_length=2048, pattern=r"^rediss?://([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?(/[0-9]*)?$"
    )
    """The database's address, such as `redis://valkey:6379/0`, or `rediss://` for TLS. It must hold no password."""
    username: str | None = Field(default=None, min_length=1, max_length=253)
    """The user that the password belongs to. Default: the database's default user."""
    secret_ref: KeyRef | None = None
    """A Secret with the password."""


class Responses(Schema):
    """Where the Responses API keeps responses, for `previous_response_id` and item references."""

    redis: RedisStoreSpec | None = None
    """A database that all replicas share. Default: each replica keeps its own responses in memory until it stops."""
    max_size: Quantity | None = None
    """The most that the stored responses may take, compressed. 0 stores none. Default: 32Mi, or 1Gi with `redis`."""
    ttl_seconds: int = Field(default=30 * 86400, ge=1, le=2**31 - 1)
    """How long a response is kept after its last use. Default: 2592000, which is 30 days."""

    @property
    def max_bytes(self) -> int:
        default = "1Gi" if self.redis else _DEFAULT_SIZE_IN_MEMORY
        return int(parse_quantity(default if self.max_size is None else self.max_size))

    @property
    def memory_bytes(self) -> int:
        """What the store takes of a replica's memory."""
        return 0 if self.redis else self.max_bytes

    @property
    def extra_memory_bytes(self) -> int:
        """The part of that beyond the default size, which does not fit into the headroom of a memory limit."""
        return max(0, self.memory_bytes - int(parse_quantity(_DEFAULT_SIZE_IN_MEMORY)))
