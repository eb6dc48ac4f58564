"""Fetches a model's adapters under `run`, as the `sync-adapters` container does in a pod."""

import contextlib
import threading
from concurrent.futures import CancelledError

from modelserver_core.protocol.adapters import AdapterList, FetchedAdapter, FetchedAdapters, WantedAdapter
from modelserver_serving.weights.cache import Cache, default_cache_folder

_RETRY_SECONDS = 60


class AdapterFetcher:
    """Fetches in the background until all wanted adapters are there."""

    def __init__(self, wanted: AdapterList) -> None:
        self._wanted = wanted
        self._fetched = FetchedAdapters()
        self._changed = threading.Event()
        threading.Thread(target=self._fetch_for_ever, daemon=True).start()

    def want(self, wanted: AdapterList) -> None:
        self._wanted = wanted
        self._changed.set()

    def read(self) -> tuple[AdapterList, FetchedAdapters]:
        """Tell how far the fetching has come."""
        return self._wanted, self._fetched

    def _fetch_for_ever(self) -> None:
        with contextlib.suppress(CancelledError):
            while True:
                self._changed.clear()
                self._changed.wait(None if self._fetch_once() else _RETRY_SECONDS)

    def _fetch_once(self) -> bool:
        if not self._wanted.adapters:
            self._publish(FetchedAdapters())
            return True
        from modelserver_serving.weights.adapters import fetch_adapters  # Late, since it loads an HTTP client.

        return fetch_adapters(self._wanted, self._fetched, _fetch, self._publish)

    def _publish(self, fetched: FetchedAdapters) -> None:
        self._fetched = fetched


def _fetch(adapter: WantedAdapter) -> FetchedAdapter:
    from modelserver_serving.weights.adapters import obtain_adapter

    fetched = obtain_adapter(adapter, default_cache_folder(), in_pod=False)
    Cache(default_cache_folder()).hold(fetched.cache_key)
    return fetched
