"""The store that all replicas share, in Redis or Valkey."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from redis import CredentialProvider, RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from modelserver_core.spec.responses import RedisStoreSpec
from modelserver_serving.response_store.store import Part, Record, StoreUnavailableError

_TIMEOUT_SECONDS = 3
_MAX_CONNECTIONS = 16


class _Credentials(CredentialProvider):
    """Reads the password for each new connection, so that a rotated one is used at once."""

    def __init__(self, username: str | None, read_password: Callable[[], str]) -> None:
        self._username = username
        self._read_password = read_password

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        return (self._username, self._read_password()) if self._username else (self._read_password(),)

    async def get_credentials_async(self) -> tuple[str] | tuple[str, str]:
        return self.get_credentials()


class RedisStore:
    is_shared = True

    def __init__(
        self, spec: RedisStoreSpec, read_password: Callable[[], str], model_id: str, max_bytes: int, ttl_seconds: int
    ) -> None:
        """`read_password` may raise StoreUnavailableError."""
        pool = BlockingConnectionPool.from_url(
            spec.url,
            credential_provider=_Credentials(spec.username, read_password) if spec.secret_ref else None,
            max_connections=_MAX_CONNECTIONS,
            timeout=_TIMEOUT_SECONDS,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            # A connection in the pool may have been closed by a restart of the database.
            retry=Retry(NoBackoff(), retries=1),
        )
        source = files(__package__).joinpath("redis_store.lua").read_text(encoding="utf-8")
        self._script = Redis(connection_pool=pool).register_script(source)
        self._url = spec.url
        self._prefix = f"modelserver:{{{model_id}}}"
        self._max_bytes = max_bytes
        self._ttl_seconds = ttl_seconds

    async def put(self, owner: str, response_id: str, record: Record) -> None:
        await self._run("put", owner, response_id, record.response, record.input, record.size, self._max_bytes)

    async def get(self, owner: str, response_id: str, part: Part) -> bytes | None:
        data: bytes | None = await self._run("get", owner, response_id, part)
        return data

    async def delete(self, owner: str, response_id: str) -> bool:
        return bool(await self._run("delete", owner, response_id))

    async def _run(self, operation: str, owner: str, response_id: str, *others: bytes | str | int) -> Any:
        try:
            return await self._script([self._prefix], [operation, owner, response_id, self._ttl_seconds, *others])
        except RedisError as error:
            # Its own words may quote a command, and with it the password or a prompt.
            raise StoreUnavailableError(f"{self._url} failed with {type(error).__name__}") from None
