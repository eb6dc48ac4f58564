"""The interfaces through which the engine uses a model library."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from modelserver_core.sizing.kv_cache import EngineSize
from modelserver_serving.runners.recommended_sampling import RecommendedSampling
from modelserver_serving.runners.shard_layout import ShardLayout
from modelserver_serving.runners.vocabulary import Vocabulary

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


class InvalidInputError(Exception):
    """The request is at fault, not the engine."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


class UnusableOutputError(Exception):
    """The model has computed values that are not finite. That is the server's fault."""


class Chunk(NamedTuple):
    """Tokens to append to one sequence."""

    sequence: int
    start: int
    tokens: list[int]
    outputs: int
    """How many of the last tokens need logits."""
    cells: list[int]
    """The KV cache cell of each position of the sequence, at least to the end of this chunk."""


class Runner(Protocol):
    """A generative model with its KV cache. The scheduler decides what goes into the cache, and where."""

    shape: EngineSize
    reads_other_cells: bool
    """Whether attention reads the cells of other sequences and masks them, so that a NaN in any cell can spread."""

    def run(self, chunks: Sequence[Chunk]) -> list[Floats]:
        """Compute one step. Each chunk gets `outputs` rows of logits, valid until the next step."""

    def holds(self, sequence: int, length: int) -> bool:
        """Whether the KV cache still has all that is needed to continue the sequence after `length` tokens."""

    def copy(self, source: int, target: int, length: int) -> None:
        """Start the empty sequence `target` with the first `length` tokens of `source`."""

    def truncate(self, sequence: int, length: int) -> None:
        """Keep only the first `length` tokens. A runner that cannot rewind accepts only zero."""

    def erase(self) -> None:
        """Overwrite the KV cache, which holds no sequence. It is needed only with `reads_other_cells`."""


@runtime_checkable
class StateSaver(Protocol):
    """A runner that can copy a sequence out of its KV cache, and back in. `cells` are the sequence's."""

    can_truncate_restored: bool
    """Whether a restored sequence can be reused from any length, and not only whole."""

    def state_size(self, sequence: int, cells: list[int]) -> int:
        """Return the bytes that `save` writes."""

    def save(self, sequence: int, cells: list[int], state: Bytes) -> bool:
        """Fill `state`, and return whether that worked."""

    def restore(self, sequence: int, cells: list[int], state: Bytes) -> bool:
        """Fill an empty sequence. If that fails, it stays empty."""


class Tokenizer(Protocol):
    """A model's tokenizer. Any thread may use it."""

    size: int

    def encode(self, text: str, add_special: bool) -> list[int]:
        """Tokenize `text`. Control tokens that are written out in it become those tokens."""

    def decode(self, tokens: list[int]) -> str:
        """Turn tokens back into text."""

    def table(self) -> Vocabulary:
        """Return the vocabulary, for the API process."""


class Passage(NamedTuple):
    """One tokenized input of an encoder."""

    tokens: list[int]
    second_start: int | None = None
    """In a pair of texts, where the second begins."""


class Encoder(Protocol):
    """An embedding or reranking model."""

    context_length: int

    def tokenize(self, text: str, second: str | None, truncate: bool) -> Passage:
        """Tokenize a text or, for reranking, a pair of texts. Control tokens in them stay plain text."""

    def run(self, passages: Sequence[Passage]) -> Floats:
        """Return a pooled vector for each passage or, from a reranker, its logits."""


@dataclass(frozen=True)
class Generator:
    """A loaded model that generates text."""

    runner: Runner
    tokenizer: Tokenizer
    device: str
    task: Literal["generate"] = "generate"
    layout: ShardLayout = field(default_factory=ShardLayout)
    sampling: RecommendedSampling = field(default_factory=RecommendedSampling)


@dataclass(frozen=True)
class EncoderModel:
    """A loaded model that embeds or reranks."""

    encoder: Encoder
    tokenizer: Tokenizer
    device: str
    task: Literal["embed", "rerank"]
    normalizes: bool
    """Whether embeddings are scaled to unit length."""


Model = Generator | EncoderModel
