"""The informer: keeps an informer cache in step with the API server.

While the API server is unreachable, the cache keeps what it last knew. Each kind in each namespace has a list-watch
loop of its own, which retries forever and does not hold up the others.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence

from modelserver_core.kube.cache import InformerCache, Version
from modelserver_core.kube.client import KubeClient
from modelserver_core.kube.kopf_watcher import KopfWatcher
from modelserver_core.kube.objects import Object, ObjectRef, ref_of, resource_version
from modelserver_core.kube.watch_events import ListPage, ListStarted, ObjectChanged, Watch, WatchEvent

# kopf renews a watch after five minutes, or after 70 s without even a bookmark, and retries a failed one each second.
DEAD_AFTER_SECONDS = 900.0


class Informer:
    """Feeds a cache with the kinds of `selectors`, each filtered by its label selector.

    No `namespaces` means the whole cluster.
    """

    def __init__(
        self, client: KubeClient, cache: InformerCache, selectors: Mapping[str, str], namespaces: Sequence[str]
    ) -> None:
        self._cache = cache
        self._watcher = KopfWatcher(client, selectors, namespaces)
        self._unconfirmed: dict[Watch, dict[ObjectRef, Version]] = {}
        """For each list in progress: the objects that were cached at its start, and that no page has had so far."""
        self._never_listed = set(self._watcher.watches)
        self.has_synced = asyncio.Event()
        """Set once the cache holds a complete list of every kind in every namespace."""
        self._last_heard_at: dict[Watch, float] = {}

    @property
    def dead_watches(self) -> set[Watch]:
        """The list-watch loops that have stopped: they neither deliver changes nor send requests."""
        cutoff = time.monotonic() - DEAD_AFTER_SECONDS
        return {watch for watch, heard_at in self._last_heard_at.items() if heard_at < cutoff}

    async def run(self) -> None:
        """Keep the cache up to date until cancelled."""
        await self._watcher.run(self.handle)

    def handle(self, event: WatchEvent) -> None:
        """Apply one event of a list-watch loop to the cache."""
        self._last_heard_at[event.watch] = time.monotonic()
        match event:
            case ListStarted(watch):
                self._unconfirmed[watch] = self._cache.versions(*watch)
            case ListPage(watch, items, is_last):
                self._store_page(watch, items)
                if is_last:
                    self._finish_list(watch)
            case ObjectChanged(_, item, is_deleted):
                if is_deleted:
                    self._cache.remove(item)
                else:
                    self._cache.put(item)

    def _store_page(self, watch: Watch, items: list[Object]) -> None:
        for item in items:
            at_start = self._unconfirmed[watch].pop(ref_of(item), None)
            cached = self._cache.version_of(ref_of(item))
            # The list is fresher than anything cached before it started. So a lower version means that etcd was
            # restored from a backup, and the list is right.
            if cached and cached == at_start and resource_version(item) < cached.resource_version:
                self._cache.replace(item)
            else:
                self._cache.put(item)

    def _finish_list(self, watch: Watch) -> None:
        """Remove the objects that were deleted while the watch was down."""
        for ref, version in self._unconfirmed.pop(watch).items():
            self._cache.forget(ref, version.uid)
        self._never_listed.discard(watch)
        if not self._never_listed:
            self.has_synced.set()
