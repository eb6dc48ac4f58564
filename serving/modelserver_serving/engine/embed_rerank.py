"""Embeds and reranks, in batches of passages of similar length."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from modelserver_core.protocol.caller import Caller
from modelserver_core.sizing.kv_cache import MAX_PASSAGES, PASSAGE_TOKENS
from modelserver_serving.engine.fair_executor import FairExecutor
from modelserver_serving.engine.messages import Embed, Rerank, Truncation
from modelserver_serving.engine.tokenization import BeforeStep, check_token_ids
from modelserver_serving.runners.interface import (
    Encoder,
    EncoderModel,
    Floats,
    InvalidInputError,
    Passage,
    UnusableOutputError,
)

# No tokenizer averages more characters a token than this, so a longer text need not be tokenized to its end.
_MAX_CHARACTERS_PER_TOKEN = 64
_ATTEMPTS_AT_A_BATCH = 2

_Input = tuple[str | list[int], str | None]
"""A text or its tokens and, for reranking, the second text of the pair."""


class EncoderService:
    """Answers `Embed` and `Rerank` commands with one encoder model, from any number of threads."""

    def __init__(self, model: EncoderModel, truncate: bool) -> None:
        self._model = model
        self._truncate = truncate
        # Callers and their requests take turns on this thread batch by batch, so a large request starves no other.
        self._model_thread = FairExecutor(1)

    def embed(self, command: Embed, before_step: BeforeStep) -> tuple[list[bytes], int]:
        """Return a little-endian float32 vector for each input, and the number of tokens read."""
        passages = self._tokenize_all([(text, None) for text in command.inputs], command.truncation, before_step)
        vectors = self._run_batches(passages, command.caller, before_step)
        dimensions = vectors.shape[1]
        if command.dimensions and command.dimensions > dimensions:
            raise InvalidInputError(f"This model gives {dimensions} dimensions and cannot give {command.dimensions}.")
        vectors = vectors[:, : command.dimensions]
        if self._model.normalizes:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return [vector.astype("<f4").tobytes() for vector in vectors], _count_tokens(passages)

    def rerank(self, command: Rerank, before_step: BeforeStep) -> tuple[list[float], int]:
        """Return a relevance between 0 and 1 for each document, and the number of tokens read."""
        pairs = [(command.query, document) for document in command.documents]
        passages = self._tokenize_all(pairs, command.truncation, before_step)
        logits = self._run_batches(passages, command.caller, before_step).astype(np.float64)
        log_odds = logits[:, 0] if logits.shape[1] == 1 else logits[:, -1] - logits[:, 0]
        relevances = np.exp(-np.logaddexp(0, -log_odds))  # The sigmoid, in a form that cannot overflow.
        return relevances.tolist(), _count_tokens(passages)

    def _tokenize_all(self, inputs: Sequence[_Input], truncation: Truncation, before_step: BeforeStep) -> list[Passage]:
        context_length = self._model.encoder.context_length
        may_truncate = self._truncate if truncation.is_allowed is None else truncation.is_allowed
        cut_at = min(truncation.max_tokens or context_length, context_length) if may_truncate else None
        passages = []
        for index, (first, second) in enumerate(inputs):
            before_step()
            passage = self._tokenize(first, second, index, cut_at)
            if not passage.tokens:
                raise InvalidInputError(f"Input {index} has no tokens.")
            if len(passage.tokens) > context_length:
                raise _too_long_error(index, f"{len(passage.tokens)} tokens > {context_length}")
            if cut_at and len(passage.tokens) > cut_at:
                raise InvalidInputError(f"Input {index} cannot be cut to {cut_at} tokens: the model's own take more.")
            passages.append(passage)
        return passages

    def _tokenize(self, first: str | list[int], second: str | None, index: int, cut_at: int | None) -> Passage:
        encoder = self._model.encoder
        if isinstance(first, list):
            check_token_ids(self._model.tokenizer, first)
            return Passage(first[:cut_at])
        max_characters = encoder.context_length * _MAX_CHARACTERS_PER_TOKEN
        characters = len(first) + len(second or "")
        if characters > max_characters and cut_at is None:
            raise _too_long_error(index, f"{characters} characters > {max_characters}")
        if second is not None:
            second = second[:max_characters]
        return encoder.tokenize(first[:max_characters], second, cut_at)

    def _run_batches(self, passages: list[Passage], caller: Caller, before_step: BeforeStep) -> Floats:
        """Return the encoder's output for each passage, in the order given."""
        outputs: dict[int, Floats] = {}
        for indexes in _batch_by_length(passages):
            before_step()
            batch = [passages[index] for index in indexes]
            rows = self._model_thread.submit(caller, partial(run_batch, self._model.encoder, batch)).result()
            outputs.update(zip(indexes, rows, strict=True))
        return np.stack([outputs[index] for index in range(len(passages))])


def run_batch(encoder: Encoder, batch: Sequence[Passage]) -> Floats:
    """Return the encoder's output. Raises UnusableOutputError if it is not finite, even on a second try."""
    for _ in range(_ATTEMPTS_AT_A_BATCH):
        rows = encoder.run(batch)
        if np.isfinite(rows).all():
            return rows
    raise UnusableOutputError("The model gave values that are not finite.")


def _too_long_error(index: int, comparison: str) -> InvalidInputError:
    message = (
        f"Input {index} is too long: {comparison} maximum. Shorten it, or set `truncate` or spec.embedding.truncate."
    )
    return InvalidInputError(message, "context_length_exceeded")


def _batch_by_length(passages: list[Passage]) -> Iterator[list[int]]:
    """Yield the indexes of each batch's passages, longest passages first."""
    remaining = sorted(range(len(passages)), key=lambda index: -len(passages[index].tokens))
    while remaining:
        longest = len(passages[remaining[0]].tokens)
        size = max(1, min(MAX_PASSAGES, PASSAGE_TOKENS // longest))
        yield remaining[:size]
        del remaining[:size]


def _count_tokens(passages: list[Passage]) -> int:
    return sum(len(passage.tokens) for passage in passages)
