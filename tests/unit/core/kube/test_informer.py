"""The informer with kopf's real list-watch loops, against a fake API server."""

import asyncio
import contextlib
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from modelserver_core.kube.cache import InformerCache
from modelserver_core.kube.informer import DEAD_AFTER_SECONDS, Informer
from modelserver_core.kube.watch_events import ObjectChanged, Watch, WatchRequested
from tests.support.api_server import in_background, make_object, until

SELECTORS = {"ModelServer": "", "Service": "modelserver.dev/name"}


def make_informer(server, namespaces=()):
    cache = InformerCache(lambda old, new: None)
    return Informer(server.client, cache, SELECTORS, namespaces), cache


@contextlib.asynccontextmanager
async def synced_cache(server, namespaces=()):
    informer, cache = make_informer(server, namespaces)
    async with in_background(informer.run()):
        await until(informer.has_synced.is_set)
        yield cache


def service(name, **metadata):
    return make_object("Service", name, **metadata)


def services_in(cache):
    return sorted(item["metadata"]["name"] for item in cache.all("Service"))


async def test_cache_has_every_page_once_synced_and_then_follows_changes(server):
    for name in "abc":
        server.put(service(name))
    async with synced_cache(server) as cache:
        assert services_in(cache) == ["a", "b", "c"]
        server.delete(service("a"))
        server.put(service("d"))
        await until(lambda: services_in(cache) == ["b", "c", "d"])


async def test_it_needs_only_list_and_watch_in_its_namespaces(server):
    # kopf would remove a finalizer that it takes for its own, and fail on this annotation.
    finalizers = ["kopf.zalando.org/KopfFinalizerMarker", "modelserver.dev/unused"]
    annotations = {"kopf.zalando.org/last-handled-configuration": "not JSON"}
    async with synced_cache(server, ["ns"]) as cache:
        server.put(service("elsewhere", namespace="other"))
        server.put(service("a", finalizers=finalizers, annotations=annotations))
        await until(lambda: services_in(cache) == ["a"])
        await until(lambda: ("watch", "modelservers", "ns") in server.requests)
    expected = {(verb, plural, "ns") for verb in ("list", "watch") for plural in ("modelservers", "services")}
    assert set(server.requests) == expected


@pytest.mark.parametrize("status", [401, 403, 404, 429, 503, 400])
async def test_cache_is_kept_through_an_outage_and_catches_up_after_it(server, status):
    server.put(service("deleted"))
    async with synced_cache(server) as cache:
        server.start_outage(status)
        server.delete(service("deleted"))
        server.put(service("added"))
        await until(lambda: server.rejected > 10)
        assert services_in(cache) == ["deleted"]
        server.end_outage()
        await until(lambda: services_in(cache) == ["added"])


async def test_kopf_is_restarted_when_one_watch_fails_and_another_is_open(server):
    async with synced_cache(server) as cache:
        server.failing_plural = "services"
        server.start_outage(400)
        server.put(service("added"))
        await until(lambda: server.rejected > 20)
        server.end_outage()
        await until(lambda: services_in(cache) == ["added"])


async def test_cache_goes_back_with_an_etcd_that_was_restored_from_a_backup(server):
    server.put(service("a", generation=2))
    async with synced_cache(server) as cache:
        await until(lambda: ("watch", "services", "") in server.requests)
        server.start_outage()
        await until(lambda: server.rejected > 10)
        server.version = 50
        server.put(service("a", generation=1))
        server.end_outage()
        await until(lambda: cache.get("Service", "ns", "a")["metadata"]["generation"] == 1)


async def test_rotated_token_is_used(server):
    async with synced_cache(server) as cache:
        server.token = server.configuration.api_key["BearerToken"] = "Bearer second"
        server.end_watches()
        server.put(service("a"))
        await until(lambda: services_in(cache) == ["a"])


async def test_it_waits_for_a_crd_that_is_not_served_yet(server):
    server.missing_groups.add("modelserver.dev")
    informer, _ = make_informer(server)
    async with in_background(informer.run()):
        await until(lambda: server.rejected > 2)
        assert not informer.has_synced.is_set()
        server.missing_groups.clear()
        await until(informer.has_synced.is_set)


async def test_it_leaves_signals_and_other_tasks_to_the_program(server):
    handler = signal.getsignal(signal.SIGTERM)
    async with synced_cache(server):
        other_task = asyncio.create_task(asyncio.Event().wait())
        assert signal.getsignal(signal.SIGTERM) is handler
    await until(lambda: "kopf" not in [thread.name for thread in threading.enumerate()])
    assert not other_task.done()
    other_task.cancel()


async def test_watch_that_is_renewed_lists_nothing_again(server):
    async with synced_cache(server):
        for renewals in range(1, 4):
            await until(lambda count=renewals: server.requests.count(("watch", "services", "")) >= count)
            server.end_watches()
    assert server.requests.count(("list", "services", "")) == 1


async def test_watch_is_dead_while_it_neither_delivers_nor_is_renewed(server, monkeypatch):
    informer, _ = make_informer(server)
    quiet, renewed = Watch("Service", ""), Watch("ModelServer", "")
    now = time.monotonic()
    informer.handle(WatchRequested(quiet))
    informer.handle(WatchRequested(renewed))
    assert not informer.dead_watches

    later = SimpleNamespace(monotonic=lambda: now + 2 * DEAD_AFTER_SECONDS)
    monkeypatch.setattr("modelserver_core.kube.informer.time", later)
    informer.handle(WatchRequested(renewed))
    assert informer.dead_watches == {quiet}
    informer.handle(ObjectChanged(quiet, service("a"), is_deleted=False))
    assert not informer.dead_watches
