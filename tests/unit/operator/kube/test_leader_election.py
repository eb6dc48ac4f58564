import asyncio

import pytest

from modelserver_core.kube.client import ApiError
from modelserver_operator.kube import leader_election
from modelserver_operator.kube.leader_election import LeaderElector
from tests.support.api_server import until


class LeaseStore:
    """Stands in for the client, with one Lease."""

    def __init__(self):
        self.lease = None
        self.is_down = False

    async def get(self, *_):
        if self.is_down:
            raise ApiError(503, "down")
        return self.lease

    async def request(self, method, path, body):
        self.lease = body

    @property
    def holder(self):
        return self.lease["spec"]["holderIdentity"]


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(leader_election, "RETRY_SECONDS", 0.01)
    return LeaseStore()


async def test_standby_takes_over_only_once_the_leader_has_released_the_lease(store):
    leader = LeaderElector(store, "ns", "first")
    await leader.acquire()
    standby = asyncio.create_task(LeaderElector(store, "ns", "second").acquire())
    await asyncio.sleep(0.1)
    assert store.holder == "first"
    await leader.release()
    await asyncio.wait_for(standby, 10)
    assert store.holder == "second"


async def test_standby_takes_over_a_lease_that_is_no_longer_renewed(store, monkeypatch):
    monkeypatch.setattr(leader_election, "LEASE_DURATION_SECONDS", 0.1)
    await LeaderElector(store, "ns", "first").acquire()
    await asyncio.wait_for(LeaderElector(store, "ns", "second").acquire(), 10)
    assert store.holder == "second"


async def test_standby_that_stops_leaves_the_leaders_lease_alone(store):
    await LeaderElector(store, "ns", "first").acquire()
    await LeaderElector(store, "ns", "second").release()
    assert store.holder == "first"


async def test_leader_steps_down_when_it_cannot_renew(store, monkeypatch):
    monkeypatch.setattr(leader_election, "RENEW_DEADLINE_SECONDS", 0.2)
    leader = LeaderElector(store, "ns", "first")
    await leader.acquire()
    store.is_down = True
    await asyncio.wait_for(leader.renew_until_lost(), 10)


async def test_standby_believes_in_a_leader_only_once_that_has_renewed_the_lease(store):
    leader, standby = LeaderElector(store, "ns", "first"), LeaderElector(store, "ns", "second")
    await leader.acquire()
    waiting = asyncio.create_task(standby.acquire())
    await asyncio.sleep(0.1)
    assert not standby.has_seen_live_leader
    await leader.acquire()
    await until(lambda: standby.has_seen_live_leader)
    waiting.cancel()
