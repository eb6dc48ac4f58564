"""In a child of `run`: fetches and measures a model, as a cluster's resolve Job and init container do.

It is a process of its own so that the gateway stays small, and so that a download can be stopped at once.
"""

import contextlib

import psutil

from modelserver_cli.local.parent_pipe import exit_with_parent, read_line_from_parent
from modelserver_cli.terminal.progress import LoggedProgress
from modelserver_core.process.logs import configure_logging
from modelserver_core.sizing.resolution import Resolution
from modelserver_core.spec.resource import ModelServer, Spec
from modelserver_serving.weights.cache import Weights, default_cache_folder
from modelserver_serving.weights.obtain import obtain


def prepare_model() -> Resolution:
    """Put the weights of the manifest on standard input into the cache, and describe them."""
    spec = ModelServer.model_validate_json(read_line_from_parent()).spec
    exit_with_parent(_kill_converter)
    configure_logging(spec.log_level)
    # Children share the terminal, so their progress bars would overwrite each other.
    weights = obtain(spec.for_weights, default_cache_folder(), LoggedProgress(), preflight=True)
    return measure(spec, weights)


def measure(spec: Spec, weights: Weights) -> Resolution:
    """Read the headers of the files in the cache, which needs no network."""
    from modelserver_serving.weights.resolve import resolve

    files = Spec(model=str(weights.path), backend=weights.backend, images=spec.images)
    resolution = resolve(files, for_sidecar=spec.sidecar is not None)
    if weights.projector:  # A converted one does not lie beside its model.
        resolved = resolution.resolved.model_copy(update={"reads_images": True})
        return resolution.model_copy(update={"resolved": resolved})
    return resolution


def _kill_converter() -> None:
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            child.kill()
