"""The files through which a pod's containers hand adapters on: see `modelserver_core.protocol.adapters`."""

import contextlib
import functools
import os
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from modelserver_core import names
from modelserver_core.protocol.adapters import AdapterList, FetchedAdapters
from modelserver_serving.weights.adapter_holds import AdapterHolds
from modelserver_serving.weights.cache import Cache

_Content = TypeVar("_Content", AdapterList, FetchedAdapters)

_LIST = Path(names.ADAPTER_LIST_FILE)
_CACHE = Path(names.CACHE_FOLDER)
_holds = AdapterHolds(Cache(_CACHE))


def fetch_listed_adapters() -> bool:
    """In the `sync-adapters` container: fetch what is listed and missing. Returns whether all are there now."""
    from modelserver_serving.weights.adapters import fetch_adapters, obtain_adapter

    os.umask(0)  # Pods that share a cache may run as different users.
    outcomes = Path("/tmp", names.FETCHED_ADAPTERS_NAME)

    def publish(fetched: FetchedAdapters) -> None:
        partial = outcomes.with_suffix(".partial")
        partial.write_text(fetched.model_dump_json(), encoding="utf-8")
        partial.replace(outcomes)

    fetch = functools.partial(obtain_adapter, cache_folder=_CACHE, in_pod=True)
    return fetch_adapters(_read(_LIST, AdapterList), _read(outcomes, FetchedAdapters), fetch, publish)


def read_adapters() -> tuple[AdapterList, FetchedAdapters]:
    """In the server: return what should be served, and what has been fetched."""
    fetched = _read(Path(names.ADAPTER_SYNC_FOLDER, names.FETCHED_ADAPTERS_NAME), FetchedAdapters)
    wanted = _read(_LIST, AdapterList)
    _holds.follow(wanted, fetched)
    return wanted, fetched


def _read(file: Path, content_type: type[_Content]) -> _Content:
    """Read a file that may not be there yet. The operator soon undoes an edit that has made the list invalid."""
    with contextlib.suppress(FileNotFoundError, ValidationError):
        return content_type.model_validate_json(file.read_bytes())
    return content_type()
