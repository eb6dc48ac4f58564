"""Loads the native CPU kernels: matrix products, attention and LoRA for llama.cpp, and sampling. Internal."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

LIBRARY = Path(__file__).with_name("libkernels.so")
# The build leaves this in place of the library.
BUILD_ERROR = Path(__file__).with_name("build-error.txt")
INSTRUCTION_SETS = ("avx512-vnni", "avx2")
"""The fastest comes first."""
INSTRUCTION_SET_VARIABLE = "MODELSERVER_INSTRUCTION_SET"
NO_TOKEN = -1
LOW_RANK_RUN = 16
"""Both sides of a matrix that the kernels adapt must be multiples of this."""


class KernelsUnavailableError(Exception):
    """The message completes "ModelServer's kernels are not in use: "."""


class OperationCounts(ctypes.Structure):
    """How many operations of each kind the kernels have computed in this process."""

    _fields_ = (("matmuls", ctypes.c_int64), ("attentions", ctypes.c_int64))


class Draw(ctypes.Structure):
    """One row of logits, and all that its token depends on. src/sampling.h describes the fields."""

    _fields_ = (
        ("logits", ctypes.c_void_p),
        ("allowed", ctypes.c_void_p),
        ("history", ctypes.c_void_p),
        ("biased_tokens", ctypes.c_void_p),
        ("biases", ctypes.c_void_p),
        ("point", ctypes.c_double),
        ("top_p", ctypes.c_double),
        ("vocabulary_size", ctypes.c_int32),
        ("prompt_length", ctypes.c_int32),
        ("history_length", ctypes.c_int32),
        ("bias_count", ctypes.c_int32),
        ("top_k", ctypes.c_int32),
        ("temperature", ctypes.c_float),
        ("min_p", ctypes.c_float),
        ("presence_penalty", ctypes.c_float),
        ("frequency_penalty", ctypes.c_float),
        ("repetition_penalty", ctypes.c_float),
    )


class LowRankUpdate(ctypes.Structure):
    """What a LoRA adapter adds to one matrix product. src/simd/kernels.h describes the fields."""

    _fields_ = (
        ("weight", ctypes.c_char_p),
        ("a", ctypes.c_void_p),
        ("b", ctypes.c_void_p),
        ("rank", ctypes.c_int32),
        ("inputs", ctypes.c_int32),
        ("outputs", ctypes.c_int32),
    )


class AdaptedChunk(ctypes.Structure):
    """Neighbouring tokens of a batch, and their adapter. src/adapters.h describes the fields."""

    _fields_ = (
        ("updates", ctypes.POINTER(LowRankUpdate)),
        ("update_count", ctypes.c_int32),
        ("tokens", ctypes.c_int32),
        ("outputs", ctypes.c_int32),
    )


class AdapterMismatchError(RuntimeError):
    """llama.cpp has computed an adapted matrix product in a shape that the kernels cannot follow."""


class Kernels:
    """The native library's kernels for one instruction set."""

    def __init__(self, instruction_set: str | None = None, library: Path = LIBRARY) -> None:
        """Open the library for the given instruction set, else the environment's, else the processor's best."""
        self._library = _open_library(library)
        wanted = instruction_set or os.environ.get(INSTRUCTION_SET_VARIABLE)
        if wanted and wanted not in INSTRUCTION_SETS:
            raise KernelsUnavailableError(f"{INSTRUCTION_SET_VARIABLE} must be {' or '.join(INSTRUCTION_SETS)}")
        candidates = (wanted,) if wanted else INSTRUCTION_SETS
        for name in candidates:
            if table := self._library.modelserver_kernels(name.encode()):
                self.instruction_set: str = name
                self._function_table = ctypes.c_void_p(table)
                return
        raise KernelsUnavailableError(f"this processor lacks {candidates[-1]}")

    def plug_in(self, ggml: ctypes.CDLL, cpu_device: int) -> None:
        """Make the models and contexts that llama.cpp creates from now on use the kernels."""
        handle = ctypes.c_void_p(ggml._handle)
        if reason := self._library.modelserver_verify(handle):
            raise KernelsUnavailableError(reason.decode())
        self._library.modelserver_install(handle, ctypes.c_void_p(cpu_device), self._function_table)

    def unplug(self) -> None:
        """Undo `plug_in` for later models. An earlier one must get no new context: its weights are repacked."""
        self._library.modelserver_uninstall()

    @contextlib.contextmanager
    def adapting(self, chunks: Sequence[AdaptedChunk]) -> Iterator[None]:
        """Apply each chunk's adapter to its tokens, in the one batch that this thread computes inside the block."""
        array = (AdaptedChunk * len(chunks))(*chunks)
        self._library.modelserver_begin_adapters(array, len(chunks))
        try:
            yield
        finally:
            failures = self._library.modelserver_end_adapters()
        if failures:
            raise AdapterMismatchError(f"{failures} matrix products did not get their adapter")

    def usage(self) -> OperationCounts:
        usage = OperationCounts()
        self._library.modelserver_usage(ctypes.byref(usage))
        return usage

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        """Return a token for each draw, or NO_TOKEN where the logits are unusable."""
        tokens = (ctypes.c_int32 * len(draws))()
        self._library.modelserver_sample(self._function_table, (Draw * len(draws))(*draws), len(draws), tokens)
        return list(tokens)


def _open_library(path: Path) -> ctypes.CDLL:
    if not path.exists():
        cause = BUILD_ERROR.read_text(encoding="utf-8") if BUILD_ERROR.exists() else f"{path} is missing"
        raise KernelsUnavailableError(f"they were not built, because {cause}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsUnavailableError(f"they cannot be loaded: {error}") from None
    library.modelserver_kernels.restype = ctypes.c_void_p
    library.modelserver_verify.restype = ctypes.c_char_p
    return library
