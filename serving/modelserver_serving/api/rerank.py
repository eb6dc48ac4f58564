"""Serves /v1/rerank, in the form that Cohere and Jina share."""

from typing import NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from modelserver_serving.api.field_types import MAX_INPUTS
from modelserver_serving.api.memory_costs import scoring_cost
from modelserver_serving.api.parsing import RequestSchema
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.truncation import TruncationFields
from modelserver_serving.engine.messages import Rerank


class TextDocument(RequestSchema):
    text: str


class RerankRequest(TruncationFields):
    model: str = ""
    query: str = Field(min_length=1)
    documents: list[str | TextDocument] = Field(max_length=MAX_INPUTS, fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True


class Document(TypedDict):
    text: str


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class RerankUsage(TypedDict):
    total_tokens: int


class RerankResponse(TypedDict):
    id: str
    model: str
    results: list[RerankResult]
    usage: RerankUsage


async def rerank(body: RerankRequest, context: RequestContext) -> RerankResponse:
    """Order documents by their relevance to a query, from 1 down to 0."""
    context_length = context.model.info("rerank").context_length
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    # The query is read again with each document.
    context.memory.hold("prompts", scoring_cost(texts, context_length, len(body.query)))
    scores: list[float] = []
    if texts:  # A search that found nothing goes through the same pipeline.
        scores, context.usage.prompt_tokens = await context.score(Rerank, body.query, texts, body.to_truncation())
    best_first = sorted(range(len(texts)), key=lambda index: -scores[index])
    results = []
    for index in best_first[: body.top_n]:
        result: RerankResult = {"index": index, "relevance_score": scores[index]}
        if body.return_documents:
            result["document"] = {"text": texts[index]}
        results.append(result)
    return {
        "id": context.new_id("rerank-"),
        "model": context.model.name,
        "results": results,
        "usage": {"total_tokens": context.usage.prompt_tokens},
    }
