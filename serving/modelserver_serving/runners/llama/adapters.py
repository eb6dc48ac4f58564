"""LoRA adapters on llama.cpp.

Where our kernels compute the model, they apply each sequence's adapter within one batch. Elsewhere llama.cpp does,
which takes one adapter for the whole batch.
"""

import contextlib
import ctypes
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import llama_cpp
import numpy as np

from modelserver_kernels import LOW_RANK_RUN, AdaptedChunk, AdapterMismatchError, Kernels, LowRankUpdate
from modelserver_serving.runners.buffers import reclaimable_buffer
from modelserver_serving.runners.interface import Adapter, Bytes, Floats
from modelserver_serving.runners.llama import library, plugin
from modelserver_serving.runners.llama.library import Context, Handle
from modelserver_serving.runners.llama.tokenizer import LlamaTokenizer

# How many adapters llama.cpp holds in its own memory. Any other is read from its file again when its turn comes.
_MAX_OPEN = 4
_TRIAL_TEXT = "The quick brown fox jumps"
_TRIAL_LENGTH = 4
# Rounding makes a quantized model's logits jump at any change. An adapter that is this much stronger shows how far.
_NUDGED_SCALE = 1.02
_TRIAL_NOISE_FACTOR = 4
_TRIAL_SHARE_OF_EFFECT = 0.3


@dataclass(eq=False)
class FileAdapter:
    """An adapter that llama.cpp applies."""

    file: IO[bytes]
    is_batchable = False

    @property
    def path(self) -> str:
        """A path to the file, which may have no name."""
        self.file.seek(0)
        return f"/dev/fd/{self.file.fileno()}"

    def __del__(self) -> None:
        self.file.close()


@dataclass(eq=False)
class KernelAdapter:
    """An adapter that our kernels apply."""

    updates: ctypes.Array[LowRankUpdate]
    weights: Bytes
    """What `updates` point into."""
    is_batchable = True


class Adapters:
    """Loads adapters for one model, and applies them to its batches. `kernels` is None unless they compute it."""

    def __init__(self, model: Handle, kernels: Kernels | None) -> None:
        self._model = model
        self._kernels = kernels
        # llama.cpp's model keeps a list of open adapters, which a step reads.
        self._model_lock = threading.Lock()
        self._open: OrderedDict[FileAdapter, Handle] = OrderedDict()
        self._trial_results: dict[bytes, bool] = {}

    def load(self, path: Path) -> Adapter:
        """Open a GGUF file or a PEFT folder. Raises InvalidInputError."""
        from modelserver_serving.runners import lora_files  # Late, since `gguf` takes long to import.

        adapter = FileAdapter(self._convert(path) if path.is_dir() else path.open("rb"))
        file = lora_files.GgufAdapter(adapter.path)
        if file.architecture != self._architecture:
            raise lora_files.wrong_base(f"it is for {file.architecture}, and this one is {self._architecture}")
        shapes = {matrix.name: (matrix.a.shape, matrix.b.shape) for matrix in file.matrices()}
        with self._model_lock:
            handle = llama_cpp.llama_adapter_lora_init(self._model, adapter.path.encode())
        if not handle:
            cause = library.last_error().rpartition("adapter: ")[2].partition(" (hint")[0]
            raise lora_files.wrong_base(cause)
        try:
            if self._kernels is None or not all(_kernels_cover(name, *shapes[name]) for name in shapes):
                return adapter
            packed = _pack(adapter, shapes)
            return packed if self._passes_trial(packed, handle) else adapter
        finally:
            with self._model_lock:
                llama_cpp.llama_adapter_lora_free(handle)

    @contextlib.contextmanager
    def applied(self, context: Context, chunks: Sequence[tuple[Adapter | None, int, int]]) -> Iterator[None]:
        """Apply adapters to the batch that is computed in the block. A chunk is its adapter, tokens and outputs."""
        with self._model_lock:
            first_adapter = chunks[0][0]
            _set_adapter(context, self._opened(first_adapter) if isinstance(first_adapter, FileAdapter) else None)
            if self._kernels and any(isinstance(adapter, KernelAdapter) for adapter, _, _ in chunks):
                with self._kernels.adapting([_adapted_chunk(*chunk) for chunk in chunks]):
                    yield
            else:
                yield

    @property
    def _architecture(self) -> str:
        return library.metadata(self._model, "general.architecture") or ""

    def _convert(self, folder: Path) -> IO[bytes]:
        from modelserver_serving.runners import lora_files, lora_names

        heads = lora_names.Heads(
            llama_cpp.llama_model_n_head(self._model), llama_cpp.llama_model_n_head_kv(self._model)
        )
        matrices = (lora_names.to_gguf(matrix, self._architecture, heads) for matrix in lora_files.read_peft(folder))
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            lora_files.write_gguf(f"/dev/fd/{file.fileno()}", self._architecture, matrices)
            on_failure.pop_all()
        return file

    def _opened(self, adapter: FileAdapter) -> Handle:
        """Return llama.cpp's handle on an adapter. The one that it closes for room is not the context's present one."""
        if adapter not in self._open:
            if len(self._open) >= _MAX_OPEN:
                llama_cpp.llama_adapter_lora_free(self._open.popitem(last=False)[1])
            handle = llama_cpp.llama_adapter_lora_init(self._model, adapter.path.encode())
            if not handle:
                raise RuntimeError(f"llama.cpp could not open an adapter again: {library.last_error()}")
            self._open[adapter] = handle
        self._open.move_to_end(adapter)
        return self._open[adapter]

    def _passes_trial(self, adapter: KernelAdapter, handle: Handle) -> bool:
        """Return whether the kernels give llama.cpp's own logits. A model may transform a product's input or result."""
        assert self._kernels is not None
        names = b" ".join(update.weight for update in adapter.updates)
        if self._trial_results.get(names):
            return True
        tokens = LlamaTokenizer(self._model).encode(_TRIAL_TEXT, False)[:_TRIAL_LENGTH]
        with self._model_lock, plugin.plugged_in_again(self._kernels):
            context = Context(self._model, _trial_params())
        with contextlib.closing(context):
            [expected] = self._trial_logits(context, tokens, handle)
            [nudged] = self._trial_logits(context, tokens, handle, _NUDGED_SCALE)
            [base] = self._trial_logits(context, tokens, None)
            try:
                with self._kernels.adapting([_adapted_chunk(owner, len(tokens), 1) for owner in (None, adapter)]):
                    _, adapted = self._compute_logits(context, tokens, sequences=2)
            except AdapterMismatchError:
                return False
        effect, noise = np.linalg.norm(expected - base), _TRIAL_NOISE_FACTOR * np.linalg.norm(nudged - expected)
        is_close = bool(np.linalg.norm(adapted - expected) <= max(noise, _TRIAL_SHARE_OF_EFFECT * effect))
        # An adapter that does next to nothing proves nothing about others.
        self._trial_results[names] = is_close and bool(effect > 2 * noise)
        return is_close

    def _trial_logits(self, context: Context, tokens: list[int], handle: Handle | None, scale: float = 1) -> Floats:
        """Return the logits with an adapter that llama.cpp applies, or with none."""
        with self._model_lock:
            _set_adapter(context, handle, scale)
            llama_cpp.llama_memory_clear(context.memory, False)
            context.compute([(0, 0, tokens[:1], 1)])  # Here, since the first step after a change reads the list.
        return self._compute_logits(context, tokens, sequences=1)

    def _compute_logits(self, context: Context, tokens: list[int], sequences: int) -> Floats:
        llama_cpp.llama_memory_clear(context.memory, False)
        context.compute([(sequence, 0, tokens, 1) for sequence in range(sequences)])
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        logits: Floats = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context.handle), (sequences, size))
        return np.nan_to_num(logits, neginf=0)


def _trial_params() -> Handle:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = 256
    params.n_batch = params.n_ubatch = 16
    params.n_seq_max = 2
    params.kv_unified = True
    # A second team of OpenMP threads would slow the engine's own for good.
    params.n_threads = params.n_threads_batch = 1
    return params


def _set_adapter(context: Context, handle: Handle | None, scale: float = 1) -> None:
    array_type: Handle = llama_cpp.llama_adapter_lora_p_ctypes * 1
    handles = array_type(handle)
    scales: Handle = (ctypes.c_float * 1)(scale)
    llama_cpp.llama_set_adapters_lora(context.handle, handles, 1 if handle else 0, scales)


def _adapted_chunk(adapter: Adapter | None, tokens: int, outputs: int) -> AdaptedChunk:
    if isinstance(adapter, KernelAdapter):
        return AdaptedChunk(adapter.updates, len(adapter.updates), tokens, outputs)
    return AdaptedChunk(None, 0, tokens, outputs)


def _kernels_cover(name: str, a_shape: tuple[int, ...], b_shape: tuple[int, ...]) -> bool:
    """They adapt the layers' plain matrices, and neither experts nor embeddings."""
    is_plain = name.startswith("blk.") and len(a_shape) == len(b_shape) == 2
    return is_plain and a_shape[1] % LOW_RANK_RUN == 0 and b_shape[0] % LOW_RANK_RUN == 0


def _pack(adapter: FileAdapter, shapes: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]) -> KernelAdapter:
    """Lay the matrices out as the kernels read them."""
    from modelserver_serving.runners import lora_files

    buffer = reclaimable_buffer(2 * sum(int(np.prod(a) + np.prod(b)) for a, b in shapes.values()))
    free = buffer.view(np.float16)
    updates = []
    for matrix in lora_files.GgufAdapter(adapter.path).matrices():
        a, b = lora_files.balanced_halves(matrix)
        rank, inputs = a.shape
        packed_a, packed_b, free = np.split(free, [a.size, a.size + b.size])
        packed_a[:] = a.ravel()
        packed_b[:] = b.reshape(-1, LOW_RANK_RUN, rank).swapaxes(1, 2).ravel()
        name = matrix.name.encode()
        updates.append(LowRankUpdate(name, packed_a.ctypes.data, packed_b.ctypes.data, rank, inputs, len(b)))
    updates.sort(key=lambda update: update.weight)
    return KernelAdapter((LowRankUpdate * len(updates))(*updates), buffer)
