"""Runs each sequence by itself, on the model's own KV cache. Slower than packing, and right for any model."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from modelserver_core.sizing.kv_cache import EngineSize
from modelserver_serving.runners.interface import Chunk, Floats, ImageRows
from modelserver_serving.runners.torch.forward import forward, position_ids

if TYPE_CHECKING:
    from modelserver_serving.runners.torch.projector import TransformersProjector


@dataclass
class _SequenceState:
    tokens: list[int] = field(default_factory=list)
    cache: Any = None


class SequentialRunner:
    """The `Runner` for any model, recurrent ones included. It cannot rewind a sequence."""

    reads_other_cells = False

    def __init__(self, model: Any, shape: EngineSize, projector: "TransformersProjector | None" = None) -> None:
        self.shape = shape
        self.resumes_in_chunks = True
        """False for recurrent layers that can continue from a state only one token at a time."""
        self._model = model
        self._projector = projector
        self._option_names = inspect.signature(model.forward).parameters
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        self._rescales_after = 0
        """The length past which LongRoPE encodes every position differently."""
        if rope.get("rope_type") == "longrope":
            self._rescales_after = rope["original_max_position_embeddings"]
        self._states: dict[int, _SequenceState] = {}

    def state_bytes(self, sequence: int) -> int:
        """Return the size of a sequence's KV cache or recurrent state."""
        return sum(tensor.nbytes for tensor in _find_tensors(self._states[sequence].cache))

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> list[Floats]:
        results = []
        for chunk in chunks:
            state = self._states.setdefault(chunk.sequence, _SequenceState())
            takes_whole_chunk = self.resumes_in_chunks or state.cache is None
            parts = [chunk] if takes_whole_chunk else _single_tokens(chunk)
            logits = torch.cat([self._forward(state, part, max(1, chunk.outputs)) for part in parts])
            results.append(logits[len(logits) - chunk.outputs :].float().cpu().numpy())
        return results

    def holds(self, sequence: int, length: int) -> bool:
        return True

    @torch.inference_mode()
    def copy(self, source: int, target: int, length: int) -> None:
        self._states[target] = copy.deepcopy(self._states[source])

    def truncate(self, sequence: int, length: int) -> None:
        assert length == 0
        del self._states[sequence]

    def erase(self) -> None:
        pass

    def _forward(self, state: _SequenceState, chunk: Chunk, outputs: int) -> Tensor:
        """Append a chunk to its sequence, and return the logits of its last `outputs` tokens."""
        if len(state.tokens) <= self._rescales_after < len(state.tokens) + len(chunk.tokens):
            state.cache = None  # The whole sequence must be recomputed.
        state.tokens += chunk.tokens
        options: dict[str, Any] = {}
        if state.cache is None:
            # A model that keeps no cache reads the whole sequence each time.
            chunk = chunk._replace(tokens=state.tokens)
        else:
            options["cache"] = state.cache
        if "logits_to_keep" in self._option_names:
            options["logits_to_keep"] = outputs
        if chunk.positions is not None:
            options["position_ids"] = position_ids([chunk]).to(self._model.device)
        if chunk.images and self._projector and self._projector.bidirectional_layers:
            name = "mm_token_type_ids" if "mm_token_type_ids" in self._option_names else "token_type_ids"
            options[name] = (torch.arange(len(state.tokens))[None] >= chunk.start).long().to(self._model.device)
        output = forward(self._model, self._projector, [chunk], use_cache=True, **options)
        state.cache = output.get("cache")
        logits: Tensor = output.logits[0, -outputs:]
        return logits


def _single_tokens(chunk: Chunk) -> list[Chunk]:
    embeddings = chunk.embeddings_by_offset()
    return [
        chunk._replace(
            start=chunk.start + offset,
            tokens=[token],
            images=[ImageRows(0, embeddings[offset][None])] if offset in embeddings else (),
            positions=None if chunk.positions is None else chunk.positions[offset : offset + 1],
        )
        for offset, token in enumerate(chunk.tokens)
    ]


def _find_tensors(value: Any, depth: int = 5) -> Iterator[Tensor]:
    """Yield the tensors inside a cache object, whose class differs from model to model."""
    if isinstance(value, Tensor):
        yield value
        return
    if depth == 0:
        return
    members: Iterable[Any]
    if isinstance(value, list | tuple):
        members = value
    elif isinstance(value, dict):
        members = value.values()
    else:
        members = getattr(value, "__dict__", {}).values()
    for member in members:
        yield from _find_tensors(member, depth - 1)
