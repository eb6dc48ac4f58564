"""Serves /api/embed, and the older /api/embeddings."""

import time
from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from modelserver_serving.api.field_types import MAX_INPUTS
from modelserver_serving.api.ollama.answers import nanoseconds
from modelserver_serving.api.openai.embeddings import embed
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.engine.messages import Truncation


class OllamaEmbedRequest(RequestSchema):
    model: str = ""
    input: str | Annotated[list[str], Field(max_length=MAX_INPUTS, fail_fast=True)] = []
    truncate: bool = True
    dimensions: int | None = Field(None, ge=1, le=2**20)


class OllamaEmbeddingsRequest(RequestSchema):
    model: str = ""
    prompt: str = ""


class OllamaEmbedReply(TypedDict):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class OllamaEmbeddingsReply(TypedDict):
    embedding: list[float]


async def ollama_embed(body: OllamaEmbedRequest, context: RequestContext) -> OllamaEmbedReply:
    """Turn texts into vectors, as Ollama's /api/embed does."""
    context.model.info("embed")
    vectors = []
    if body.input:
        texts = [body.input] if isinstance(body.input, str) else body.input
        vectors = await embed(texts, context, body.dimensions, Truncation(body.truncate))
    return {
        "model": body.model or context.model.name,
        "embeddings": vectors,
        "total_duration": nanoseconds(time.perf_counter() - context.started_at),
        "load_duration": 0,
        "prompt_eval_count": context.usage.prompt_tokens,
    }


async def ollama_embeddings(body: OllamaEmbeddingsRequest, context: RequestContext) -> OllamaEmbeddingsReply:
    """Turn one text into a vector, as Ollama's /api/embeddings does."""
    context.model.info("embed")
    if not body.prompt:
        return {"embedding": []}
    [vector] = await embed([body.prompt], context, None, Truncation(True))
    return {"embedding": vector}
