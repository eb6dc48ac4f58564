"""LoRA adapters on transformers. Hooks add each token's own update to a layer's output, so all share one batch."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from modelserver_serving.runners import lora_files, lora_names
from modelserver_serving.runners.buffers import reclaimable_buffer
from modelserver_serving.runners.interface import Chunk
from modelserver_serving.runners.lora_files import LowRank

_Layers = dict[tuple[int, str], Any]
"""A model's linear layers, by the number of their block and their path within it."""


class _Factors(NamedTuple):
    """A layer's output grows by `input @ down.T @ up`."""

    down: Tensor
    up: Tensor


@dataclass(eq=False)
class TransformersAdapter:
    """The `Adapter` for transformers."""

    factors: dict[nn.Module, _Factors]
    is_batchable = True


def load_adapter(model: Any, path: Path) -> TransformersAdapter:
    """Open a PEFT folder or a GGUF file. Raises InvalidInputError."""
    layers: _Layers = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and (place := lora_names.split_module_path(name)):
            layers[place] = module
    factors = {}
    for matrix in lora_files.read_peft(path) if path.is_dir() else _read_gguf(path, model, layers):
        layer = _find_layer(layers, matrix)
        down, up = torch.from_numpy(matrix.a), torch.from_numpy(matrix.b.T * matrix.scale)
        factors[layer] = _Factors(down.to(layer.weight), up.to(layer.weight))
    return TransformersAdapter(_in_reclaimable_memory(factors) if model.device.type == "cpu" else factors)


@contextlib.contextmanager
def adapters_applied(chunks: Sequence[Chunk]) -> Iterator[None]:
    """Apply each chunk's adapter while the model computes the chunks, laid end to end."""
    owners = [chunk.adapter for chunk in chunks]
    adapters = sorted({owner for owner in owners if isinstance(owner, TransformersAdapter)}, key=id)
    if not adapters:
        yield
        return
    numbers = [adapters.index(owner) if isinstance(owner, TransformersAdapter) else -1 for owner in owners]
    adapter_by_token = torch.tensor(numbers).repeat_interleave(torch.tensor([len(chunk.tokens) for chunk in chunks]))

    @functools.cache
    def foreign_ranks(ranks: tuple[int, ...], device: torch.device) -> Tensor:
        adapter_by_rank = torch.arange(len(ranks)).repeat_interleave(torch.tensor(ranks))
        return (adapter_by_token[:, None] != adapter_by_rank).to(device)

    def add_update(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        factors, ranks = stacked[layer]
        low_rank = nn.functional.linear(inputs[0], factors.down)
        if is_mixed:
            low_rank.masked_fill_(foreign_ranks(ranks, output.device), 0)
        return output.add_(low_rank @ factors.up)

    stacked = _stack(*adapters)
    is_mixed = len(set(numbers)) > 1
    hooks = [layer.register_forward_hook(add_update) for layer in stacked]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


@functools.lru_cache(maxsize=1)
def _stack(*adapters: TransformersAdapter) -> dict[nn.Module, tuple[_Factors, tuple[int, ...]]]:
    """Join the adapters' factors for each layer, and note each one's rank. Two products then serve them all."""
    stacked = {}
    for layer in {layer for adapter in adapters for layer in adapter.factors}:
        parts = [adapter.factors.get(layer) for adapter in adapters]
        present = [part for part in parts if part]
        joined = present[0] if len(present) == 1 else _Factors(*map(torch.cat, zip(*present, strict=True)))
        stacked[layer] = joined, tuple(len(part.down) if part else 0 for part in parts)
    return stacked


def _read_gguf(path: Path, model: Any, layers: _Layers) -> Iterator[LowRank]:
    file = lora_files.GgufAdapter(path)
    config = model.config.get_text_config()
    query_heads = config.num_attention_heads
    heads = lora_names.Heads(query_heads, getattr(config, "num_key_value_heads", None) or query_heads)
    modules = {module for _, module in layers}
    return (lora_names.from_gguf(matrix, file.architecture, heads, modules) for matrix in file.matrices())


def _find_layer(layers: _Layers, matrix: LowRank) -> Any:
    number, module = lora_names.locate(matrix)
    if "experts." in module.replace("shared_experts.", ""):
        raise lora_files.unsupported_adapter(f"The adapter changes an expert, {matrix.name}")
    layer = layers.get((number, module))
    if layer is None:
        raise lora_files.wrong_base(f"this one has no {module} in layer {number}")
    outputs, inputs = layer.weight.T.shape if isinstance(layer, Conv1D) else layer.weight.shape
    if (len(matrix.b), matrix.a.shape[1]) != (outputs, inputs):
        raise lora_files.wrong_base(
            f"its {module} is {len(matrix.b)}x{matrix.a.shape[1]}, and this one's is {outputs}x{inputs}"
        )
    return layer


def _in_reclaimable_memory(factors: dict[nn.Module, _Factors]) -> dict[nn.Module, _Factors]:
    """Move the factors to where the system can page them out, since the memory limit has no room for idle adapters."""
    sizes = [tensor.nbytes for pair in factors.values() for tensor in pair]
    parts = iter(torch.from_numpy(reclaimable_buffer(sum(sizes))).split(sizes))

    def move(tensor: Tensor) -> Tensor:
        part: Tensor = next(parts)
        return part.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    return {layer: _Factors(move(pair.down), move(pair.up)) for layer, pair in factors.items()}
