"""Plugs ModelServer's CPU kernels into llama.cpp, where that is safe."""

import contextlib
import glob
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import llama_cpp

from modelserver_core.sizing.kv_cache import ResourceBudget, can_hold_weights
from modelserver_kernels import Kernels, KernelsUnavailableError
from modelserver_serving.runners.llama import library
from modelserver_serving.runners.llama.library import Handle

log = logging.getLogger(__name__)

# The library checks ggml's commit too, but a build made without git does not know it.
_BINDINGS_VERSION = "0.3.38"


def plug_in(kernels: Kernels) -> None:
    """Make the models and contexts that are created from now on use the kernels, or raise KernelsUnavailableError."""
    ggml = library.start()
    if llama_cpp.__version__ != _BINDINGS_VERSION:
        raise KernelsUnavailableError(f"they need llama-cpp-python {_BINDINGS_VERSION}")
    # A GPU or a BLAS library would read the weights that we have repacked.
    if ggml.ggml_backend_dev_count() > 1:
        raise KernelsUnavailableError("llama.cpp has another device besides the CPU")
    kernels.plug_in(ggml, library.cpu())


@contextlib.contextmanager
def plugged_in(kernels: Kernels | None, params: Handle, path: Path, budget: ResourceBudget) -> Iterator[Kernels | None]:
    """Plug the kernels in for one model if they can be used, and adjust its `params` for them. Yields them if so.

    Load the model and create all its contexts inside the block. They keep the kernels afterwards.
    """
    with contextlib.ExitStack() as stack:
        try:
            if kernels is not None:
                _plug_in_for_model(kernels, params, path, budget)
                stack.callback(kernels.unplug)
        except KernelsUnavailableError as error:
            log.info("ModelServer's matmul and attention kernels are not in use: %s", error)
            kernels = None
        yield kernels


@contextlib.contextmanager
def plugged_in_again(kernels: Kernels) -> Iterator[None]:
    """Let the block create another context for a model that was loaded with the kernels."""
    plug_in(kernels)
    try:
        yield
    finally:
        kernels.unplug()


def _plug_in_for_model(kernels: Kernels, params: Handle, path: Path, budget: ResourceBudget) -> None:
    files = _model_files(path)
    is_quantized = any(library.has_quantized_tensors(file) for file in files)
    if is_quantized and not can_hold_weights(budget, sum(file.stat().st_size for file in files)):
        raise KernelsUnavailableError("the weights do not fit the memory, so they must stay mapped from their file")
    plug_in(kernels)
    if is_quantized:
        # The kernels repack the weights in place, which a mapped file does not allow.
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE


def _model_files(path: Path) -> list[Path]:
    """Return `path` or, if it is one part of a split GGUF file, all the parts."""
    pattern = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-?????\1", glob.escape(path.name))
    return list(path.parent.glob(pattern))
