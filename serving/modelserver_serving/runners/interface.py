"""The interfaces through which the engine uses a model library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from modelserver_core.sizing.kv_cache import EngineSize
from modelserver_serving.runners.image_span import ImageLayout
from modelserver_serving.runners.recommended_sampling import RecommendedSampling
from modelserver_serving.runners.shard_layout import ShardLayout
from modelserver_serving.runners.transcript import SpeechOptions, Transcript
from modelserver_serving.runners.vocabulary import Vocabulary

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Positions = NDArray[np.int32]
"""For M-RoPE: a row for each token, with its position in time, height and width."""
Pause = Callable[[], None]
"""Called between two pieces of long work. It may wait while others use the processor, or raise to stop the work."""


class InvalidInputError(Exception):
    """The request is at fault, not the engine."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


class UnusableOutputError(Exception):
    """The model has computed values that are not finite. That is the server's fault."""


class Adapter(Protocol):
    """A loaded LoRA adapter. It is freed with its last reference."""

    @property
    def is_batchable(self) -> bool:
        """Whether its chunks can share a step with those of the base model and of other batchable adapters."""


class ImageRows(NamedTuple):
    """Embeddings that take the place of some of a chunk's tokens."""

    offset: int
    embeddings: Floats


class Chunk(NamedTuple):
    """Tokens to append to one sequence."""

    sequence: int
    start: int
    tokens: list[int]
    outputs: int
    """How many of the last tokens need logits."""
    cells: list[int]
    """The KV cache cell of each position of the sequence, at least to the end of this chunk."""
    adapter: Adapter | None = None
    images: Sequence[ImageRows] = ()
    positions: Positions | None = None
    """None if the positions count up from `start`."""

    def embeddings_by_offset(self) -> dict[int, Floats]:
        """Return the embedding of each token that stands for a part of an image."""
        return {rows.offset + number: row for rows in self.images for number, row in enumerate(rows.embeddings)}


class Runner(Protocol):
    """A generative model with its KV cache. The scheduler decides what goes into the cache, and where.

    A `length` counts positions, which are fewer than the tokens after an image with M-RoPE.
    """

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

    def tokenize(self, text: str, second: str | None, cut_at: int | None) -> Passage:
        """Tokenize a text or, for reranking, a pair of texts, to at most `cut_at` tokens. Control tokens stay text."""

    def run(self, passages: Sequence[Passage]) -> Floats:
        """Return a pooled vector for each passage or, from a reranker, its logits."""


class EncodedSpan(NamedTuple):
    """The embeddings of one `ImageSpan`."""

    embeddings: Floats
    positions: Positions | None = None
    """Counted from the span's own position."""


class PreparedImage(Protocol):
    """An image after the model's preprocessing."""

    layout: ImageLayout

    def encode(self, pause: Pause) -> list[EncodedSpan]:
        """Compute the embeddings of each span in `layout`."""


class Projector(Protocol):
    """A model's image encoder."""

    needs_whole_spans: bool
    """Whether each span must be a chunk of its own, as when its tokens attend to each other in both directions."""

    def prepare(self, pixels: Bytes) -> PreparedImage:
        """Preprocess an RGB image, given as (height, width, 3). This may run while another image is being encoded."""


class Transcriber(Protocol):
    """A speech model."""

    def transcribe(self, path: Path, options: SpeechOptions, pause: Pause) -> Transcript:
        """Transcribe an audio file. Several threads may be in here, if all but one of them are in `pause`."""


@dataclass(frozen=True)
class Generator:
    """A loaded model that generates text."""

    runner: Runner
    tokenizer: Tokenizer
    device: str
    task: Literal["generate"] = "generate"
    layout: ShardLayout = field(default_factory=ShardLayout)
    sampling: RecommendedSampling = field(default_factory=RecommendedSampling)
    projector: Projector | None = None
    load_adapter: Callable[[Path], Adapter] | None = None
    """Opens a GGUF file or a PEFT folder, or raises InvalidInputError. It may be called while a step runs."""


@dataclass(frozen=True)
class EncoderModel:
    """A loaded model that embeds or reranks."""

    encoder: Encoder
    tokenizer: Tokenizer
    device: str
    task: Literal["embed", "rerank"]
    normalizes: bool
    """Whether embeddings are scaled to unit length."""


@dataclass(frozen=True)
class SpeechModel:
    """A loaded model that transcribes."""

    transcriber: Transcriber
    tokenizer: Tokenizer
    device: str
    task: Literal["transcribe"] = "transcribe"


Model = Generator | EncoderModel | SpeechModel
