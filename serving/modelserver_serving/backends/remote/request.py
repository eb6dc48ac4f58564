"""Translates our internal request into an OpenAI completion request.

Only the parameters that were set are sent, since providers reject those that they do not know.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import msgspec

from modelserver_core.sizing.images import USUAL_IMAGE_TOKENS
from modelserver_core.spec.resource import Spec
from modelserver_serving.backends.base import Prompt
from modelserver_serving.backends.remote.call_ids import ProviderCall, from_client
from modelserver_serving.chat.content import data_url, split_parts
from modelserver_serving.chat.history import merge_same_roles
from modelserver_serving.chat.request import IMAGE, Conversation, Image, Message, Options, Tool, ToolCall, unsupported

Json = dict[str, Any]

_BYTES_PER_TOKEN = 4
_PROMPT_FIELDS = ("prompt", "suffix", "messages", "tools", "response_format", "chat_template_kwargs")
_SAMPLING_PARAMETERS = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "seed",
    "stop",
    "max_tokens",
    "ignore_eos",
)


def completion_request(prompts: Sequence[Prompt], options: Options, spec: Spec) -> tuple[str, Json]:
    """Return the path and the body of a streamed request. The body still lacks the model's name."""
    if options.score_prompt:
        raise unsupported("On this backend, `echo` with log-probabilities", "echo")
    body = {"stream": True, "stream_options": {"include_usage": True}, **_sampling_fields(options, spec)}

    conversation = prompts[0].given
    if isinstance(conversation, Conversation):
        if options.top_logprobs is not None:
            body["logprobs"] = True
            body["top_logprobs"] = options.top_logprobs
        return "/chat/completions", body | _chat_fields(conversation, spec)

    if options.top_logprobs is not None:
        body["logprobs"] = max(1, options.top_logprobs)
    inputs = [prompt.given or prompt.tokens for prompt in prompts]
    body["prompt"] = inputs if len(inputs) > 1 else inputs[0]
    if prompts[0].suffix:
        body["suffix"] = prompts[0].suffix
    return "/completions", body


def estimate_prompt_tokens(prompts: Sequence[Prompt], body: Json) -> int:
    """Estimate the tokens in a request's prompts. An upstream reports them only at the end of its answer."""
    if prompts[0].given is None:
        return sum(len(prompt.tokens) for prompt in prompts)
    text = msgspec.json.encode([body[name] for name in _PROMPT_FIELDS if name in body])
    images = prompts[0].given.images if isinstance(prompts[0].given, Conversation) else []
    text_bytes = len(text) - sum(image.base64_length for image in images)
    return math.ceil(text_bytes / _BYTES_PER_TOKEN) + len(images) * USUAL_IMAGE_TOKENS


def _sampling_fields(options: Options, spec: Spec) -> Json:
    """Return the parameters that the request or, failing that, spec.defaults has set."""
    unset = Options()
    fields: Json = {}
    for name in _SAMPLING_PARAMETERS:
        requested = getattr(options, name)
        default = getattr(spec.defaults, name, None)
        if requested not in (getattr(unset, name), []):
            fields[name] = requested
        elif default is not None:
            fields[name] = default
    # Some providers reject a repetition penalty, even one that does nothing.
    if options.repetition_penalty == 1:
        del fields["repetition_penalty"]
    if spec.sidecar and "repetition_penalty" in fields:
        fields["repeat_penalty"] = fields["repetition_penalty"]  # llama-server's name for it.
    if limit := spec.limits.max_tokens:
        fields["max_tokens"] = min(fields.get("max_tokens", limit), limit)
    return fields


def _chat_fields(conversation: Conversation, spec: Spec) -> Json:
    if conversation.continues_last_message and conversation.messages[-1].role == "assistant":
        raise unsupported("Going on from a final assistant message", "messages")
    if conversation.gbnf is not None:
        raise unsupported("On this backend, `grammar`", "grammar")
    messages: list[Message] = []
    # The Responses API has an item for each part of a turn, and providers want its reasoning and calls in one message.
    for role, run in groupby(conversation.messages, lambda message: message.role):
        if role == "assistant":
            messages += merge_same_roles(run)
        elif role == "tool":
            messages += _with_images_after_results(list(run))
        else:
            messages += run
    if spec.defaults.system and not any(message.role == "system" for message in messages):
        messages.insert(0, Message("system", spec.defaults.system))
    fields: Json = {"messages": [_message_json(message, spec) for message in messages]}

    if tools := conversation.callable_tools:
        fields["tools"] = [_tool_json(tool) for tool in tools]
        if conversation.tool_choice.mode == "required":
            fields["tool_choice"] = "required"
        if not conversation.tool_choice.parallel:
            fields["parallel_tool_calls"] = False
    if conversation.json_schema is not None:
        fields["response_format"] = _response_format(conversation.json_schema, conversation.strict)
    return fields | _template_fields(conversation, spec)


def _with_images_after_results(results: Sequence[Message]) -> Iterator[Message]:
    """Move the images of tools' results to a user's message, the only kind in which Chat Completions takes any."""
    for result in results:
        yield replace(result, content=result.content.replace(IMAGE, "[image]"), images=())
    if images := [image for result in results for image in result.images]:
        yield Message("user", "The images in those results:" + IMAGE * len(images), images=images)


def _template_fields(conversation: Conversation, spec: Spec) -> Json:
    """Return the chat template's variables. A provider takes those about reasoning as `reasoning_effort`."""
    fields: Json = {}
    variables = spec.defaults.chat_template_kwargs | conversation.template_variables
    if spec.backend == "remote":
        enable_thinking = variables.pop("enable_thinking", None)
        template_effort = variables.pop("reasoning_effort", None)
        effort = conversation.effort or template_effort
        if effort == "max":  # Anthropic's word, which most providers reject.
            effort = "high"
        if effort or enable_thinking:
            fields["reasoning_effort"] = effort or "medium"
    if variables:
        fields["chat_template_kwargs"] = variables
    return fields


def _response_format(schema: Json, strict: bool) -> Json:
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    json_schema: Json = {"name": "reply", "schema": schema}
    if strict:
        json_schema["strict"] = True
    return {"type": "json_schema", "json_schema": json_schema}


def _tool_json(tool: Tool) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function: Json = {"name": tool.name, "description": tool.description, "parameters": parameters}
    if tool.strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def _message_json(message: Message, spec: Spec) -> Json:
    fields: Json = {"role": message.role, "content": message.content}
    if message.images:
        fields["content"] = [_part_json(part) for part in split_parts(message)]
    if message.role == "tool":
        fields["tool_call_id"] = from_client(message.call_id).id
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
        if spec.sidecar:
            fields["reasoning"] = message.reasoning  # vLLM's name for it.
    at_provider = [from_client(call.id) for call in message.calls]
    if message.calls:
        fields["tool_calls"] = list(map(_tool_call_json, message.calls, at_provider))
    if details := [detail for call in at_provider for detail in call.reasoning_details]:
        fields["reasoning_details"] = details
    return fields


def _part_json(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    image_url = {"url": data_url(part)}
    if part.detail:
        image_url["detail"] = part.detail
    return {"type": "image_url", "image_url": image_url}


def _tool_call_json(call: ToolCall, at_provider: ProviderCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    fields = {"id": at_provider.id, "type": "function", "function": function}
    if at_provider.extra_content is not None:
        fields["extra_content"] = at_provider.extra_content
    return fields
