"""Chooses the store that a spec asks for."""

from pathlib import Path

from modelserver_core.spec.responses import Responses
from modelserver_serving.response_store.memory import MemoryStore
from modelserver_serving.response_store.store import ResponseStore, StoreUnavailableError
from modelserver_serving.secret_files import SecretError, read_secret


def open_store(spec: Responses, model_id: str, secrets: Path | None) -> ResponseStore:
    """Return the store. It connects at first use, so a database that is down does not keep the model from serving."""
    redis = spec.redis
    if redis is None:
        return MemoryStore(spec.max_bytes, spec.ttl_seconds)

    # Imported late, so that other models do not wait for the client library.
    from modelserver_serving.response_store.redis_store import RedisStore

    def read_password() -> str:
        try:
            return read_secret(redis.secret_ref, secrets)
        except SecretError as error:
            raise StoreUnavailableError(str(error)) from None

    return RedisStore(redis, read_password, model_id, spec.max_bytes, spec.ttl_seconds)
