"""Keeps the adapters that a server may still open from being pruned, and lets the others go."""

from collections.abc import Callable

from modelserver_core.protocol.adapters import AdapterList, FetchedAdapters
from modelserver_serving.weights.cache import Cache

# The version before the latest goes on serving if that one does not load.
_VERSIONS_KEPT = 2


class AdapterHolds:
    """One process's holds on adapters in the cache."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._keys_by_name: dict[str, list[str]] = {}
        self._releases: dict[str, Callable[[], None]] = {}

    def follow(self, wanted: AdapterList, fetched: FetchedAdapters) -> None:
        earlier, self._keys_by_name = self._keys_by_name, {}
        for adapter in wanted.adapters:
            keys = earlier.get(adapter.name, [])
            found = fetched.find(adapter)
            if found and found.cache_key and keys[-1:] != [found.cache_key]:
                keys = [*keys, found.cache_key][-_VERSIONS_KEPT:]
            self._keys_by_name[adapter.name] = keys
        needed = {key for keys in self._keys_by_name.values() for key in keys}
        for key in needed - self._releases.keys():
            self._releases[key] = self._cache.hold(key)
        for key in self._releases.keys() - needed:
            self._releases.pop(key)()
