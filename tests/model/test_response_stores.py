"""What every store of responses promises, in memory and in a real Valkey."""

import asyncio
import contextlib

import pytest

from modelserver_core.spec.responses import Responses
from modelserver_serving.response_store.open_store import open_store
from modelserver_serving.response_store.store import Record, StoreUnavailableError
from tests.support.valkey import PASSWORD, valkey

RECORD = Record(b"\x00response", b"\xffinput")


@pytest.fixture
def secrets(tmp_path):
    (tmp_path / "database").write_text(PASSWORD + "\n")
    return tmp_path


def shared_store(url, secrets, model_id="ns/model", **fields):
    spec = Responses.model_validate({"redis": {"url": url, "secretRef": {"name": "database"}}, **fields})
    return open_store(spec, model_id, secrets)


@pytest.fixture(params=["memory", pytest.param("valkey", marks=pytest.mark.slow)])
def new_store(request, secrets):
    if request.param == "memory":
        yield lambda **fields: open_store(Responses.model_validate(fields), "ns/model", None)
        return
    with valkey() as (url, _):
        yield lambda **fields: shared_store(url, secrets, **fields)


async def held(store, owner, ids):
    return [name for name in ids if await store.get(owner, name, "response")]


async def test_only_its_owner_reads_or_deletes_a_record(new_store):
    store = new_store()
    await store.put("a", "1", RECORD)
    for other in ("b", ""):
        assert await store.get(other, "1", "response") is None
        assert not await store.delete(other, "1")
    assert Record(await store.get("a", "1", "response"), await store.get("a", "1", "input")) == RECORD
    assert await store.delete("a", "1")
    assert await store.get("a", "1", "input") is None


async def test_full_store_drops_the_least_recently_used_record_of_the_largest_owner(new_store):
    store = new_store(maxSize=4 * RECORD.size)
    await store.put("quiet", "q", RECORD)
    for name in "123":
        await store.put("busy", name, RECORD)
    await store.get("busy", "1", "input")
    await store.put("busy", "4", RECORD)
    await store.put("busy", "4", RECORD)
    assert await held(store, "busy", "1234") == ["1", "3", "4"]
    for name in range(50):
        await store.put("busy", str(name), RECORD)
    assert await held(store, "quiet", "q") == ["q"]


async def test_expired_record_is_gone_and_takes_no_room(new_store):
    store = new_store(maxSize=3 * RECORD.size, ttlSeconds=2)
    await store.put("a", "old", RECORD)
    await store.put("b", "1", RECORD)
    for _ in range(11):
        await asyncio.sleep(0.2)
        assert await held(store, "b", "1") == ["1"]
    for name in "23":
        await store.put("b", name, RECORD)
    assert await held(store, "a", ["old"]) == []
    assert await held(store, "b", "123") == ["1", "2", "3"]


@pytest.mark.slow
async def test_replicas_share_one_bound_and_models_share_nothing(secrets):
    with valkey() as (url, client):
        replicas = [shared_store(url, secrets, maxSize=10 * RECORD.size) for _ in range(2)]
        ids = [str(number) for number in range(100)]
        await asyncio.gather(*(replicas[int(name) % 2].put("a", name, RECORD) for name in ids))
        assert len(await held(replicas[0], "a", ids)) == len(client.keys("*:response:*")) == 10
        assert await held(shared_store(url, secrets, "ns/other"), "a", ids) == []
        assert all(client.ttl(key) > 0 for key in client.scan_iter())


@pytest.mark.slow
async def test_store_survives_a_restart_of_its_database_and_a_new_password_file(secrets):
    with contextlib.ExitStack() as first:
        url, _ = first.enter_context(valkey())
        store = shared_store(url, secrets)
        await store.put("a", "1", RECORD)
    with pytest.raises(StoreUnavailableError, match="ConnectionError"):
        await store.put("a", "2", RECORD)
    with valkey(int(url.rpartition(":")[2])):
        (secrets / "database").write_text("wrong-password")
        with pytest.raises(StoreUnavailableError, match="Authentication") as caught:
            await store.put("a", "2", RECORD)
        assert "wrong-password" not in str(caught.value)
        (secrets / "database").write_text(PASSWORD)
        await store.put("a", "2", RECORD)
        assert await held(store, "a", "12") == ["2"]
