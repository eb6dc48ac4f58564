"""Computes Whisper's log-mel spectrogram in blocks. transformers would take gigabytes for an hour of audio."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelserver_serving.runners.buffers import reclaimable_buffer
from modelserver_serving.runners.interface import Floats, Pause

_BLOCK_FRAMES = 12_000
# A frame reads less than this many hops to either side, so a block with this margin equals its part of the whole.
_MARGIN_FRAMES = 2


def log_mel_spectrogram(samples: Floats, extractor: Any, dtype: torch.dtype, pause: Pause) -> Tensor:
    """Return what `extractor` would for the whole audio, as (1, bins, frames). Under 30 s, silence is added."""
    if len(samples) < extractor.n_samples:
        samples = np.pad(samples, (0, extractor.n_samples - len(samples)))
    hop = extractor.hop_length
    frames = len(samples) // hop
    filters = torch.from_numpy(extractor.mel_filters).float().T
    window = torch.hann_window(extractor.n_fft)
    buffer = reclaimable_buffer(len(filters) * frames * dtype.itemsize)
    result = torch.from_numpy(buffer).view(dtype).view(len(filters), frames)
    for start in range(0, frames, _BLOCK_FRAMES):
        end = min(start + _BLOCK_FRAMES, frames)
        first = max(0, start - _MARGIN_FRAMES)
        block = torch.tensor(samples[first * hop : (end + _MARGIN_FRAMES) * hop])
        spectrum = torch.stft(block, extractor.n_fft, hop, window=window, return_complex=True)
        power = spectrum[:, start - first : end - first].abs() ** 2
        result[:, start:end] = (filters @ power).clamp(min=1e-10).log10()
        pause()
    # Whisper was trained on a range of 80 dB below the loudest value, scaled to about [-1, 1].
    return result.clamp_(min=result.max() - 8).add_(4).div_(4)[None]
