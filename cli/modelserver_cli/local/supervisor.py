"""Keeps all models under `run` in line with their manifests, and shares the memory among them."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NoReturn

from modelserver_cli.local.deployment import Deployment
from modelserver_cli.local.first_server import FirstServer
from modelserver_cli.local.node import Node
from modelserver_cli.local.room import Room, make_room
from modelserver_cli.local.substitutes import id_of, namespace_of
from modelserver_core.spec.resource import ModelServer

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5


class Supervisor:
    def __init__(self, node: Node, resources: Sequence[ModelServer]) -> None:
        self._node = node
        self._set_namespaces(resources)
        self.deployments = {id_of(resource): Deployment(node, resource) for resource in resources}
        self._removed: list[Deployment] = []
        """Those that still finish their answers."""
        self.first_server: FirstServer | None = None

    @property
    def is_settled(self) -> bool:
        return all(deployment.is_settled for deployment in self.deployments.values())

    def problems(self) -> dict[str, str]:
        """Return why each failed model has failed, by the name under which it is listed."""
        catalog = self._node.gateway.catalog
        return {catalog.short_name(key): model.problem for key, model in catalog.models.items() if model.problem}

    def apply(self, resources: Sequence[ModelServer], may_fall_back: bool = False) -> None:
        """Add, change and remove models, so that they become `resources`."""
        wanted = {id_of(resource): resource for resource in resources}
        catalog = self._node.gateway.catalog
        listed_before = {*catalog.names, *map(catalog.short_name, catalog.names)}
        for key in self.deployments.keys() - wanted.keys():
            log.info("Removing %s, once its open answers are done", key)
            self._removed.append(self.deployments.pop(key))
            self._removed[-1].remove()
        self._set_namespaces(resources)
        for key, resource in wanted.items():
            if key in self.deployments:
                self.deployments[key].apply(resource, may_fall_back)
            else:
                log.info("Adding %s", key)
                self.deployments[key] = Deployment(self._node, resource)
        catalog.removed_names = {name for name in catalog.removed_names | listed_before if not catalog.find(name)}
        self._node.changed.set()

    async def run(self) -> NoReturn:
        """Reconcile whenever a process or the wait queue has changed, and now and then to notice idle models."""
        while True:
            events = [self._node.changed, self._node.gateway.wait_queue.changed]
            self._node.changed.clear()
            self._reconcile()
            waits = [asyncio.create_task(event.wait()) for event in events]
            try:
                await asyncio.wait(waits, timeout=_TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()

    def _reconcile(self) -> None:
        self._removed = [deployment for deployment in self._removed if deployment.processes()]
        # Of the models that wait for memory, the one that has gone longest without a turn gets it first.
        for deployment in sorted(self.deployments.values(), key=lambda deployment: deployment.last_used_at):
            deployment.reconcile(time.monotonic(), self._find_room)
        if self._is_time_for_a_standby():
            self._node.replica_processes.keep_one_on_standby()

    def _is_time_for_a_standby(self) -> bool:
        """Its imports take a core for a second, so they wait until no replica loads or answers."""
        deployments = self.deployments.values()
        replicas = [replica for deployment in deployments for replica, _ in deployment.processes()]
        is_busy = any(replica.usage.in_flight or replica.has_just_woken(time.monotonic()) for replica in replicas)
        return not is_busy and any(deployment.state == "sleeping" for deployment in deployments)

    def _find_room(self, asking: Deployment, needed: int) -> Room:
        """Tell whether a replica fits. If it does not, put other models to sleep."""
        if self.first_server and self._must_stop_first(self.first_server, asking, needed):
            self.first_server.replaced.set()
            return Room.COMING
        now = time.monotonic()
        processes = [item for each in (*self.deployments.values(), *self._removed) for item in each.processes()]
        if not processes:
            return Room.FREE
        taken = sum(memory for _, memory in processes)
        draining = sum(memory for replica, memory in processes if replica.is_retired)
        sleepers = [each.as_sleeper(now) for each in self.deployments.values() if each is not asking]
        shortfall = taken + needed - self._node.memory_for_replicas()
        room, chosen = make_room(shortfall, draining, list(filter(None, sleepers)))
        for key in chosen:
            log.info("%s goes to sleep, to make room for %s", key, asking.id)
            self.deployments[key].sleep(now)
        return room

    def _must_stop_first(self, server: FirstServer, asking: Deployment, needed: int) -> bool:
        """The first server was never measured, so it is taken to be as large as its successor."""
        if server.ended.done() or asking.id != id_of(server.resource):
            return False
        return asking.must_recreate(lacks_room=lambda: 2 * needed > self._node.memory_for_replicas())

    def _set_namespaces(self, resources: Sequence[ModelServer]) -> None:
        # In the order given: the gateway looks for a name without a namespace in the first one.
        self._node.gateway.catalog.set_namespaces(list(dict.fromkeys(map(namespace_of, resources))))
