"""The gateway under `run`, for several models or replicas. It runs in this process, and each replica in a child."""

import asyncio
import logging
import os
import secrets
import socket
from datetime import UTC, datetime
from typing import Any

import psutil
import uvloop

from modelserver_cli.local.replicas import LocalReplica
from modelserver_cli.local.substitutes import ClusterSubstitutes, namespace_of, requested_replicas
from modelserver_core.process.logs import configure_logging
from modelserver_core.protocol import internal
from modelserver_core.protocol.access import is_loopback
from modelserver_core.protocol.credentials import credential_for
from modelserver_core.spec.resource import ModelServer
from modelserver_gateway.gateway import Gateway
from modelserver_gateway.http.server import Server, stop_event
from modelserver_gateway.routing.catalog import Catalog, ModelFacts
from modelserver_gateway.settings import Settings

log = logging.getLogger(__name__)


def run_gateway_with_replicas(
    resources: list[ModelServer], listener: socket.socket, substitutes: ClusterSubstitutes
) -> None:
    """Serve all `resources` on `listener`, until a signal comes or a replica fails to start."""
    configure_logging()
    uvloop.run(_run(resources, listener, substitutes))


def replica_count(resource: ModelServer) -> int:
    """Return how many replicas to run. A manifest for a cluster may ask for more than one machine can use."""
    if resource.spec.sidecar:
        return 1  # Its engine listens on a fixed port.
    machine_limit = max(2, os.cpu_count() or 1)
    return max(1, min(requested_replicas(resource.spec), machine_limit))


async def _run(resources: list[ModelServer], listener: socket.socket, substitutes: ClusterSubstitutes) -> None:
    host, port = listener.getsockname()[:2]
    url = internal.url(host, port)
    # In the order given: the gateway looks for a name without a namespace in the first one.
    namespaces = list(dict.fromkeys(namespace_of(resource) for resource in resources))
    catalog = Catalog(namespaces)
    gateway = Gateway(catalog, Settings(), is_local=True, loopback_only=is_loopback(host))
    stop = stop_event()
    log.info("Listening on %s, and loading %s", url, ", ".join(resource.metadata.name for resource in resources))

    threads = _threads_per_replica(resources)
    replicas = []
    for resource in resources:
        manifest = _local_manifest(resource, threads, has_api_keys=substitutes.api_keys is not None)
        model = catalog.put(ModelFacts.of(manifest))
        local_resource = ModelServer.model_validate(manifest)
        credential = credential_for(gateway.peer_secret, model.facts.id, model.facts.identity)
        for _ in range(local_resource.spec.replicas):
            replicas.append(LocalReplica(local_resource, model, gateway.session, substitutes.as_flags(), credential))

    drain_seconds = max(resource.spec.rollout.drain_seconds for resource in resources)
    server_task = asyncio.create_task(Server(gateway).run(listener, stop, 0, drain_seconds))
    replica_tasks = [asyncio.create_task(replica.run()) for replica in replicas]
    announcement_task = asyncio.create_task(_announce_when_ready(replicas, catalog, url))
    finished, _ = await asyncio.wait([server_task, *replica_tasks], return_when=asyncio.FIRST_COMPLETED)

    for task in (server_task, announcement_task, *replica_tasks):
        task.cancel()
    await asyncio.gather(*replica_tasks, gateway.close(), return_exceptions=True)
    finished.pop().result()  # Raises the error of a replica that failed to start.


def _threads_per_replica(resources: list[ModelServer]) -> int:
    """Divide the physical cores among all replicas. Threads that outnumber the cores wait at every barrier."""
    cores = psutil.cpu_count(logical=False) or 1
    total_replicas = sum(replica_count(resource) for resource in resources)
    return max(1, cores // total_replicas)


def _local_manifest(resource: ModelServer, default_threads: int, has_api_keys: bool) -> dict[str, Any]:
    """Return the manifest as it runs on this machine, with the metadata that an API server would have added."""
    manifest = resource.as_given()
    manifest["metadata"] = {
        "name": resource.metadata.name,
        "namespace": namespace_of(resource),
        # Never the manifest's own uid, since the peer token is derived from it.
        "uid": secrets.token_hex(16),
        "creationTimestamp": datetime.now(UTC).isoformat(),
    }
    manifest.pop("status", None)
    spec = manifest["spec"]
    spec["engine"] = {"threads": default_threads} | spec.get("engine", {})
    spec["replicas"] = replica_count(resource)
    if has_api_keys:
        # `--api-keys` protects every model, as it does when there is only one.
        spec["auth"] = {"secretRef": {"name": "api-keys"}}
    return manifest


async def _announce_when_ready(replicas: list[LocalReplica], catalog: Catalog, url: str) -> None:
    for replica in replicas:
        await replica.has_been_ready.wait()
    log.info("Serving %s at %s/v1", ", ".join(catalog.models), url)
