"""Builds embedding and reranking requests for an upstream, and checks their responses."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.backends.remote.errors import BadResponseError
from modelserver_serving.backends.remote.wire import NOT_OPENAI, ScoringResponse
from modelserver_serving.engine.messages import Truncation

_INCOMPLETE = "it did not answer for every input"


@dataclass(frozen=True)
class EmbeddingRequest:
    """A request for one vector for each input."""

    inputs: Sequence[Any]
    dimensions: int | None
    truncation: Truncation

    path = "/embeddings"

    def body(self) -> dict[str, Any]:
        body: dict[str, Any] = {"input": self.inputs, "encoding_format": "float"}
        if self.dimensions:
            body["dimensions"] = self.dimensions
        return body | _truncation_fields(self.truncation)

    def parse_response(self, body: bytes) -> tuple[list[bytes], int]:
        """Return the vectors as little-endian float32, and the number of tokens used."""
        scores = _parse_scores(body, len(self.inputs))
        if not all(scores.vectors):
            raise BadResponseError(_INCOMPLETE)
        width = min(map(len, scores.vectors)) // struct.calcsize("<f")
        if self.dimensions is None or self.dimensions == width:
            return scores.vectors, scores.tokens
        if self.dimensions > width:
            raise RequestError(f"This model gives {width} dimensions and cannot give {self.dimensions}.")
        # The upstream has ignored the field.
        return [_shortened(vector, self.dimensions) for vector in scores.vectors], scores.tokens


@dataclass(frozen=True)
class RerankRequest:
    """A request for each document's relevance to a query."""

    query: str
    documents: Sequence[str]
    truncation: Truncation

    path = "/rerank"

    def body(self) -> dict[str, Any]:
        return {"query": self.query, "documents": self.documents} | _truncation_fields(self.truncation)

    def parse_response(self, body: bytes) -> tuple[list[float], int]:
        """Return the relevance scores, and the number of tokens used."""
        scores = _parse_scores(body, len(self.documents))
        return scores.relevances, scores.tokens


class _Scores(NamedTuple):
    """A response's results, in the order of the inputs."""

    vectors: list[bytes]
    relevances: list[float]
    tokens: int


def _truncation_fields(truncation: Truncation) -> dict[str, Any]:
    """Pass on only a number of tokens. Ollama's clients always allow cutting, and OpenAI refuses unknown fields."""
    return {"truncate_prompt_tokens": truncation.max_tokens} if truncation.max_tokens else {}


def _shortened(vector: bytes, dimensions: int) -> bytes:
    """Keep a vector's first dimensions, and scale them to unit length."""
    values = struct.unpack_from(f"<{dimensions}f", vector)
    length = math.hypot(*values) or 1
    return struct.pack(f"<{dimensions}f", *(value / length for value in values))


def _pack_vector(embedding: msgspec.Raw) -> bytes:
    values = msgspec.json.decode(embedding, type=list[float])
    return struct.pack(f"<{len(values)}f", *values)


def _parse_scores(body: bytes, input_count: int) -> _Scores:
    """Parse a response. Raises BadResponseError unless it has exactly one result for each input."""
    try:
        response = msgspec.json.decode(body, type=ScoringResponse)
        results = sorted(response.data or response.results, key=lambda result: result.index)
        vectors = [_pack_vector(result.embedding) for result in results]
        tokens = int((response.usage or {}).get("total_tokens", 0))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise BadResponseError(NOT_OPENAI) from None
    if [result.index for result in results] != list(range(input_count)):
        raise BadResponseError(_INCOMPLETE)
    return _Scores(vectors, [result.relevance_score for result in results], tokens)
