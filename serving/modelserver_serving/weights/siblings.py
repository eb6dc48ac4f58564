"""Shares cached weights among the pods of one model, so that only the first has to download and convert them."""

import logging
import shutil
from pathlib import Path

from modelserver_core.protocol.siblings import FILE_PATH, LISTING_PATH, TOKEN_HEADER, Listing, Siblings
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.cache import SIBLINGS_FOLDER, Cache, Weights, suffices
from modelserver_serving.weights.download import RemoteFile, download_all
from modelserver_serving.weights.errors import reject_malformed
from modelserver_serving.weights.fill_cache import make_room, model_name
from modelserver_serving.weights.progress import Progress
from modelserver_serving.weights.retry import TransientError
from modelserver_serving.weights.sources.paths import is_safe_path

log = logging.getLogger(__name__)

# The Service picks a pod for each connection, and during a rollout that pod may have other weights.
_ATTEMPTS = 4
_MAX_LISTING_BYTES = 2**20
_TITLE = "the weights of a ready replica"


def copy_from_sibling(
    siblings: Siblings, spec: Spec, cache: Cache, key: str, progress: Progress, may_prune: bool
) -> Weights | None:
    """Put a sibling's weights into the cache under `key`. Returns None if they must come from their source."""
    folder = cache.root / SIBLINGS_FOLDER / key
    with cache.lock(folder):
        # Another pod may have filled a shared cache while this one waited for the lock.
        if (weights := cache.lookup(key)) and suffices(weights, spec):
            return weights
        for _ in range(_ATTEMPTS):
            try:
                listing = _read_listing(siblings, key)
                weights = _weights_in(folder, listing)
                if not suffices(weights, spec):
                    return None
                make_room(cache, folder, sum(file.size for file in listing.files.values()), may_prune)
                digests = download_all(_TITLE, _remote_files(siblings, spec, listing), folder, progress)
            except http.HttpStatusError as error:
                log.debug("This replica does not have the weights: %s", error)
            except (TransientError, ModelServerError) as error:
                log.info("No ready replica gives the weights, so they come from their source: %s", error)
                break
            else:
                served = {folder / name: digest for name, digest in digests.items()}
                cache.write_record(key, weights, served, [folder], model_name(spec))
                log.info("Took %s", _TITLE)
                return weights
        shutil.rmtree(folder, ignore_errors=True)  # The source's download needs the room.
    return None


def _address(siblings: Siblings, path: str) -> http.Address:
    return http.Address(siblings.url + path, lambda: {TOKEN_HEADER: siblings.token}, is_in_cluster=True)


def _read_listing(siblings: Siblings, key: str) -> Listing:
    """Ask once, with no retry: a model's first pod has no sibling, and must not wait for one."""
    address = _address(siblings, f"{LISTING_PATH}?key={key}")
    with http.open_stream(address) as stream, reject_malformed(address):
        listing = Listing.model_validate_json(stream.read(_MAX_LISTING_BYTES))
        names = [*listing.files, listing.path, listing.source or "", listing.projector or ""]
        if not all(map(is_safe_path, names)):
            raise ValueError("a name leads outside its folder")
    return listing


def _weights_in(folder: Path, listing: Listing) -> Weights:
    source = folder / listing.source if listing.source else None
    projector = folder / listing.projector if listing.projector else None
    return Weights(listing.backend, folder / listing.path, source, projector, listing.has_sought_projector)


def _remote_files(siblings: Siblings, spec: Spec, listing: Listing) -> dict[str, RemoteFile]:
    """Describe the downloads. If the spec has a digest, the model's file must match that, whatever the sibling says."""
    digests = {name: file.sha256 for name, file in listing.files.items()}
    if spec.download.sha256:
        digests[listing.path] = spec.download.sha256.lower()
    files = {}
    with reject_malformed(siblings.url):
        for name, digest in digests.items():
            files[name] = RemoteFile(
                _address(siblings, f"{FILE_PATH}?sha256={digest}"), listing.files[name].size, digest
            )
    return files
