"""The operator's process: win the leader election, then reconcile until told to stop or the lease is lost."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import NoReturn

import aiohttp
import prometheus_client
from aiohttp import web

from modelserver_core.kube.cache import InformerCache
from modelserver_core.kube.client import API_ERRORS, KubeClient
from modelserver_core.kube.informer import Informer
from modelserver_core.kube.peer_secret import SECRET_NAME, ensure_peer_secret
from modelserver_core.process.startup import start_probe_server, start_program
from modelserver_operator import metrics
from modelserver_operator.autoscaling.autoscaler import Autoscaler
from modelserver_operator.kube import watches
from modelserver_operator.kube.check_runner import CheckRunner
from modelserver_operator.kube.cluster import Cluster
from modelserver_operator.kube.leader_election import LeaderElector
from modelserver_operator.kube.resolve_slots import ResolveSlots
from modelserver_operator.kube.work_queue import WorkQueue
from modelserver_operator.reconcile import Reconciler
from modelserver_operator.rollout.revisions import upgrades_in_progress
from modelserver_operator.settings import SETTINGS_VARIABLE, Settings

log = logging.getLogger(__name__)

_QUEUE_CONSUMERS = 8
_PROBE_PORT = 8080
_RETRY_SECONDS = 2
_GATEWAY_POLL_SECONDS = 0.2


def run_operator() -> None:
    asyncio.run(_run(start_program(Settings, SETTINGS_VARIABLE)))


async def _run(settings: Settings) -> NoReturn:
    client = KubeClient.in_cluster()
    queue = WorkQueue()
    cache = watches.make_cache(queue.add)
    informer = Informer(client, cache, watches.SELECTORS, settings.watch_namespaces)
    elector = LeaderElector(client, settings.namespace, socket.gethostname())
    is_working = asyncio.Event()
    await _serve_probes(informer, is_ready=lambda: is_working.is_set() or elector.has_seen_live_leader)
    stopping = asyncio.create_task(_wait_for_stop_signal())

    acquiring = asyncio.create_task(elector.acquire())
    await asyncio.wait([acquiring, stopping], return_when=asyncio.FIRST_COMPLETED)
    if stopping.done():
        acquiring.cancel()
        # The lease may have been acquired at this very moment.
        await _release_and_exit(elector, 0)
    acquiring.result()

    log.info("This replica won the leader election")
    metrics.IS_LEADER.set(1)
    prometheus_client.REGISTRY.register(metrics.ModelCollector(cache))
    renewing = asyncio.create_task(elector.renew_until_lost())
    leading = asyncio.create_task(_lead(client, cache, informer, queue, settings, is_working))
    await asyncio.wait([renewing, leading, stopping], return_when=asyncio.FIRST_COMPLETED)
    if renewing.done():
        log.error("This replica lost the leader election's lease, and exits")
        # No clean-up, which could still write after another replica has taken over.
        os._exit(1)
    renewing.cancel()
    if leading.done():
        log.error("The operator failed", exc_info=leading.exception())
        await _release_and_exit(elector, 1)
    leading.cancel()
    await asyncio.wait([leading])
    await _release_and_exit(elector, 0)


async def _lead(
    client: KubeClient,
    cache: InformerCache,
    informer: Informer,
    queue: WorkQueue,
    settings: Settings,
    is_working: asyncio.Event,
) -> None:
    """Do the leader's work until cancelled. Sets `is_working` once a request would wake a sleeping model."""
    async with asyncio.TaskGroup() as group:
        group.create_task(informer.run())
        # No plan may rest on a partial cache. This also waits for Helm's CRD and roles to take effect.
        await informer.has_synced.wait()
        settings = settings.model_copy(update={"peer_secret": await _peer_secret(client, settings.namespace)})
        settings = await _with_platform(client, settings)
        autoscaler = Autoscaler(client, cache, settings, queue.add)
        await autoscaler.refresh_gateways()
        upgrading = upgrades_in_progress(cache.all("ControllerRevision"))
        checks = CheckRunner(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)), queue.add)
        reconciler = Reconciler(
            Cluster(client, cache), autoscaler, checks, ResolveSlots(queue.add), settings, upgrading
        )
        group.create_task(autoscaler.run())
        for _ in range(_QUEUE_CONSUMERS):
            group.create_task(queue.consume(reconciler.reconcile))
        while settings.waits_for_gateway and not autoscaler.reaches_gateway:  # noqa: ASYNC110
            await asyncio.sleep(_GATEWAY_POLL_SECONDS)
        is_working.set()


async def _with_platform(client: KubeClient, settings: Settings) -> Settings:
    """Recognize the platforms whose admission rules call for other pods, by the APIs that only they have."""
    groups = {group["name"] for group in (await client.request("GET", "/apis"))["groups"]}
    is_openshift = "security.openshift.io" in groups if settings.is_openshift is None else settings.is_openshift
    return settings.model_copy(update={"is_openshift": is_openshift, "is_autopilot": "auto.gke.io" in groups})


async def _peer_secret(client: KubeClient, namespace: str) -> bytes:
    """Read or create the peer secret. Retries, since the chart's role for it may not be in effect yet."""
    while True:
        try:
            return await ensure_peer_secret(client, namespace)
        except API_ERRORS as error:
            log.warning("Cannot read or create the Secret %s: %r", SECRET_NAME, error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _serve_probes(informer: Informer, is_ready: Callable[[], bool]) -> None:
    """Serve the metrics and the probes. Liveness fails while one of the informer's watches is dead."""

    async def livez(_: web.Request) -> web.Response:
        dead_kinds = sorted({watch.kind for watch in informer.dead_watches})
        return web.json_response({"deadWatches": dead_kinds}, status=503 if dead_kinds else 200)

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(status=200 if is_ready() else 503)

    await start_probe_server(_PROBE_PORT, {"/livez": livez, "/readyz": readyz})


async def _wait_for_stop_signal() -> None:
    received = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, received.set)
    await received.wait()


async def _release_and_exit(elector: LeaderElector, exit_code: int) -> NoReturn:
    await elector.release()
    os._exit(exit_code)
