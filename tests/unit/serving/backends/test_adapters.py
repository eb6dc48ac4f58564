"""How a replica follows its list of adapters, on an engine that only notes what it is told."""

import asyncio

import pytest

from modelserver_core.protocol.adapters import AdapterList, FetchedAdapter, FetchedAdapters, WantedAdapter
from modelserver_core.protocol.errors import RequestError
from modelserver_core.spec.adapters import Adapter
from modelserver_serving.backends import adapters
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.supervisor import EngineError
from tests.support.gateway import until


class Replica:
    """The engine, and the files that the pod's other container writes."""

    def __init__(self):
        self.restarts = 0
        self.loaded = set()
        self.files = AdapterList(), FetchedAdapters()
        self.reads = 0
        self.served = adapters.ServedAdapters(self._read, {"base"})

    def next_id(self):
        return 1

    async def call(self, command):
        if isinstance(command, m.KeepAdapters):
            self.loaded &= set(command.digests)
        elif command.adapter.digest == "/bad":
            raise EngineError(m.RequestFailed(command.id, "It does not fit.", "WrongBaseModel"))
        else:
            self.loaded.add(command.adapter.digest)

    def _read(self):
        self.reads += 1
        return self.files

    async def edit(self, **sources):
        """List these adapters, and wait for the replica to act. The source /slow is never fetched."""
        wanted = [WantedAdapter.of(Adapter(name=name, model=source)) for name, source in sources.items()]
        fetched = [FetchedAdapter(id=each.id, path=each.model, digest=each.model) for each in wanted]
        self.files = (
            AdapterList(adapters=wanted),
            FetchedAdapters(adapters=[each for each in fetched if each.path != "/slow"]),
        )
        enough = self.reads + len(sources) + 3
        await until(lambda: self.reads >= enough)

    def serving(self):
        return {name: self.served.find(name).path for name in self.served.names}

    def states(self):
        return [progress.state for progress in self.served.report().adapters]


@pytest.fixture
async def replica(monkeypatch):
    monkeypatch.setattr(adapters, "_POLL_SECONDS", 0.001)
    replica = Replica()
    following = asyncio.create_task(replica.served.follow(replica))
    yield replica
    assert not following.done()
    following.cancel()


async def test_old_version_serves_until_a_new_one_has_loaded_and_is_then_freed(replica):
    await replica.edit(a="/one", b="/other")
    for source, state in (("/slow", "Loading"), ("/bad", "Failed")):
        await replica.edit(a=source, b="/other")
        assert (replica.serving(), replica.states()) == ({"a": "/one", "b": "/other"}, [state, "Ready"])
    await replica.edit(a="/two", b="/other")
    assert (replica.serving()["a"], replica.loaded) == ("/two", {"/two", "/other"})


async def test_removed_adapter_is_freed_and_not_answered_by_the_base(replica):
    await replica.edit(a="/one")
    await replica.edit()
    assert replica.loaded == set()
    with pytest.raises(RequestError, match="has been removed"):
        await replica.served.wait_for("a", is_adapter=False)
    await replica.edit(a="/one")
    assert replica.serving() == {"a": "/one"}


async def test_request_from_the_gateway_waits_for_an_adapter_of_which_the_pod_has_not_heard(replica):
    request = asyncio.create_task(replica.served.wait_for("a", is_adapter=True))
    await replica.edit(a="/slow")
    assert not request.done()
    await replica.edit(a="/one")
    await request


async def test_new_engine_gets_the_adapters_again(replica):
    await replica.edit(a="/one")
    replica.loaded, replica.restarts = set(), 1
    await until(lambda: replica.loaded == {"/one"})


async def test_adapter_cannot_take_the_models_own_name(replica):
    await replica.edit(base="/one")
    assert (replica.serving(), replica.served.report().adapters[0].problem.reason) == ({}, "NameInUse")
