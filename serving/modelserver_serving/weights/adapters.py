"""Fetches LoRA adapters into the cache, from the same sources as weights, with the same checks."""

import logging
import shutil
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from modelserver_core.protocol.adapters import AdapterList, FetchedAdapter, FetchedAdapters, WantedAdapter
from modelserver_core.spec.resource import Runtime
from modelserver_core.spec.status import ModelServerError, Problem
from modelserver_serving.weights.cache import Cache, Weights
from modelserver_serving.weights.daemon_threads import run_in_daemons
from modelserver_serving.weights.errors import explaining_storage
from modelserver_serving.weights.fill_cache import make_room
from modelserver_serving.weights.hashing import key_of, sha256_of
from modelserver_serving.weights.selection import PEFT_CONFIG, PEFT_WEIGHTS, AdapterSpec
from modelserver_serving.weights.sources import open_source

log = logging.getLogger(__name__)

MAX_ADAPTER_BYTES = 2 * 2**30
# So that one slow source does not hold up all the others.
_THREADS = 3


def fetch_adapters(
    wanted: AdapterList,
    earlier: FetchedAdapters,
    fetch: Callable[[WantedAdapter], FetchedAdapter],
    publish: Callable[[FetchedAdapters], None],
) -> bool:
    """Fetch the adapters that `earlier` lacks, and publish all outcomes after each. Returns whether all succeeded."""
    outcomes = {adapter.id: found for adapter in wanted.adapters if (found := earlier.find(adapter))}
    lock = threading.Lock()

    def fetch_and_publish(adapter: WantedAdapter) -> None:
        outcome = _outcome(adapter, fetch)
        with lock:
            outcomes[adapter.id] = outcome
            publish(FetchedAdapters(adapters=list(outcomes.values())))

    missing = [adapter for adapter in wanted.adapters if adapter.id not in outcomes or outcomes[adapter.id].problem]
    publish(FetchedAdapters(adapters=list(outcomes.values())))
    for fetching in run_in_daemons([partial(fetch_and_publish, adapter) for adapter in missing], _THREADS):
        fetching.result()
    return not any(outcome.problem for outcome in outcomes.values())


def _outcome(adapter: WantedAdapter, fetch: Callable[[WantedAdapter], FetchedAdapter]) -> FetchedAdapter:
    try:
        return fetch(adapter)
    except ModelServerError as error:
        log.warning("The adapter %s cannot be fetched: %s", adapter.name, error)
        message = str(error).replace("spec.model", "the adapter's `model`")
        return FetchedAdapter(id=adapter.id, pin=adapter.pin, problem=Problem.of(error.problem.reason, message))


def obtain_adapter(adapter: WantedAdapter, cache_folder: Path, in_pod: bool) -> FetchedAdapter:
    """Return an adapter from the cache, and download it on a miss. A cache hit makes no network request.

    A pod trusts the cache only for a pinned version, since its pin becomes that of all replicas.
    """
    spec = AdapterSpec(model=adapter.model).without_images()
    cache = Cache(cache_folder)
    is_local = adapter.model.startswith(("/", ".", "~"))
    with explaining_storage(cache_folder):
        key = key_of("adapter", adapter.model, adapter.pin)
        may_be_cached = not is_local and (adapter.pin or not in_pod)
        if may_be_cached and (cached := cache.lookup(key)):
            return _describe(adapter, adapter.pin, cached.path, key)
        source = open_source(spec, adapter.pin)
        folder = cache.root / source.folder
        with cache.lock(folder):
            if source.download_bytes() > MAX_ADAPTER_BYTES:
                raise _too_large(spec)
            make_room(cache, folder, source.download_bytes(), may_prune=in_pod)
            selection, _ = source.fetch(folder, lambda *_: None)
            files = [folder / name for name in selection.files]
            if sum(file.stat().st_size for file in files) > MAX_ADAPTER_BYTES:
                raise _too_large(spec)
            if is_local:
                files = _copy_into_cache(files, cache)
                folder = files[0].parent
            path = files[0] if selection.action == "serve-gguf" else files[0].parent
            digests = {file: sha256_of(file) for file in files}
            if in_pod:
                key = key_of("adapter", adapter.model, source.pin or list(digests.values()))
            backend: Runtime = "llama-cpp" if selection.action == "serve-gguf" else "transformers"
            cache.write_record(key, Weights(backend, path), digests, [folder], str(spec.reference))
        return _describe(adapter, source.pin, path, key)


def _copy_into_cache(files: list[Path], cache: Cache) -> list[Path]:
    """Copy local files, since their owner may overwrite them while an engine still needs this version."""
    digests = [sha256_of(file) for file in files]
    folder = cache.root / "adapters" / key_of(digests, [file.name for file in files])
    with cache.lock(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for file, digest in zip(files, digests, strict=True):
            copy = folder / file.name
            if not copy.exists() or sha256_of(copy) != digest:
                shutil.copyfile(file, folder / "partial").replace(copy)
    return [folder / file.name for file in files]


def _describe(adapter: WantedAdapter, pin: str | None, path: Path, key: str) -> FetchedAdapter:
    files = [path] if path.is_file() else [path / PEFT_CONFIG, path / PEFT_WEIGHTS]
    digest = key_of(*map(sha256_of, files))
    return FetchedAdapter(id=adapter.id, pin=pin, path=str(path), digest=digest, cache_key=key)


def _too_large(spec: AdapterSpec) -> ModelServerError:
    message = f"{spec.reference} is larger than {MAX_ADAPTER_BYTES // 2**30} GiB, so it is taken for a whole model."
    return ModelServerError("NotAnAdapter", message)
