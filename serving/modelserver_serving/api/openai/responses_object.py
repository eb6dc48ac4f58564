"""Builds the response object of the Responses API, which a stream also sends at its start and at its end."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from typing_extensions import TypedDict

from modelserver_core.protocol import response_ids
from modelserver_serving.api.blocks import Block, BlockBuilder, BlockChange
from modelserver_serving.api.field_types import Json
from modelserver_serving.api.openai.reply_fields import ReasoningTokens, TokenLogprob, token_logprob
from modelserver_serving.api.openai.responses_request import ResponsesRequest
from modelserver_serving.api.openai.responses_tools import OfferedTool, ToolKind
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.chat.reply import Update, Usage

Status = Literal["in_progress", "completed", "incomplete", "failed"]
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ITEM_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "function": "fc_", "custom": "ctc_", "tool_search": "tsc_"}


class InputTokenDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokenDetails
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ModelResponse(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Status
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None
    model: str
    output: list[Json]
    usage: ResponseUsage | None
    instructions: str | None
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    text: Json
    reasoning: Json
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int
    max_output_tokens: int | None
    metadata: dict[str, str]
    truncation: Literal["disabled"]
    store: bool
    background: Literal[False]
    service_tier: Literal["default"]
    previous_response_id: str | None
    max_tool_calls: None
    safety_identifier: None
    prompt_cache_key: None


class ResponseBuilder:
    """Collects a generation's updates into a response. Each block becomes one output item."""

    def __init__(
        self, request: ResponsesRequest, tools: Sequence[OfferedTool], context: RequestContext, usage: Usage
    ) -> None:
        self.status: Status = "in_progress"
        self.pending_logprobs: list[TokenLogprob] = []
        """Those of the tokens since the last text. At an `append`, they belong to the appended text."""
        self.logprobs_by_block: dict[int, list[TokenLogprob]] = defaultdict(list)
        self._incomplete_reason = ""
        self._request = request
        self._context = context
        self._usage = usage
        self._tools = {offered.tool.name: offered for offered in tools}
        self._id = response_ids.new_response_id(context.new_id(), context.model.id)
        indexes = itertools.count()
        self._block_builder = BlockBuilder(lambda: response_ids.item_suffix(self._id, next(indexes)))

    def push(self, update: Update) -> Iterator[BlockChange]:
        """Add an update, and yield the changes that it makes. Nothing happens unless they are all read."""
        if update.scored:
            self.pending_logprobs.append(token_logprob(update.scored))
        for change in self._block_builder.push(update.pieces):
            yield change
            if change.action == "append":
                self.logprobs_by_block[change.block.index] += self.pending_logprobs
                self.pending_logprobs = []
        if update.ending:
            if self._block_builder.blocks:  # The last tokens, such as the end token, may have no text.
                self.logprobs_by_block[self._block_builder.blocks[-1].index] += self.pending_logprobs
            self.pending_logprobs = []
            self._incomplete_reason = _INCOMPLETE_REASONS.get(update.ending.reason, "")
            self.status = "incomplete" if self._incomplete_reason else "completed"

    def close(self) -> Iterator[BlockChange]:
        return self._block_builder.close()

    def snapshot(self) -> ModelResponse:
        """Return the response as it stands. Most of its fields repeat the request."""
        request, model, status = self._request, self._context.model, self.status
        sampling = model.sampling(request.sampling_options())
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._context.created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "status": status,
            "incomplete_details": {"reason": self._incomplete_reason} if status == "incomplete" else None,
            "error": None,
            "model": model.name,
            "output": [self.output_item(block) for block in self._block_builder.blocks],
            "usage": None if status == "in_progress" else _usage(self._usage),
            "instructions": request.instructions,
            "tools": [tool.as_given() for tool in request.tools],
            "tool_choice": _tool_choice(request),
            "parallel_tool_calls": request.parallel_tool_calls,
            "text": {"format": _text_format(request)},
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": request.presence_penalty,
            "frequency_penalty": request.frequency_penalty,
            "top_logprobs": request.top_logprobs,
            "max_output_tokens": request.max_output_tokens,
            "metadata": request.metadata,
            "truncation": "disabled",
            "store": request.store and model.spec.responses.max_bytes > 0,
            "background": False,
            "service_tier": "default",
            "previous_response_id": request.previous_response_id,
            "max_tool_calls": None,
            "safety_identifier": None,
            "prompt_cache_key": None,
        }

    def output_item(self, block: Block) -> Json:
        is_cut_off = self.status in ("incomplete", "failed") and block is self._block_builder.blocks[-1]
        common = {"id": self.item_id(block), "status": "incomplete" if is_cut_off else "completed"}
        match block.kind:
            case "text":
                return {**common, "type": "message", "role": "assistant", "content": [self.content_part(block)]}
            case "reasoning":
                return {**common, "type": "reasoning", "summary": [], "content": [self.content_part(block)]}
            case "call":
                return {**common, "call_id": block.call_id or f"call_{block.id}", **self._call_fields(block)}

    def item_id(self, block: Block) -> str:
        return _ITEM_ID_PREFIXES[self.tool_kind(block) if block.kind == "call" else block.kind] + block.id

    def tool_kind(self, block: Block) -> ToolKind:
        """An upstream may call a tool that nobody offered, which counts as a function."""
        offered = self._tools.get(block.tool_name)
        return offered.kind if offered else "function"

    def _call_fields(self, block: Block) -> Json:
        offered = self._tools.get(block.tool_name)
        names = {"name": offered.name if offered else block.tool_name}
        if offered and offered.namespace:
            names["namespace"] = offered.namespace
        match self.tool_kind(block):
            case "function":
                return {"type": "function_call", **names, "arguments": block.text}
            case "custom":
                return {"type": "custom_tool_call", **names, "input": block.text}
            case "tool_search":
                return {"type": "tool_search_call", "execution": "client", "arguments": block.arguments}

    def content_part(self, block: Block) -> Json:
        """Return the one content part of a text or reasoning item. A tool call has none."""
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self.logprobs_by_block[block.index]
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}


def _tool_choice(request: ResponsesRequest) -> str | Json:
    choice = request.tool_choice
    if isinstance(choice, str):
        return choice
    return {"type": choice.type, **choice.model_dump(exclude_unset=True)}


def _text_format(request: ResponsesRequest) -> Json:
    text_format = request.text.format
    if text_format.type == "json_schema":
        return text_format.model_dump(by_alias=True)
    return {"type": text_format.type}


def _usage(usage: Usage) -> ResponseUsage:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
