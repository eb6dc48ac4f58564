"""kopf watches; every event only puts a key on the queue. So kopf adds no finalizer and stores nothing."""

import asyncio
import logging
import os
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import kopf
from kubernetes.aio import client, config
from pydantic import ValidationError

from modelserver_core import names
from modelserver_core.manifest import describe
from modelserver_core.status import Failure
from modelserver_operator.cluster import Cluster
from modelserver_operator.observed import OWNER_ANNOTATION, Key
from modelserver_operator.reconcile import reconcile
from modelserver_operator.settings import SETTINGS_VARIABLE, Settings
from modelserver_operator.work_queue import WorkQueue

log = logging.getLogger(__name__)

_WORKERS = 8
_CHILDREN = (("apps", "v1", "deployments"), ("batch", "v1", "jobs"), ("", "v1", "services"), ("", "v1", "pods"))
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def run_operator() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    logging.getLogger("aiohttp.access").setLevel(logging.WARNING)
    try:
        settings = Settings.model_validate_json(os.environ.get(SETTINGS_VARIABLE, "{}"))
    except ValidationError as error:
        raise Failure("InvalidSettings", f"The chart's values are not valid: {describe(error)}") from None
    asyncio.run(_run(settings))


async def _run(settings: Settings) -> None:
    configuration = client.Configuration()
    config.load_incluster_config(client_configuration=configuration)
    async with client.ApiClient(configuration) as api:
        cluster, queue = Cluster(api), WorkQueue()
        # kopf looks for the kind once, and would idle for ever if Helm's CRD were not served yet.
        while not await cluster.knows_our_kind():  # noqa: ASYNC110
            await asyncio.sleep(1)
        workers = [
            asyncio.create_task(queue.work(lambda key: reconcile(key, cluster, settings))) for _ in range(_WORKERS)
        ]
        await kopf.operator(
            registry=_registry(queue, configuration.host),
            settings=_kopf_settings(),
            standalone=True,
            clusterwide=True,
            # kopf's own guess fails under a UID that has no name.
            identity=socket.gethostname(),  # type: ignore[arg-type]
            liveness_endpoint="http://0.0.0.0:8080/livez",
        )
        for worker in workers:
            worker.cancel()


def _registry(queue: WorkQueue, server: str) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        await asyncio.sleep(0.1)  # Bounds the rate of retries with credentials that stay bad.
        # With an expiry kopf reads the rotated token in time, and a passing 401 does not end it.
        expiration = datetime.now(UTC) + timedelta(minutes=30)
        token = (_ACCOUNT / "token").read_text(encoding="utf-8").strip()
        return kopf.ConnectionInfo(server=server, ca_path=_ACCOUNT / "ca.crt", token=token, expiration=expiration)

    @kopf.on.event(names.GROUP, names.VERSION, names.PLURAL, registry=registry)
    async def resource_changed(meta: kopf.Meta, **_: Any) -> None:
        queue.add(Key(meta["namespace"], meta["name"]))

    async def child_changed(meta: kopf.Meta, **_: Any) -> None:
        if owner := meta.annotations.get(OWNER_ANNOTATION):
            queue.add(Key(meta["namespace"], owner))

    for group, version, plural in _CHILDREN:
        kopf.on.event(group, version, plural, registry=registry, id=plural)(child_changed)
    return registry


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    # kopf strips its finalizer from what it watches, and the default name is every kopf operator's.
    settings.persistence.finalizer = f"{names.GROUP}/unused"
    settings.networking.request_timeout = 30
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.chunk_size = 500
    for child in _CHILDREN:
        settings.watching.label_selectors[child] = names.NAME_LABEL
    return settings
