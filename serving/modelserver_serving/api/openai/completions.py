"""Serves /v1/completions."""

import codecs
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Literal

from typing_extensions import TypedDict

from modelserver_core.protocol.frames import openai_error_frame
from modelserver_serving.api.field_types import Json
from modelserver_serving.api.memory_costs import copied_text_cost
from modelserver_serving.api.openai.completions_request import CompletionRequest
from modelserver_serving.api.openai.reply_fields import DONE_FRAME, CompletionUsage, completion_usage
from modelserver_serving.api.openai.request_fields import as_batch
from modelserver_serving.api.request_context import RequestContext
from modelserver_serving.api.streaming import EventStream, data_frame
from modelserver_serving.backends.base import Generation, Prompt
from modelserver_serving.backends.threads import in_thread
from modelserver_serving.chat.output import raw_config
from modelserver_serving.chat.reply import Answer, FinishReason, ScoredToken
from modelserver_serving.engine.messages import Detokenize


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length", "content_filter"] | None


class Completion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: CompletionUsage | None


class _ChoiceWriter:
    """Writes one choice, whole or an update at a time.

    `echo` goes before the first text. `first_prompt_token` is given if the prompt is scored: it alone has no score.
    """

    def __init__(self, index: int, echo: str, first_prompt_token: bytes | None, with_logprobs: bool) -> None:
        self._index = index
        self._echo = echo
        self._first_prompt_token = first_prompt_token
        self._with_logprobs = with_logprobs
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text_offset = 0

    def write(self, answer: Answer, ending: FinishReason | None) -> CompletionChoice:
        logprobs = self._logprobs(answer) if self._with_logprobs else None
        choice: CompletionChoice = {
            "index": self._index,
            "text": self._echo + answer.joined("text"),
            "logprobs": logprobs,
            "finish_reason": None,
        }
        self._echo = ""
        if ending:
            choice["finish_reason"] = "stop" if ending.reason == "tool_calls" else ending.reason
        return choice

    def _logprobs(self, answer: Answer) -> CompletionLogprobs:
        logprobs: CompletionLogprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

        def add(token: bytes, logprob: float | None, top: dict[str, float] | None) -> None:
            logprobs["tokens"].append(token.decode(errors="replace"))
            logprobs["token_logprobs"].append(logprob)
            logprobs["top_logprobs"].append(top)
            logprobs["text_offset"].append(max(0, self._text_offset))
            self._text_offset += len(self._utf8_decoder.decode(token))

        if self._first_prompt_token is not None:
            # The tokenizer may have put a BOS token or a space before the echoed text. Offsets do not count those.
            prompt_bytes = self._first_prompt_token + b"".join(scored.token.data for scored in answer.prompt_scores)
            added_characters = len(prompt_bytes.decode(errors="replace")) - len(self._echo)
            self._text_offset = -max(0, added_characters)
            add(self._first_prompt_token, None, None)
            self._first_prompt_token = None
        for scored in (*answer.prompt_scores, *answer.scores):
            add(scored.token.data, scored.token.logprob, _top_logprobs(scored))
        return logprobs


def _top_logprobs(scored: ScoredToken) -> dict[str, float]:
    """Return the logprobs of the likeliest tokens and of the chosen one, by their text."""
    by_text: dict[str, float] = {}
    for token in (*scored.top, scored.token):
        # Tokens that are parts of characters share one text, and the likeliest keeps it.
        by_text.setdefault(token.text, token.logprob)
    return by_text


async def completions(body: CompletionRequest, context: RequestContext) -> Completion | EventStream:
    """Continue raw text or token ids, as OpenAI's legacy Completions API does."""
    model = context.model
    options = body.to_options(model.spec.defaults.max_tokens)
    inputs = as_batch(body.prompt)
    prompts = await _prompts(inputs, context)
    prompts = await constrain_raw_prompts(
        prompts, context, body.suffix, body.answer_schema(), body.grammar, body.is_strict
    )
    generation = await context.generate(prompts, options, keeps_reply=not body.stream)

    writers: list[_ChoiceWriter] = []
    with_logprobs = options.top_logprobs is not None
    for text_or_ids, prompt in zip(inputs, prompts, strict=True):
        echo = await _as_text(text_or_ids, context) if body.echo else ""
        context.memory.add("reply", copied_text_cost(len(echo)) * body.n)
        first_prompt_token = model.tokens.pieces[prompt.tokens[0]] if options.score_prompt else None
        for _ in range(body.n):
            writers.append(_ChoiceWriter(len(writers), echo, first_prompt_token, with_logprobs))

    empty: Completion = {
        "id": context.new_id("cmpl-"),
        "object": "text_completion",
        "created": context.created,
        "model": model.name,
        "choices": [],
        "usage": None,
    }
    if body.stream:
        return EventStream(_frames(generation, empty, writers, body.stream_options.include_usage), openai_error_frame)
    answers = await generation.answers()
    # Many logprobs take seconds to format, and probes must go on meanwhile.
    choices = await in_thread(lambda: _write_choices(writers, answers))
    return {**empty, "choices": choices, "usage": completion_usage(generation.usage)}


async def constrain_raw_prompts(
    prompts: list[Prompt],
    context: RequestContext,
    suffix: str,
    schema: Json | None,
    gbnf: str = "",
    is_strict: bool = False,
) -> list[Prompt]:
    """Make prompts without a chat template ask for the text before `suffix`, and follow a schema or a grammar."""
    model = context.model
    if suffix:
        context.hold_for_tokenizing(min(len(suffix.encode()), model.longest_tokenized_text()))
        prompts = await model.with_suffix(prompts, suffix, context.caller)
    if schema is None and not gbnf:
        return prompts
    config = await context.compute(lambda: raw_config(schema, gbnf or None, is_strict))
    await model.check_constraint(config, context.caller)
    return [replace(prompt, parser_config=config) for prompt in prompts]


async def _prompts(inputs: Sequence[str | list[int]], context: RequestContext) -> list[Prompt]:
    """Return a prompt for each input. The inputs are either all texts or all token ids."""
    texts = [text for text in inputs if isinstance(text, str)]
    if texts:
        return await context.text_prompts(texts)
    return [Prompt(ids) for ids in inputs if isinstance(ids, list)]


async def _as_text(text_or_ids: str | list[int], context: RequestContext) -> str:
    if isinstance(text_or_ids, str):
        return text_or_ids
    return str(await context.model.call(Detokenize, text_or_ids, caller=context.caller))


def _write_choices(writers: list[_ChoiceWriter], answers: list[Answer]) -> list[CompletionChoice]:
    return [writer.write(answer, answer.ending) for writer, answer in zip(writers, answers, strict=True)]


async def _frames(
    generation: Generation, empty: Completion, writers: list[_ChoiceWriter], include_usage: bool
) -> AsyncIterator[bytes]:
    async for update in generation.updates():
        part = Answer()
        part.add(update)
        choice = writers[update.choice].write(part, update.ending)
        if choice["text"] or choice["logprobs"] or update.ending:
            yield data_frame({**empty, "choices": [choice]})
    if include_usage:
        yield data_frame({**empty, "usage": completion_usage(generation.usage)}) + DONE_FRAME
    else:
        yield DONE_FRAME
