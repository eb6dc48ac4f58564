"""Serves /v1/embeddings."""

import base64
import struct
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from pydantic import Field
from typing_extensions import TypedDict

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.api.memory_costs import EMBEDDING_VALUE_BYTES, scoring_cost
from modelserver_serving.api.openai.request_fields import TextsOrTokenIds, as_batch
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.truncation import TruncationFields
from modelserver_serving.backends.threads import in_thread
from modelserver_serving.engine.messages import Embed, Truncation

_FLOAT32_BYTES = 4
_MAX_EXPECTED_WIDTH = 8192
# The vector, its encoding, and the whole reply's JSON.
_REPLY_BYTES_PER_VALUE = {"base64": 16, "float": 50}


class EmbeddingRequest(TruncationFields):
    model: str = ""
    input: TextsOrTokenIds
    """Token ids are refused unless spec.embedding.acceptTokenIds is set."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, le=2**20)
    """Keeps only this many leading dimensions."""


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


async def embeddings(body: EmbeddingRequest, context: RequestContext) -> EmbeddingList:
    """Turn texts into vectors."""
    encoded = await embed(as_batch(body.input), context, body.dimensions, body.to_truncation(), body.encoding_format)
    tokens = context.usage.prompt_tokens
    return {
        "object": "list",
        "model": context.model.name,
        "data": [{"object": "embedding", "index": index, "embedding": item} for index, item in enumerate(encoded)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def embed(
    inputs: Sequence[str | list[int]],
    context: RequestContext,
    dimensions: int | None,
    truncation: Truncation,
    encoding: str = "float",
) -> list[Any]:
    """Return each input's vector, ready to be sent as JSON."""
    model = context.model
    model.info("embed")
    for index, item in enumerate(inputs):
        if not item:
            raise RequestError(f"Input {index} is empty.", param="input")
    if isinstance(inputs[0], list) and not model.spec.embedding.accept_token_ids:
        raise RequestError(
            "Token ids are refused, since ids from another tokenizer would silently give wrong vectors. Send text: "
            "in LangChain, pass check_embedding_ctx_length=False. If the ids are this model's own, set "
            "spec.embedding.acceptTokenIds.",
            param="input",
        )
    context.memory.hold("prompts", scoring_cost(inputs, model.info("embed").context_length))
    width = dimensions or context.app.embedding_width
    context.memory.hold("reply", len(inputs) * min(width, _MAX_EXPECTED_WIDTH) * EMBEDDING_VALUE_BYTES)
    vectors, tokens = await context.score(Embed, inputs, dimensions, truncation)
    context.usage.prompt_tokens = tokens
    width = len(vectors[0]) // _FLOAT32_BYTES
    if dimensions is None:
        context.app.embedding_width = width
    context.memory.hold("reply", len(inputs) * width * _REPLY_BYTES_PER_VALUE[encoding])
    return await in_thread(lambda: [_encode(vector, encoding) for vector in vectors])


def _encode(vector: bytes, encoding: str) -> Any:
    """Encode a vector, given as little-endian float32, in the format that the client asked for."""
    if encoding == "base64":
        return base64.b64encode(vector).decode()
    # Written as JSON at once, since a list of floats takes more memory than its text.
    return msgspec.Raw(msgspec.json.encode(struct.unpack(f"<{len(vector) // _FLOAT32_BYTES}f", vector)))
