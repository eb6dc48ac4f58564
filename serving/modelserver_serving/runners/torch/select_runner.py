"""Picks the runner for a model by trying each against the model's plain forward pass."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from modelserver_core.sizing.kv_cache import DEFAULT_CONTEXT_CAP, GATHER_FACTOR, EngineSize, MemoryNeeds
from modelserver_serving.runners.interface import Chunk, Floats, Runner
from modelserver_serving.runners.torch.packed import PackedRunner, PackingUnsupportedError
from modelserver_serving.runners.torch.sequential import SequentialRunner

if TYPE_CHECKING:
    from modelserver_serving.runners.torch.projector import TransformersProjector


log = logging.getLogger(__name__)

_TRIAL_SHAPE = EngineSize(
    context_length=32, concurrency=2, cache_tokens=32, sequences=3, batch_tokens=32, batch_outputs=32
)
_TRIAL_TOKENS = 8


def trained_context(config: Any) -> int:
    """Return the context length that the model was trained for, under whichever name its config has it."""
    for name in ("max_position_embeddings", "max_seq_len", "context_length"):
        length: int = getattr(config, name, None) or 0
        if length > 0:
            return length
    return DEFAULT_CONTEXT_CAP


def select_runner(
    model: Any,
    tokens: list[int],
    fit: Callable[[MemoryNeeds], EngineSize],
    projector: "TransformersProjector | None" = None,
) -> Runner:
    """Return a packed runner if that gives the model's own logits, and else a sequential one.

    `tokens` are eight or more tokens of ordinary text. `fit` sizes the KV cache for the measured needs.
    """
    trial = _Trial(model, tokens[:_TRIAL_TOKENS])
    needs = MemoryNeeds(trained_context(model.config.get_text_config()), trial.vocabulary_size, token_bytes=0)
    if packed := _try_packed_runner(model, trial, projector):
        packed.resize(fit(replace(needs, token_bytes=int(packed.token_bytes * GATHER_FACTOR))))
        return packed

    probe = SequentialRunner(model, _TRIAL_SHAPE)
    try:
        probe.resumes_in_chunks = trial.passes(probe)
    except (ValueError, IndexError, RuntimeError):
        probe.resumes_in_chunks = False
    sizes = []
    for length in (4, 5):
        sequence = length  # Any id that the trial has not used.
        probe.run([Chunk(sequence, 0, tokens[:length], 1, [])])
        sizes.append(probe.state_bytes(sequence))
    needs = replace(
        needs, token_bytes=sizes[1] - sizes[0], state_bytes=sizes[0], can_truncate=False, shares_cells=False
    )
    runner = SequentialRunner(model, fit(needs), projector)
    runner.resumes_in_chunks = probe.resumes_in_chunks
    return runner


class _Trial:
    """Compares a runner's logits for a few tokens with those of the model's plain forward pass."""

    def __init__(self, model: Any, tokens: list[int]) -> None:
        self._tokens = tokens
        with torch.inference_mode():
            logits = model(input_ids=torch.tensor([tokens], device=model.device)).logits[0]
            self._expected: Floats = logits.float().cpu().numpy()
        self.vocabulary_size: int = self._expected.shape[1]
        # Half precision leaves differences of a few percent. A layer that mixes sequences leaves far more.
        self._tolerance = 1e-3 if model.dtype == torch.float32 else 0.1

    def passes(self, runner: Runner) -> bool:
        """Feed the tokens in uneven chunks, each behind a chunk of another sequence, and compare the logits."""
        other_tokens = self._tokens[::-1]
        rows = []
        for start, end in ((0, 3), (3, 7), (7, 8)):
            other = Chunk(0, start, other_tokens[start:end], outputs=1, cells=list(range(8)))
            own = Chunk(1, start, self._tokens[start:end], outputs=end - start, cells=list(range(8, 16)))
            _, logits = runner.run([other, own])
            rows.append(logits)
        difference = np.linalg.norm(np.concatenate(rows) - self._expected)
        return bool(difference <= self._tolerance * np.linalg.norm(self._expected))


def _try_packed_runner(model: Any, trial: _Trial, projector: "TransformersProjector | None") -> PackedRunner | None:
    """Return a packed runner that has passed the trial, or restore the model's own attention and return None."""
    own_attention = model.config._attn_implementation
    try:
        runner = PackedRunner(model, _TRIAL_SHAPE, projector)
        if not trial.passes(runner):
            raise PackingUnsupportedError("packing changes its output")
    except (PackingUnsupportedError, AttributeError, TypeError, ValueError, IndexError, RuntimeError) as error:
        log.info("This model runs one sequence at a time, since %s", error)
        model.set_attn_implementation(own_attention)
        return None
    return runner
