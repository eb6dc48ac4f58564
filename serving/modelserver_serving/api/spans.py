"""A request's spans in a replica, with the attributes of OpenTelemetry's GenAI conventions.

The request's own span has one child for each stage of its generation: queue, prefill and decode.
"""

import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence

from opentelemetry.trace import INVALID_SPAN, Span

from modelserver_core.process import tracing
from modelserver_serving.backends.base import Generation
from modelserver_serving.chat.reply import Update, Usage
from modelserver_serving.chat.request import Message, Options

_MAX_MODEL_NAME_CHARACTERS = 253
_MAX_CONTENT_CHARACTERS = 64 * 1024


class RequestSpans:
    """Collects what becomes known of one request. While `is_recording` is false, callers skip all of that."""

    def __init__(self, app_tracing: tracing.Tracing) -> None:
        self._tracing = app_tracing
        self.span: Span = INVALID_SPAN
        self._submitted_at: int | None = None
        self._generation: Generation | None = None
        self._first_token_at: int | None = None
        self._last_token_at: int | None = None
        self._finish_reasons: dict[int, str] = {}
        self._texts: defaultdict[int, list[str]] = defaultdict(list)

    @property
    def is_recording(self) -> bool:
        return self.span.is_recording()

    def start(self, route: str, model_name: str, headers: Mapping[str, str]) -> None:
        """Start the request's span, if its route runs the model."""
        if operation := tracing.OPERATIONS.get(route):
            self.span = self._tracing.start_request(f"{operation} {model_name}", headers)
            self.span.set_attributes(
                {"http.route": route, "gen_ai.operation.name": operation, "gen_ai.provider.name": "modelserver"}
            )

    def record_models(self, requested: str, served: str) -> None:
        requested = requested[:_MAX_MODEL_NAME_CHARACTERS] or served
        self.span.set_attributes({"gen_ai.request.model": requested, "gen_ai.response.model": served})

    def record_input(self, messages: Sequence[Message]) -> None:
        if self.is_recording and self._tracing.captures_content:
            share = _MAX_CONTENT_CHARACTERS // max(1, len(messages))
            parts = [_text_message(message.role, message.content[:share]) for message in messages]
            self.span.set_attribute("gen_ai.input.messages", json.dumps(parts))

    def record_submission(self, options: Options) -> None:
        self._submitted_at = time.time_ns()
        parameters = {
            "max_tokens": options.max_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "top_k": options.top_k,
        }
        self.span.set_attributes(
            {f"gen_ai.request.{name}": value for name, value in parameters.items() if value is not None}
        )

    def follow(self, generation: Generation) -> None:
        self._generation = generation

    def record_update(self, update: Update) -> None:
        self._last_token_at = time.time_ns()
        self._first_token_at = self._first_token_at or self._last_token_at
        if update.ending:
            self._finish_reasons[update.choice] = update.ending.reason
        if self._tracing.captures_content:
            self._texts[update.choice] += [piece.text for piece in update.pieces]

    def end(self, request_id: str, status: int | None, outcome: str, usage: Usage) -> None:
        if not self.is_recording:
            return
        self._add_stages()
        self.span.set_attributes(
            {
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": max(0, usage.cached_tokens),
                "gen_ai.usage.output_tokens": usage.completion_tokens,
            }
        )
        if self._finish_reasons:
            reasons = [reason for _, reason in sorted(self._finish_reasons.items())]
            self.span.set_attribute("gen_ai.response.finish_reasons", reasons)
        if self._texts:
            self.span.set_attribute("gen_ai.output.messages", json.dumps(self._output_messages()))
        tracing.end_request(self.span, request_id, status, outcome)

    def _add_stages(self) -> None:
        """Add a span for each stage that the generation has reached. One that it has not left ends now."""
        now = time.time_ns()
        started_at = self._generation.started_at if self._generation else None
        if started_at is None and self._first_token_at:  # An upstream does not tell its queue from its prefill.
            started_at = self._submitted_at
        stages = [
            ("queue", self._submitted_at, started_at),
            ("prefill", started_at, self._first_token_at),
            ("decode", self._first_token_at, self._last_token_at),
        ]
        for name, start, end in stages:
            if start is not None:
                self._tracing.start_child(self.span, name, start_ns=start).end(max(start, end or now))

    def _output_messages(self) -> list[dict[str, object]]:
        share = _MAX_CONTENT_CHARACTERS // len(self._texts)
        messages = []
        for choice, texts in sorted(self._texts.items()):
            finish_reason = self._finish_reasons.get(choice, "error")
            messages.append(_text_message("assistant", "".join(texts)[:share]) | {"finish_reason": finish_reason})
        return messages


class TracedGeneration(Generation):
    """Wraps a generation to tell `spans` of each update."""

    def __init__(self, generation: Generation, spans: RequestSpans) -> None:
        self.size = generation.size
        self.usage = generation.usage
        self._generation = generation
        self._spans = spans

    async def updates(self) -> AsyncIterator[Update]:
        async for update in self._generation.updates():
            self._spans.record_update(update)
            yield update


def _text_message(role: str, text: str) -> dict[str, object]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}
