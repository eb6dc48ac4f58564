"""Fetches a model's adapters under `run`, as the `sync-adapters` container does in a pod."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

from modelserver_core.protocol.adapters import AdapterList, FetchedAdapter, FetchedAdapters, WantedAdapter
from modelserver_core.spec.adapters import Adapter
from modelserver_serving.weights.adapters import fetch_adapters, obtain_adapter
from modelserver_serving.weights.cache import Cache, default_cache_folder

_RETRY_SECONDS = 60


def start_fetching(adapters: Sequence[Adapter]) -> Callable[[], tuple[AdapterList, FetchedAdapters]]:
    """Fetch in the background until all are there. Returns a function that tells how far that has come."""
    wanted = AdapterList(adapters=[WantedAdapter.of(adapter) for adapter in adapters])
    fetched = FetchedAdapters()

    def publish(outcomes: FetchedAdapters) -> None:
        nonlocal fetched
        fetched = outcomes

    def fetch_all() -> None:
        with contextlib.suppress(CancelledError):
            while not fetch_adapters(wanted, fetched, _fetch, publish):
                time.sleep(_RETRY_SECONDS)

    threading.Thread(target=fetch_all, daemon=True).start()
    return lambda: (wanted, fetched)


def _fetch(adapter: WantedAdapter) -> FetchedAdapter:
    fetched = obtain_adapter(adapter, default_cache_folder(), in_pod=False)
    Cache(default_cache_folder()).hold(fetched.cache_key)
    return fetched
