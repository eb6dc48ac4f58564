"""Initializes llama.cpp, and wraps the few calls that its Python bindings lack or leave raw."""

import ctypes
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp

from modelserver_core.spec.status import ModelServerError
from modelserver_serving.runners.interface import Chunk

log = logging.getLogger(__name__)

Handle = Any
"""A pointer to one of llama.cpp's opaque structures."""

# Values of ggml's enums.
_LOG_LEVEL_ERROR = 4
_CPU_DEVICE_TYPE = 0
_GPU_DEVICE_TYPES = (1, 2)  # Discrete and integrated.

_WINDOW_ONLY: Handle = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

_recent_errors: deque[str] = deque(maxlen=3)


@dataclass(frozen=True)
class Gpu:
    """A GPU that llama.cpp can use."""

    name: str
    free_bytes: int
    device: Handle


def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _LOG_LEVEL_ERROR:
        _recent_errors.append(line)
    log.debug("%s", line)


_log_callback = llama_cpp.llama_log_callback(_on_log)


def capture_log(set_callback: Callable[[Any, Any], None]) -> None:
    """Have a library of llama.cpp's, which would write to standard error, log as the rest does."""
    set_callback(_log_callback, ctypes.c_void_p(0))


def last_error() -> str:
    """Return the last of `last_errors` alone."""
    return _recent_errors[-1] if _recent_errors else "it gave no reason"


def last_errors() -> str:
    """Return the last errors that llama.cpp logged. Its calls report a failure without the cause."""
    return "; ".join(_recent_errors) or "it gave no reason"


@functools.cache
def start() -> ctypes.CDLL:
    """Initialize llama.cpp once, and return the library through which ggml's functions are called."""
    capture_log(llama_cpp.llama_log_set)
    # Through libllama, to reach the ggml that it is linked to. Opening one by path gives a second, empty registry.
    ggml: ctypes.CDLL = llama_cpp.llama_cpp._lib
    # A portable build keeps one library for each processor generation here, and picks the best.
    variants = Path(llama_cpp.__file__).parent.parent / "bin"
    if any(variants.glob("libggml-*")):
        ggml.ggml_backend_load_all_from_path(bytes(variants))
    llama_cpp.llama_backend_init()
    log.debug("%s", llama_cpp.llama_print_system_info().decode())
    return ggml


def gpus() -> list[Gpu]:
    """List the GPUs, with the memory that each has free now."""
    ggml = start()
    found = []
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    ggml.ggml_backend_dev_description.restype = ctypes.c_char_p
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        if ggml.ggml_backend_dev_type(device) in _GPU_DEVICE_TYPES:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            ggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            found.append(Gpu(ggml.ggml_backend_dev_description(device).decode(), free.value, device))
    return found


def cpu() -> Handle:
    """Return ggml's CPU device."""
    ggml = start()
    ggml.ggml_backend_dev_by_type.restype = ctypes.c_void_p
    return ggml.ggml_backend_dev_by_type(_CPU_DEVICE_TYPE)


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def keep_on_cpu(params: Handle, pattern: str) -> None:
    """Set a model's `params` to keep the tensors whose names contain the regular expression in main memory."""
    ggml = start()
    ggml.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
    # The list ends with an empty entry.
    overrides = (_TensorOverride * 2)(_TensorOverride(pattern.encode(), ggml.ggml_backend_cpu_buffer_type()))
    params.tensor_buft_overrides = ctypes.cast(overrides, ctypes.c_void_p)


def rpc_function(name: str, prototype: Any) -> Any:
    """Return the function `ggml_backend_rpc_<name>`, as the ctypes function type `prototype`."""
    ggml = start()
    ggml.ggml_backend_reg_by_name.restype = ctypes.c_void_p
    ggml.ggml_backend_reg_get_proc_address.restype = ctypes.c_void_p
    # Through the registry, since a portable build loads the RPC backend as a library of its own.
    registry = ggml.ggml_backend_reg_by_name(b"RPC")
    if not registry:
        raise ModelServerError("LoadFailed", 'Sharding needs llama-cpp-python built with CMAKE_ARGS="-DGGML_RPC=ON".')
    address = ggml.ggml_backend_reg_get_proc_address(ctypes.c_void_p(registry), f"ggml_backend_rpc_{name}".encode())
    return prototype(address)


class _GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def has_quantized_tensors(file: Path) -> bool:
    """Whether a GGUF file has any quantized tensor. False for an invalid file, whose error comes when it is loaded."""
    ggml = start()
    ggml.gguf_init_from_file.restype = ctypes.c_void_p
    ggml.ggml_is_quantized.restype = ctypes.c_bool
    header = ctypes.c_void_p(ggml.gguf_init_from_file(bytes(file), _GgufParams(no_alloc=True)))
    if not header:
        return False
    count = ggml.gguf_get_n_tensors(header)
    types = {ggml.gguf_get_tensor_type(header, ctypes.c_int64(index)) for index in range(count)}
    ggml.gguf_free(header)
    return any(map(ggml.ggml_is_quantized, types))


def metadata(model: Handle, key: str) -> str | None:
    """Return one value from the GGUF header. `{arch}` in the key stands for the model's architecture."""
    if "{arch}" in key:
        key = key.format(arch=metadata(model, "general.architecture"))
    buffer = ctypes.create_string_buffer(256)
    found = llama_cpp.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer)) >= 0
    return buffer.value.decode(errors="replace") if found else None


class Context:
    """A llama.cpp context with its reusable batch."""

    def __init__(self, model: Handle, params: llama_cpp.llama_context_params) -> None:
        self.handle: Handle = llama_cpp.llama_init_from_model(model, params)
        if not self.handle:
            raise RuntimeError(f"llama.cpp could not set up its cache: {last_errors()}")
        self.memory: Handle = llama_cpp.llama_get_memory(self.handle)
        """The KV cache or recurrent state. An encoder-only model has none."""
        self._batch: Handle = llama_cpp.llama_batch_ext_init(self.handle)

    def compute(self, chunks: Iterable[tuple[int, int, list[int], int]]) -> None:
        """Run one batch. A chunk is a sequence id, a first position, tokens, and how many of the last need logits."""
        batch = self._batch
        position = llama_cpp.llama_pos()
        pointer: Handle = ctypes.pointer(position)
        llama_cpp.llama_batch_ext_clear(batch)
        for sequence, start, tokens, outputs in chunks:
            for offset, token in enumerate(tokens):
                index = llama_cpp.llama_batch_ext_add_token(batch, sequence, token)
                if index < 0:
                    raise RuntimeError(f"llama.cpp refused a token ({index})")
                position.value = start + offset
                llama_cpp.llama_batch_ext_set_pos(batch, index, pointer)
                if offset >= len(tokens) - outputs:
                    llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
        self._process()

    def compute_with_images(self, chunks: Sequence[Chunk]) -> None:
        """Run one batch in which embeddings take the place of some tokens."""
        batch = self._batch
        llama_cpp.llama_batch_ext_clear(batch)
        for chunk in chunks:
            embeddings = chunk.embeddings_by_offset()
            for offset, token in enumerate(chunk.tokens):
                if offset in embeddings:
                    row = embeddings[offset]
                    values = ctypes.cast(row.ctypes.data, ctypes.POINTER(ctypes.c_float))
                    embedding = llama_cpp.llama_embd(values, 1, row.size)
                    index = llama_cpp.llama_batch_ext_add_embd(batch, chunk.sequence, embedding)
                else:
                    index = llama_cpp.llama_batch_ext_add_token(batch, chunk.sequence, token)
                if index < 0:
                    raise RuntimeError(f"llama.cpp refused a token ({index})")
                position = [chunk.start + offset] * 3 if chunk.positions is None else chunk.positions[offset].tolist()
                # M-RoPE has a fourth dimension, which no model uses.
                positions: Handle = (llama_cpp.llama_pos * 4)(*position)
                llama_cpp.llama_batch_ext_set_pos(batch, index, positions)
                if offset >= len(chunk.tokens) - chunk.outputs:
                    llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
        self._process()

    def _process(self) -> None:
        kind = llama_cpp.LLAMA_PROCESS_TYPE_DECODE if self.memory else llama_cpp.LLAMA_PROCESS_TYPE_ENCODE
        if status := llama_cpp.llama_process(self.handle, kind, self._batch):
            raise RuntimeError(f"llama.cpp failed to compute ({status}): {last_errors()}")

    def cached_bytes(self, sequence: int) -> int:
        """Return the size of all that is cached for a sequence."""
        size: int = llama_cpp.llama_state_seq_get_size(self.handle, sequence)
        return size

    def window_bytes(self, sequence: int) -> int:
        """Return the part of `cached_bytes` that is in sliding-window layers or in a recurrent state."""
        size: int = llama_cpp.llama_state_seq_get_size_ext(self.handle, sequence, _WINDOW_ONLY)
        return size

    def unshare_window(self, sequence: int) -> None:
        """Give a sequence its own copy of its last window, and nothing older, in the sliding-window layers."""
        buffer: Handle = (ctypes.c_uint8 * self.window_bytes(sequence))()
        arguments = (self.handle, buffer, len(buffer), sequence, _WINDOW_ONLY)
        was_saved = llama_cpp.llama_state_seq_get_data_ext(*arguments)
        if not was_saved or not llama_cpp.llama_state_seq_set_data_ext(*arguments):
            raise RuntimeError(f"llama.cpp could not copy a sliding window: {last_errors()}")

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self.handle)
