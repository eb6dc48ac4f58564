"""Packs all of a step's tokens into one input sequence, with paged attention over a shared KV cache.

The model's own code computes everything but attention, so this serves any model that lets that be replaced.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from modelserver_core.sizing.kv_cache import EngineSize
from modelserver_serving.runners.interface import Bytes, Chunk, Floats
from modelserver_serving.runners.torch.forward import forward, position_ids

if TYPE_CHECKING:
    from modelserver_serving.runners.torch.projector import TransformersProjector


_ATTENTION_NAME = "modelserver_packed"
# Sequences decode in one attention call while the longest is within this factor and margin of the shortest.
_PADDING_FACTOR = 1.5
_PADDING_MARGIN = 128


class PackingUnsupportedError(Exception):
    """The model cannot run packed. The message completes "This model runs one sequence at a time, since "."""


@dataclass(frozen=True)
class _AttentionCall:
    """The inputs of one attention call, for one chunk of any length or for several chunks of one token."""

    rows: slice
    """The chunks' place among the step's tokens."""
    cells: Tensor
    """For each chunk, the KV cache cells that it attends to, padded to one length."""
    mask: Tensor | None

    def to(self, device: torch.device) -> "_AttentionCall":
        return _AttentionCall(self.rows, self.cells.to(device), None if self.mask is None else self.mask.to(device))


class PackedRunner:
    """The `Runner` for models with ordinary attention. It replaces the model's attention function."""

    reads_other_cells = False
    can_truncate_restored = True

    def __init__(self, model: Any, shape: EngineSize, projector: "TransformersProjector | None" = None) -> None:
        if not model.is_backend_compatible():
            raise PackingUnsupportedError("its attention cannot be replaced")
        self.shape = shape
        self._model = model
        self._projector = projector
        self._device = model.device
        self._is_on_several_gpus = len(set(getattr(model, "hf_device_map", {}).values())) > 1
        self._dtype = model.dtype
        self._windows = _sliding_windows(model.config.get_text_config())
        self._layer_caches: list[Tensor] = []
        """For each attention layer: (cells, KV heads, key and value side by side)."""

        # The present step, which `run` passes to `_attend` through these.
        self._layers_done = 0
        self._groups: list[list[Chunk]] = []
        self._calls: dict[tuple[int | None, torch.device], list[_AttentionCall]] = {}
        """By sliding window, and by the device of the layers that make them."""
        self._new_cells = torch.empty(0)

        AttentionInterface.register(_ATTENTION_NAME, self._attend)
        # An image encoder keeps its own attention.
        model.set_attn_implementation({"text_config": _ATTENTION_NAME} if projector else _ATTENTION_NAME)

    @property
    def token_bytes(self) -> int:
        """The KV cache's bytes for each token. Valid after the first step."""
        return sum(cache[0].nbytes for cache in self._layer_caches)

    def resize(self, shape: EngineSize) -> None:
        """Drop the KV cache. The next step allocates one of the new size."""
        self.shape = shape
        self._layer_caches = []

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> list[Floats]:
        self._groups = _group_for_attention(chunks, self.shape.cache_tokens)
        self._calls = {}
        self._layers_done = 0
        ordered = [chunk for group in self._groups for chunk in group]

        new_cells: list[int] = []
        output_rows: list[int] = []
        for chunk in ordered:
            new_cells += chunk.cells[chunk.start : chunk.start + len(chunk.tokens)]
            output_rows += range(len(new_cells) - chunk.outputs, len(new_cells))
        output_rows = output_rows or [0]  # The model must compute some row.
        self._new_cells = self._tensor(new_cells)

        logits = forward(
            self._model,
            self._projector,
            ordered,
            position_ids=position_ids(ordered).to(self._device),
            # A tensor would be on the first GPU, and could not index the last layer's output.
            logits_to_keep=output_rows if self._is_on_several_gpus else self._tensor(output_rows),
            use_cache=False,
        ).logits[0]
        if not self._layers_done or len(logits) != len(output_rows):
            raise PackingUnsupportedError("it ignores the options for packed input")
        parts = np.split(logits.float().cpu().numpy(), list(accumulate(chunk.outputs for chunk in ordered)))
        logits_by_sequence = {chunk.sequence: part for chunk, part in zip(ordered, parts, strict=False)}
        return [logits_by_sequence[chunk.sequence] for chunk in chunks]

    # A sequence is nothing but its list of cells, which the prefix cache keeps. So these have no work.
    def holds(self, sequence: int, length: int) -> bool:
        return True

    def copy(self, source: int, target: int, length: int) -> None:
        pass

    def truncate(self, sequence: int, length: int) -> None:
        pass

    def erase(self) -> None:
        pass

    def state_size(self, sequence: int, cells: list[int]) -> int:
        return self.token_bytes * len(cells)

    @torch.inference_mode()
    def save(self, sequence: int, cells: list[int], state: Bytes) -> bool:
        indexes = self._tensor(cells)
        for cache, saved in self._saved_layers(state, len(cells)):
            saved.copy_(cache.index_select(0, indexes.to(cache.device)))
        return True

    @torch.inference_mode()
    def restore(self, sequence: int, cells: list[int], state: Bytes) -> bool:
        indexes = self._tensor(cells)
        for cache, saved in self._saved_layers(state, len(cells)):
            cache.index_copy_(0, indexes.to(cache.device), saved.to(cache.device))
        return True

    def _saved_layers(self, state: Bytes, length: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's KV cache, with its part of a saved state."""
        parts = torch.from_numpy(state).split([cache[0].nbytes * length for cache in self._layer_caches])
        for cache, part in zip(self._layer_caches, parts, strict=True):
            yield cache, part.view(cache.dtype).view(length, *cache.shape[1:])

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        """Compute one layer's attention, from (1, heads, tokens, head size) to (1, tokens, heads, head size)."""
        if mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
            raise PackingUnsupportedError("its attention has extra terms")
        cache = self._write_to_cache(key, value)
        window = self._windows[module.layer_idx]
        if (window, cache.device) not in self._calls:
            self._calls[window, cache.device] = [call.to(cache.device) for call in self._plan_calls(window)]
        results = [_run_call(call, query, cache, options.get("scaling")) for call in self._calls[window, cache.device]]
        result = results[0] if len(results) == 1 else torch.cat(results)
        return result.unsqueeze(0).contiguous(), None

    def _write_to_cache(self, key: Tensor, value: Tensor) -> Tensor:
        """Store the step's keys and values in the next layer's KV cache, and return that cache."""
        entries = torch.cat((key[0], value[0]), -1).transpose(0, 1)
        if self._layers_done == len(self._layer_caches):
            # Left uninitialized, so that the system commits memory only as cells come into use.
            self._layer_caches.append(entries.new_empty(self.shape.cache_tokens, *entries.shape[1:]))
        cache = self._layer_caches[self._layers_done]
        self._layers_done += 1
        self._new_cells = self._new_cells.to(cache.device)
        cache.index_copy_(0, self._new_cells, entries)
        return cache

    def _plan_calls(self, window: int | None) -> list[_AttentionCall]:
        """Plan the step's attention calls for the layers with this sliding window."""
        calls = []
        first_row = 0
        for group in self._groups:
            chunk_length = len(group[0].tokens)
            visible = []
            for chunk in group:
                first_position = max(0, chunk.start + 1 - window) if window else 0
                visible.append(chunk.cells[first_position : chunk.start + chunk_length])
            longest = max(len(cells) for cells in visible)
            # Padded with a cell that has been written: masking does not hide a stray NaN.
            padded = [cells + cells[:1] * (longest - len(cells)) for cells in visible]
            mask = None
            if chunk_length > 1 or len(visible[0]) < longest:
                mask = self._mask(visible, chunk_length, longest, window, self._sees_ahead(group[0], window))
            end_row = first_row + chunk_length * len(group)
            calls.append(_AttentionCall(slice(first_row, end_row), self._tensor(padded), mask))
            first_row = end_row
        return calls

    def _sees_ahead(self, chunk: Chunk, window: int | None) -> bool:
        """Whether the chunk is an image whose tokens all attend to each other, in the layers with this window."""
        if self._projector is None or not chunk.images or len(chunk.tokens) == 1:
            return False
        return ("sliding_attention" if window else "full_attention") in self._projector.bidirectional_layers

    def _mask(
        self, visible: list[list[int]], chunk_length: int, longest: int, window: int | None, sees_ahead: bool
    ) -> Tensor:
        """Return an additive mask that hides padding, tokens that have left the window and, as a rule, later ones."""
        query_indexes = self._tensor([range(len(cells) - chunk_length, len(cells)) for cells in visible])
        distance = query_indexes[:, None, :, None] - torch.arange(longest, device=self._device)
        hidden = distance >= (window or longest)
        if not sees_ahead:
            hidden |= distance < 0
        return torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.from_numpy(np.array(values, np.int64)).to(self._device)


def _run_call(call: _AttentionCall, query: Tensor, cache: Tensor, scale: float | None) -> Tensor:
    """Attend for one group of chunks, and return (their tokens, heads, head size)."""
    chunk_count = len(call.cells)
    heads = query.shape[1]
    key_size = query.shape[-1]
    kv_heads = cache.shape[1]
    # Both of these become (chunks, KV heads, rows, size).
    past = cache.index_select(0, call.cells.view(-1)).view(chunk_count, -1, *cache.shape[1:]).transpose(1, 2)
    queries = query[0, :, call.rows].unflatten(1, (chunk_count, -1)).transpose(0, 1)
    # The heads that share a KV head become extra query rows, which saves repeating the keys.
    queries = queries.reshape(chunk_count, kv_heads, -1, key_size)
    mask = call.mask
    if mask is not None and mask.shape[2] > 1:
        mask = mask.repeat(1, 1, heads // kv_heads, 1)
    result = scaled_dot_product_attention(queries, past[..., :key_size], past[..., key_size:], mask, scale=scale)
    return result.reshape(chunk_count, heads, -1, result.shape[-1]).transpose(1, 2).flatten(0, 1)


def _sliding_windows(config: Any) -> list[int | None]:
    """Return each layer's sliding window, or None where it has full attention."""
    layers = config.per_layer_config
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        kinds = [
            "sliding_attention" if getattr(layer, "sliding_window", None) else "full_attention" for layer in layers
        ]
    if set(kinds) - {"full_attention", "sliding_attention"} or getattr(config, "attention_chunk_size", None):
        raise PackingUnsupportedError(f"it has {', '.join(sorted(set(kinds)))} layers")
    # These scale every position by the longest in the step, so one request would alter another.
    rope_parameters = str(getattr(config, "rope_parameters", ""))
    if "'dynamic'" in rope_parameters or "'longrope'" in rope_parameters:
        raise PackingUnsupportedError("its position encoding depends on the sequence's length")
    return [
        layer.sliding_window if kind == "sliding_attention" else None for kind, layer in zip(kinds, layers, strict=True)
    ]


def _group_for_attention(chunks: Sequence[Chunk], max_cells: int) -> list[list[Chunk]]:
    """Group single tokens of sequences of similar length, shortest first. Each longer chunk is a group of its own.

    An attention call copies each sequence's cells, even shared ones, so `max_cells` bounds a group's padded size.
    """
    single_tokens = [chunk for chunk in chunks if len(chunk.tokens) == 1]
    groups: list[list[Chunk]] = []
    for chunk in sorted(single_tokens, key=lambda chunk: chunk.start):
        if groups and _can_join(groups[-1], chunk, max_cells):
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    return groups + [[chunk] for chunk in chunks if len(chunk.tokens) > 1]


def _can_join(group: list[Chunk], chunk: Chunk, max_cells: int) -> bool:
    has_similar_length = chunk.start <= _PADDING_FACTOR * group[0].start + _PADDING_MARGIN
    padded_cells = (len(group) + 1) * (chunk.start + 1)
    return has_similar_length and padded_cells <= max_cells
