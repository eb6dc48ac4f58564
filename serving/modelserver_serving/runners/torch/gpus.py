"""Loads a model straight onto all visible GPUs, in a dtype that works there."""

import gc
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from modelserver_core.spec.status import ModelServerError
from modelserver_serving.runners.torch import gpu_plan
from modelserver_serving.runners.torch.gpu_plan import StoredWeights

log = logging.getLogger(__name__)


def dtypes_to_try(path: Path, is_quantized: bool) -> list[str]:
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return gpu_plan.dtypes_to_try(read_stored_weights(path, is_quantized), has_bfloat16, sum(_free_bytes()))


def read_stored_weights(path: Path, is_quantized: bool) -> StoredWeights:
    """Read the safetensors' headers. Many configs name no dtype, or another one than the files have."""
    parameters_by_dtype: Counter[str] = Counter()
    for file in path.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for tensor in map(tensors.get_slice, tensors.keys()):
                parameters_by_dtype[tensor.get_dtype()] += math.prod(tensor.get_shape())
    parameters = parameters_by_dtype.total()
    return StoredWeights(parameters, parameters_by_dtype["F32"] > parameters / 2, is_quantized)


def load_onto_gpus(load_model: Callable[..., Any], dtype: torch.dtype) -> Any:
    """Call `load_model` with a dtype and the options that make transformers read each tensor onto its GPU."""
    free_bytes = _free_bytes()
    options: dict[str, Any] = {"device_map": 0}
    if len(free_bytes) > 1:
        usable = {gpu: int(free * gpu_plan.USABLE_GPU_SHARE) for gpu, free in enumerate(free_bytes)}
        options = {"device_map": "balanced", "max_memory": usable}
    try:
        model = load_model(dtype, **options)
    except torch.OutOfMemoryError:
        raise _does_not_fit() from None
    except ValueError as error:
        if "offload" in str(error):
            raise _does_not_fit() from None
        raise
    # transformers leaves on disk what it finds no room for, and would read that again at each step.
    if "disk" in getattr(model, "hf_device_map", {}).values():
        raise _does_not_fit()
    return model


def load_in_working_dtype(load_model: Callable[[torch.dtype], Any], dtypes: Sequence[str], tokens: list[int]) -> Any:
    """Load the model in the first of `dtypes` in which its output for `tokens` is finite, or else in the last."""
    for name in dtypes[:-1]:
        model = load_model(getattr(torch, name))
        if _gives_finite_output(model, tokens):
            return model
        log.info("This model overflows in %s", name)
        del model
        gc.collect()
        torch.cuda.empty_cache()
    return load_model(getattr(torch, dtypes[-1]))


def kv_cache_room(model: Any, step_bytes: int) -> int:
    """Return the bytes that the KV cache may take on the GPUs that hold the model's layers."""
    torch.cuda.empty_cache()
    free_bytes = _free_bytes()
    layers_by_gpu: Counter[int] = Counter()
    for module in model.modules():
        weight = next(module.parameters(), None)
        if hasattr(module, "layer_idx") and weight is not None and weight.is_cuda:
            layers_by_gpu[weight.device.index] += 1
    # Some older models do not number their layers.
    layers = [layers_by_gpu[gpu] if layers_by_gpu else 1 for gpu in range(len(free_bytes))]
    return gpu_plan.kv_cache_room(free_bytes, layers, step_bytes)


@torch.inference_mode()
def _gives_finite_output(model: Any, tokens: list[int]) -> bool:
    # A speech model's decoder also runs without audio.
    text_model = model.get_decoder() if model.config.is_encoder_decoder else model
    output = text_model(input_ids=torch.tensor([tokens], device=model.device))
    values = output["logits"] if "logits" in output else output["last_hidden_state"]
    return bool(values.isfinite().all())


def _free_bytes() -> list[int]:
    return [torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())]


def _does_not_fit() -> ModelServerError:
    return ModelServerError(
        "InsufficientMemory",
        "The weights do not fit on the GPU: set spec.quantization, such as Q4_K_M, or ask for more or larger GPUs.",
    )
