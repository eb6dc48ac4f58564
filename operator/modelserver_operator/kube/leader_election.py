"""Leader election on a Lease, so that one operator replica works at a time.

The client library's own election is not used, because it goes on leading after a connection error.
"""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from modelserver_core.kube.client import API_ERRORS, KubeClient
from modelserver_core.kube.objects import api_path
from modelserver_operator.state.objects import Object

log = logging.getLogger(__name__)

LEASE_NAME = "modelserver-operator"
LEASE_DURATION_SECONDS = 15
# Shorter than the lease, so that the leader has stopped before another replica may start.
RENEW_DEADLINE_SECONDS = 10.0
RETRY_SECONDS = 2.0


class LeaderElector:
    """Acquires, renews and releases the lease for one replica."""

    def __init__(self, client: KubeClient, namespace: str, identity: str) -> None:
        self._client = client
        self._namespace = namespace
        self._identity = identity
        self._observed_spec: Object | None = None
        self._observed_at = 0.0
        self._renewed_at = 0.0
        self.has_seen_live_leader = False
        """Whether another replica has renewed the lease since this one started. One that is gone may still hold it."""

    async def acquire(self) -> None:
        """Wait until this replica holds the lease."""
        while not await self._try_to_set_holder(self._identity):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)

    async def renew_until_lost(self) -> None:
        """Keep renewing the lease, and return when a renewal misses its deadline."""
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(self._renewed_at + RENEW_DEADLINE_SECONDS - time.monotonic()):
                    await asyncio.sleep(RETRY_SECONDS)
                    await self.acquire()

    async def release(self) -> None:
        """Give up the lease, so that another replica need not wait for it to expire."""
        await self._try_to_set_holder("")

    async def _try_to_set_holder(self, holder: str) -> bool:
        """Write the lease once, unless another replica holds it. Returns whether it was written."""
        started_at = time.monotonic()
        try:
            async with asyncio.timeout(RENEW_DEADLINE_SECONDS / 2):
                live = await self._client.get("Lease", self._namespace, LEASE_NAME)
                if not self._is_available(live):
                    return False
                await self._write(live, holder)
        except API_ERRORS as error:
            log.warning("Leader election cannot update the lease: %r", error)
            return False
        self._renewed_at = started_at
        return True

    async def _write(self, live: Object | None, holder: str) -> None:
        spec = {
            "leaseDurationSeconds": LEASE_DURATION_SECONDS,
            "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
            "holderIdentity": holder,
        }
        if live:
            # The metadata has the resourceVersion that was read, so of two replicas that race, one gets a conflict.
            lease = {"metadata": live["metadata"], "spec": spec}
            await self._client.request("PUT", api_path("Lease", self._namespace, LEASE_NAME), lease)
        else:
            lease = {"metadata": {"name": LEASE_NAME}, "spec": spec}
            await self._client.request("POST", api_path("Lease", self._namespace), lease)

    def _is_available(self, live: Object | None) -> bool:
        """Return whether the lease is free, ours or expired. Expiry goes by our clock, since nodes' clocks differ."""
        spec = live.get("spec", {}) if live else {}
        if spec != self._observed_spec:
            if self._observed_spec is not None and spec.get("holderIdentity") not in (None, "", self._identity):
                self.has_seen_live_leader = True
            self._observed_spec = spec
            self._observed_at = time.monotonic()
        is_free_or_ours = spec.get("holderIdentity") in (None, "", self._identity)
        is_expired = time.monotonic() > self._observed_at + LEASE_DURATION_SECONDS
        return is_free_or_ours or is_expired
