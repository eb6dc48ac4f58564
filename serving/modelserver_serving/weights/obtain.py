"""From a spec to files that a backend can open."""

import errno
from pathlib import Path
from typing import TYPE_CHECKING

from modelserver_core.resource import Spec
from modelserver_core.status import Failure
from modelserver_serving.weights.cache import Cache, Weights, key_of

if TYPE_CHECKING:
    from modelserver_serving.weights.download import Progress


def obtain(spec: Spec, folder: Path, progress: "Progress") -> Weights:
    """A warm cache is only read: no request is made and nothing is written."""
    cache = Cache(folder)
    key = key_of(spec.model.strip(), spec.backend, spec.wanted_quantization, spec.download.sha256)
    try:
        if weights := cache.recall(key):
            return weights
        # Imported late: a warm start should not pay for HTTP clients.
        from modelserver_serving.weights.sources import fetch

        return fetch(spec, cache, key, progress)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Failure("DiskFull", f"No space is left in {folder} for the model's files.") from error
        raise Failure("StorageFailed", f"Cannot use {error.filename or folder}: {error.strerror}.") from error
