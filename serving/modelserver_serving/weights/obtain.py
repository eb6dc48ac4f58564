"""Returns the files that a backend can open for a spec: from the cache or, on a miss, through `fill_cache`."""

from collections.abc import Callable
from pathlib import Path

from modelserver_core.protocol.siblings import Listing, SharedWeights, Siblings
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights.cache import SIBLINGS_FOLDER, Cache, Weights, suffices
from modelserver_serving.weights.errors import explaining_storage
from modelserver_serving.weights.hashing import key_of
from modelserver_serving.weights.progress import Progress

_PRUNE_AFTER_SECONDS = 7 * 86400


def obtain(
    spec: Spec,
    folder: Path,
    progress: Progress,
    pin: str | None = None,
    prunes: bool = False,
    holds: bool = False,
    preflight: bool = False,
    siblings: Siblings | None = None,
) -> Weights:
    """Return the spec's weights from the cache in `folder`, downloading and converting them on a miss.

    A cache hit makes no network request. `pin` is the commit or digest that `resolve` found. With `prunes`, unused
    models are removed. With `holds`, this model is safe from pruning for as long as the process lives. With
    `preflight`, a model that cannot be loaded is refused before its download, as `resolve` does for a pod.
    `siblings` are asked before the source.
    """
    cache = Cache(folder)
    key = _cache_key(spec, pin)
    # The user may change local files at any time, so they are examined on every start.
    is_local = spec.has_local_files
    with explaining_storage(folder):
        weights = None if is_local else cache.lookup(key)
        if weights is None and siblings and not is_local:
            from modelserver_serving.weights.siblings import copy_from_sibling

            weights = copy_from_sibling(siblings, spec, cache, key, progress, may_prune=prunes)
        if weights is None or not suffices(weights, spec):
            # Imported late, so that a cache hit does not pay for loading the HTTP client.
            from modelserver_serving.weights.fill_cache import fill_cache

            weights = fill_cache(spec, cache, key, pin, progress, may_prune=prunes, preflight=preflight)
        if holds:
            cache.hold(key)
        if prunes:
            cache.prune(_PRUNE_AFTER_SECONDS)
        return weights


def reopen(spec: Spec, folder: Path, pin: str | None, verify: bool) -> Weights:
    """Return the weights that `obtain` left in the cache, and hold them against pruning.

    This is for a pod's server, which has no credentials and may not write. With `verify`, the files are hashed again.
    """
    cache = Cache(folder)
    key = _cache_key(spec, pin)
    with explaining_storage(folder):
        cache.hold(key)
        weights = cache.lookup(key, verify)
    if weights is None or not suffices(weights, spec):
        raise ModelServerError("WeightsDamaged", "The weights are damaged or gone. A new pod will fetch them again.")
    return weights


def hold(spec: Spec, folder: Path) -> Callable[[], None]:
    """Keep the weights that `obtain` left in the cache from being removed, until the returned function is called."""
    return Cache(folder).hold(_cache_key(spec, None))


def offer_to_siblings(spec: Spec, folder: Path, pin: str | None, token: str) -> SharedWeights | None:
    """Describe the weights that `obtain` left in the cache, or return None if they are gone."""
    cache = Cache(folder)
    key = _cache_key(spec, pin)
    weights = cache.lookup(key, verify=False)
    if weights is None:
        return None

    def name_of(path: Path) -> str:
        """Weights that came from a sibling are offered under the names that they had there."""
        return str(path.relative_to(cache.root)).removeprefix(f"{SIBLINGS_FOLDER}/{key}/")

    files = cache.recorded_files(key)
    listing = Listing.model_validate(
        {
            "backend": weights.backend,
            "files": {name_of(path): details for path, details in files.items()},
            "path": name_of(weights.path),
            "source": name_of(weights.source) if weights.source else None,
            "projector": name_of(weights.projector) if weights.projector else None,
            "has_sought_projector": weights.has_sought_projector,
        }
    )
    return SharedWeights(token, key, listing, {details["sha256"]: path for path, details in files.items()})


def _cache_key(spec: Spec, pin: str | None) -> str:
    key = key_of(spec.model.strip(), spec.backend, spec.wanted_quantization, spec.download.sha256, pin)
    # Every start rewrites the record of local files, which must not take another model's image encoder out of it.
    if spec.has_local_files and not spec.images.enabled:
        return key_of(key, "text-only")
    return key
