"""Shows the prompt that a request would be rendered to, and counts its tokens, without running the model."""

from itertools import groupby
from typing import Literal

from typing_extensions import TypedDict

from modelserver_serving.api.anthropic.messages_request import CountTokensRequest
from modelserver_serving.api.memory_costs import copied_text_cost
from modelserver_serving.api.openai.chat_request import ChatRequest
from modelserver_serving.api.openai.responses_request import ResponsesRequest
from modelserver_serving.api.openai.stored_responses import load_history
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.backends.base import Prompt
from modelserver_serving.backends.threads import in_thread
from modelserver_serving.chat.decoding import TokenBytes


class RenderedPrompt(TypedDict):
    prompt: str
    prompt_tokens: int


class InputTokenCount(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


async def render_chat(body: ChatRequest, context: RequestContext) -> RenderedPrompt:
    """Show the prompt that /v1/chat/completions would read for the same request."""
    return await _show(await context.chat_prompt(body.to_conversation, counting=True), context)


async def render_messages(body: CountTokensRequest, context: RequestContext) -> RenderedPrompt:
    """Show the prompt that /v1/messages would read for the same request."""
    return await _show(await context.chat_prompt(body.to_conversation, counting=True), context)


async def render_response(body: ResponsesRequest, context: RequestContext) -> RenderedPrompt:
    """Show the prompt that /v1/responses would read for the same request."""
    return await _show(await _responses_prompt(body, context), context)


async def count_input_tokens(body: ResponsesRequest, context: RequestContext) -> InputTokenCount:
    """Count the tokens that /v1/responses would read for the same request."""
    prompt = await _responses_prompt(body, context)
    return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}


async def _responses_prompt(body: ResponsesRequest, context: RequestContext) -> Prompt:
    history = await load_history(body, context)
    tools = await context.compute(lambda: body.offered_tools(history))
    return await context.chat_prompt(lambda: body.to_conversation(history, tools), counting=True)


async def _show(prompt: Prompt, context: RequestContext) -> RenderedPrompt:
    text_tokens = [token for token in prompt.tokens if token >= 0]
    context.memory.add("reply", copied_text_cost(context.model.text_length(text_tokens)))
    text = await in_thread(lambda: _spell_out(prompt.tokens, context.model.tokens))
    return {"prompt": text, "prompt_tokens": len(prompt.tokens)}


def _spell_out(tokens: list[int], vocabulary: TokenBytes) -> str:
    """Return the text of the very tokens that the model would read. Those that stand for an image are negative."""
    parts = []
    for is_image, run in groupby(tokens, lambda token: token < 0):
        if is_image:
            parts.append(f"[{len(list(run))} image tokens]")
        else:
            parts.append(b"".join(vocabulary.pieces[token] for token in run).decode(errors="replace"))
    return "".join(parts)
