"""The limits on audio, and the memory and disk that a Whisper model needs to transcribe it."""

from typing import Final

from modelserver_core.sizing.kv_cache import FLOAT32_BYTES, MIB
from modelserver_core.sizing.resolution import Architecture

MAX_AUDIO_SECONDS: Final = 3 * 3600
TOKENS_PER_SECOND: Final = 50
"""Whisper reads a second of audio as this many positions, which count as its input tokens."""
CONCURRENCY: Final = 4
"""How many files take turns at the model. Each holds its samples and its spectrogram in temporary files."""
BEAMS: Final = 5
SCRATCH_BYTES: Final = 2048 * MIB
"""The ephemeral storage to ask for, for uploads and those temporary files."""

_WINDOW_POSITIONS = 30 * TOKENS_PER_SECOND
_AUDIO_BYTES = 256 * MIB


def buffer_bytes(architecture: Architecture) -> int:
    """Return the memory for decoding audio, and for the search over one window of 30 seconds."""
    # Each beam has the window's keys and values in every layer, and the cache copies them once.
    beam_values = 2 * 2 * architecture.layers * _WINDOW_POSITIONS * architecture.width
    attention_scores = 2 * architecture.heads * _WINDOW_POSITIONS**2
    return _AUDIO_BYTES + (BEAMS * beam_values + attention_scores) * FLOAT32_BYTES
