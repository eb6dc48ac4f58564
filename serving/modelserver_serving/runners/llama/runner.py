"""Generation on llama.cpp, with one KV cache for all sequences so that a shared prefix is stored once."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

import llama_cpp
import numpy as np

from modelserver_core.sizing.kv_cache import EngineSize
from modelserver_kernels import Kernels
from modelserver_serving.runners.interface import Bytes, Chunk, Floats
from modelserver_serving.runners.llama.adapters import Adapters
from modelserver_serving.runners.llama.library import Context, Handle
from modelserver_serving.runners.llama.microbatch import TILE_ROWS, MicroBatch, plan_microbatches

if TYPE_CHECKING:  # Only a model with images loads libmtmd.
    from modelserver_serving.runners.llama.projector import LlamaProjector


class LlamaRunner:
    """The `Runner` for llama.cpp."""

    def __init__(
        self,
        model: Handle,
        params: llama_cpp.llama_context_params,
        shape: EngineSize,
        on_ggml_cpu: bool,
        reads_other_cells: bool = True,
        kernels: Kernels | None = None,
        projector: "LlamaProjector | None" = None,
    ) -> None:
        """Allocate the KV cache. `on_ggml_cpu` says that llama.cpp's own CPU kernel computes the attention.

        `kernels` are given if they are plugged in for this model.
        """
        # llama.cpp splits a recurrent model's batch in ways that the kernels cannot follow.
        self.adapters = Adapters(model, kernels if shape.can_truncate else None)
        self._projector = projector
        self.reads_other_cells = reads_other_cells
        params.n_ctx = shape.cache_tokens
        params.n_batch = params.n_ubatch = max(shape.batch_tokens, shape.sequences)
        params.n_seq_max = shape.sequences
        params.swa_full = not shape.is_windowed
        # llama.cpp aborts unless it has an output for each sequence.
        params.n_outputs_max = max(shape.batch_outputs, shape.sequences)
        self._context = Context(model, params)
        # Recurrent models split a step by themselves.
        self._splits_steps = on_ggml_cpu and shape.can_truncate and params.flash_attn_type != 0
        self.shape = replace(shape, tile_rows=TILE_ROWS) if self._splits_steps else shape
        self._hidden_size: int = llama_cpp.llama_model_n_embd(model)
        self._sliding_window: int = llama_cpp.llama_model_n_swa(model)
        # A saved sequence has only the last window of its sliding-window layers.
        self.can_truncate_restored = shape.can_truncate and not self._sliding_window
        self._vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def run(self, chunks: Sequence[Chunk]) -> list[Floats]:
        microbatches = self._plan(chunks)
        if len(microbatches) == 1 and microbatches[0].chunks is chunks:
            return self._compute(microbatches[0])

        logits_by_sequence = {}
        for microbatch in microbatches:
            is_last = microbatch is microbatches[-1]
            for chunk, logits in zip(microbatch.chunks, self._compute(microbatch), strict=True):
                # The next micro-batch overwrites llama.cpp's buffer.
                logits_by_sequence[chunk.sequence] = logits if is_last else logits.copy()
        return [logits_by_sequence[chunk.sequence] for chunk in chunks]

    def _plan(self, chunks: Sequence[Chunk]) -> list[MicroBatch]:
        with_images = [chunk for chunk in chunks if chunk.images]
        if with_images and self._projector and self._projector.needs_whole_spans:
            # The text comes last, so that nothing takes the cells that its draft tokens push out of a sliding window.
            groups = [*([chunk] for chunk in with_images), [chunk for chunk in chunks if not chunk.images]]
            return [MicroBatch(0, group, is_joint=False) for group in groups if group]
        # A later micro-batch could take the cells that draft tokens have pushed out of a sliding window.
        may_be_cut_back = self._sliding_window and any(chunk.outputs > 1 for chunk in chunks)
        if with_images or may_be_cut_back or not self._splits_steps:
            return [MicroBatch(0, chunks, is_joint=False)]
        return plan_microbatches(chunks, self._hidden_size)

    def _compute(self, microbatch: MicroBatch) -> list[Floats]:
        """Run one micro-batch, and return each chunk's logits as a view of llama.cpp's buffer."""
        chunks = microbatch.chunks
        if any(chunk.images for chunk in chunks):
            self._compute_with_images(chunks)
        else:
            self._compute_text(chunks, microbatch.is_joint)

        ends = list(accumulate(chunk.outputs for chunk in chunks))
        if ends[-1]:
            pointer = llama_cpp.llama_get_logits(self._context.handle)
            logits = np.ctypeslib.as_array(pointer, (ends[-1], self._vocabulary_size))
        else:
            logits = np.empty((0, self._vocabulary_size), np.float32)
        return [logits[end - chunk.outputs : end] for chunk, end in zip(chunks, ends, strict=True)]

    def _compute_text(self, chunks: Sequence[Chunk], is_joint: bool) -> None:
        adapters = [chunk.adapter for chunk in chunks]
        inputs = [(chunk.sequence, _first_position(chunk), chunk.tokens, chunk.outputs) for chunk in chunks]
        sequence, start, tokens, outputs = inputs[-1]
        if is_joint and outputs < len(tokens):
            # Moving the last chunk's first token to the front keeps llama.cpp from separating equally long chunks.
            inputs[-1] = (sequence, start + 1, tokens[1:], outputs)
            inputs.insert(0, (sequence, start, tokens[:1], 0))
            adapters.insert(0, adapters[-1])
        sizes = [
            (adapter, len(tokens), outputs) for adapter, (_, _, tokens, outputs) in zip(adapters, inputs, strict=True)
        ]
        with self.adapters.applied(self._context, sizes):
            self._context.compute(inputs)

    def _compute_with_images(self, chunks: Sequence[Chunk]) -> None:
        assert self._projector is not None
        sizes = [(chunk.adapter, len(chunk.tokens), chunk.outputs) for chunk in chunks]
        llama_cpp.llama_set_causal_attn(self._context.handle, not self._projector.is_bidirectional)
        with self.adapters.applied(self._context, sizes):
            self._context.compute_with_images(chunks)
        llama_cpp.llama_set_causal_attn(self._context.handle, True)

    def holds(self, sequence: int, length: int) -> bool:
        if not self.shape.can_truncate or not self._sliding_window:
            return True
        # Cells that have left a sliding window may have been given to other tokens.
        oldest: int = llama_cpp.llama_memory_seq_pos_min(self._context.memory, sequence)
        # The window includes the next token itself.
        return 0 <= oldest <= max(0, length + 1 - self._sliding_window)

    def copy(self, source: int, target: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._context.memory, source, target, 0, length)
        if self.shape.is_windowed:
            # llama.cpp never reuses a cell that sequences share, and a windowed cache has none to spare.
            self._context.unshare_window(target)

    def truncate(self, sequence: int, length: int) -> None:
        # From -1 removes the whole sequence, which works for a recurrent state too.
        if not llama_cpp.llama_memory_seq_rm(self._context.memory, sequence, length or -1, -1):
            raise RuntimeError("llama.cpp could not cut a sequence back")

    def state_size(self, sequence: int, cells: list[int]) -> int:
        return self._context.cached_bytes(sequence)

    def save(self, sequence: int, cells: list[int], state: Bytes) -> bool:
        return bool(llama_cpp.llama_state_seq_get_data(self._context.handle, _pointer(state), state.size, sequence))

    def restore(self, sequence: int, cells: list[int], state: Bytes) -> bool:
        if llama_cpp.llama_state_seq_set_data(self._context.handle, _pointer(state), state.size, sequence):
            return True
        self.truncate(sequence, 0)
        return False

    def erase(self) -> None:
        llama_cpp.llama_memory_clear(self._context.memory, True)


def _first_position(chunk: Chunk) -> int:
    return chunk.start if chunk.positions is None else int(chunk.positions[0, 0])


def _pointer(buffer: Bytes) -> Handle:
    # Not `data_as`, whose reference cycle would keep the buffer until the next garbage collection.
    return ctypes.cast(buffer.ctypes.data, ctypes.POINTER(ctypes.c_uint8))
