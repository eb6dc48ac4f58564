"""Embeds and reranks, in batches of passages of like length."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np

from modelserver_serving.engine.messages import Embed, Rerank
from modelserver_serving.runners.interface import (
    MAX_PASSAGES,
    PASSAGE_TOKENS,
    BadInput,
    Floats,
    Passage,
    Scorer,
    Tokenizer,
)


class Scoring:
    def __init__(self, model: Scorer, truncate: bool) -> None:
        self._model = model
        self._truncate = truncate
        # Requests take turns on it batch by batch, so a large one does not shut out the rest.
        self._worker = ThreadPoolExecutor(1)

    def embed(self, call: Embed, is_wanted: Callable[[], bool]) -> tuple[list[bytes], int]:
        """Little-endian float32 vectors, and the number of tokens read."""
        passages = [self._passage(item) for item in call.inputs]
        vectors = self._run(passages, is_wanted)
        if call.dimensions not in (None, vectors.shape[1]):
            raise BadInput(f"This model gives {vectors.shape[1]} dimensions and cannot give {call.dimensions}.")
        if self._model.normalizes:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return [vector.astype("<f4").tobytes() for vector in vectors], _count(passages)

    def rerank(self, call: Rerank, is_wanted: Callable[[], bool]) -> tuple[list[float], int]:
        """A relevance between 0 and 1 for each document, and the number of tokens read."""
        passages = [self._model.encoder.passage(call.query, text, self._truncate) for text in call.documents]
        logits = self._run(passages, is_wanted).astype(np.float64)
        odds = logits[:, 0] if logits.shape[1] == 1 else logits[:, -1] - logits[:, 0]
        return np.exp(-np.logaddexp(0, -odds)).tolist(), _count(passages)

    def _passage(self, item: str | list[int]) -> Passage:
        encoder = self._model.encoder
        if isinstance(item, str):
            return encoder.passage(item, None, self._truncate)
        check_tokens(self._model.tokenizer, item)
        return Passage(item[: encoder.context_length] if self._truncate else item)

    def _run(self, passages: list[Passage], is_wanted: Callable[[], bool]) -> Floats:
        limit = self._model.encoder.context_length
        for index, passage in enumerate(passages):
            if not passage.tokens:
                raise BadInput(f"Input {index} has no tokens.")
            if len(passage.tokens) > limit:
                raise BadInput(
                    f"Input {index} is too long: {len(passage.tokens)} tokens > {limit} maximum. "
                    "Shorten it, or set spec.embedding.truncate.",
                    "context_length_exceeded",
                )
        rows: dict[int, Floats] = {}
        for batch in _batches(passages):
            if not is_wanted():
                raise CancelledError
            result = self._worker.submit(self._model.encoder.run, [passages[index] for index in batch]).result()
            rows.update(zip(batch, result, strict=True))
        return np.stack([rows[index] for index in range(len(passages))])


def check_tokens(tokenizer: Tokenizer, tokens: list[int]) -> None:
    if not all(0 <= token < tokenizer.size for token in tokens):
        raise BadInput(f"A token id lies outside this model's vocabulary of {tokenizer.size}.")


def _batches(passages: list[Passage]) -> Iterator[list[int]]:
    order = sorted(range(len(passages)), key=lambda index: -len(passages[index].tokens))
    while order:
        count = max(1, min(MAX_PASSAGES, PASSAGE_TOKENS // len(passages[order[0]].tokens)))
        yield order[:count]
        del order[:count]


def _count(passages: list[Passage]) -> int:
    return sum(len(passage.tokens) for passage in passages)
