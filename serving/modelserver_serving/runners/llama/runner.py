"""Generation on llama.cpp, with one KV cache for all sequences so that a shared prefix is stored once."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import llama_cpp
import numpy as np

from modelserver_core.sizing.kv_cache import EngineSize
from modelserver_serving.runners.interface import Bytes, Chunk, Floats
from modelserver_serving.runners.llama.library import Context, Handle
from modelserver_serving.runners.llama.microbatch import TILE_ROWS, MicroBatch, plan_microbatches


class LlamaRunner:
    """The `Runner` for llama.cpp."""

    def __init__(
        self,
        model: Handle,
        params: llama_cpp.llama_context_params,
        shape: EngineSize,
        on_ggml_cpu: bool,
        reads_other_cells: bool = True,
    ) -> None:
        """Allocate the KV cache. `on_ggml_cpu` says that llama.cpp's own CPU kernel computes the attention."""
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
        # A later micro-batch could take the cells that draft tokens have pushed out of a sliding window.
        may_be_cut_back = self._sliding_window and any(chunk.outputs > 1 for chunk in chunks)
        if may_be_cut_back or not self._splits_steps:
            return self._compute(MicroBatch(0, chunks, is_joint=False))
        microbatches = plan_microbatches(chunks, self._hidden_size)
        logits_by_sequence = {}
        for microbatch in microbatches:
            is_last = microbatch is microbatches[-1]
            for chunk, logits in zip(microbatch.chunks, self._compute(microbatch), strict=True):
                # The next micro-batch overwrites llama.cpp's buffer.
                logits_by_sequence[chunk.sequence] = logits if is_last else logits.copy()
        return [logits_by_sequence[chunk.sequence] for chunk in chunks]

    def _compute(self, microbatch: MicroBatch) -> list[Floats]:
        """Run one micro-batch, and return each chunk's logits as a view of llama.cpp's buffer."""
        chunks = microbatch.chunks
        inputs = [(chunk.sequence, chunk.start, chunk.tokens, chunk.outputs) for chunk in chunks]
        sequence, start, tokens, outputs = inputs[-1]
        if microbatch.is_joint and outputs < len(tokens):
            # Moving the last chunk's first token to the front keeps llama.cpp from separating equally long chunks.
            inputs[-1] = (sequence, start + 1, tokens[1:], outputs)
            inputs.insert(0, (sequence, start, tokens[:1], 0))
        self._context.compute(inputs)

        ends = list(accumulate(chunk.outputs for chunk in chunks))
        if ends[-1]:
            pointer = llama_cpp.llama_get_logits(self._context.handle)
            logits = np.ctypeslib.as_array(pointer, (ends[-1], self._vocabulary_size))
        else:
            logits = np.empty((0, self._vocabulary_size), np.float32)
        return [logits[end - chunk.outputs : end] for chunk, end in zip(chunks, ends, strict=True)]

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


def _pointer(buffer: Bytes) -> Handle:
    # Not `data_as`, whose reference cycle would keep the buffer until the next garbage collection.
    return ctypes.cast(buffer.ctypes.data, ctypes.POINTER(ctypes.c_uint8))
