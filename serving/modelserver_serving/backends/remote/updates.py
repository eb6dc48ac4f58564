"""Translates an upstream's chunks into our internal stream of updates."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from modelserver_serving.backends.remote import wire
from modelserver_serving.backends.remote.errors import BadResponseError
from modelserver_serving.backends.remote.tool_calls import ToolCalls
from modelserver_serving.chat.reply import Alternative, FinishReason, Piece, ScoredToken, Update, Usage

_FAILED_FINISH_REASONS = ("error", "abort")
# Gemini appends its cause to the first of these.
_FILTERED_FINISH_REASONS = ("content_filter", "refusal", "safety")


@dataclass
class _ChoiceState:
    """What is held back for one choice until the stream ends."""

    finish_reason: FinishReason | None = None
    tool_calls: ToolCalls = field(default_factory=ToolCalls)
    late_text: list[Piece] = field(default_factory=list)
    """What came after a tool call had begun, and would otherwise land inside it."""


class ChunkTranslator:
    """Turns the chunks of one response into updates, and keeps `usage` current.

    Finish reasons wait for the end of the stream, because the usage comes after them.
    """

    def __init__(self, choice_count: int, usage: Usage, stops: Sequence[str], shows_cached_tokens: bool) -> None:
        self._choices = [_ChoiceState() for _ in range(choice_count)]
        self._usage = usage
        self._stops = stops
        self._shows_cached_tokens = shows_cached_tokens
        self._has_reported_usage = False

    def translate(self, chunk: wire.Chunk) -> Iterator[Update]:
        """Yield the updates that can be sent for a chunk now."""
        for choice in chunk.choices or ():
            yield from self._translate_choice(choice)
        if chunk.usage:
            self._record_usage(chunk.usage)

    def finish(self) -> Iterator[Update]:
        """Yield each choice's last update. Raises BadResponseError if the stream ended before all choices did."""
        if any(choice.finish_reason is None for choice in self._choices):
            is_single = len(self._choices) == 1
            raise BadResponseError("its answer broke off" if is_single else "it did not finish every choice")
        for index, choice in enumerate(self._choices):
            finish_reason = choice.finish_reason
            assert finish_reason is not None
            pieces = choice.tool_calls.finish(is_cut_off=finish_reason.reason != "stop")
            if choice.tool_calls.has_begun and finish_reason.reason == "stop":
                finish_reason = FinishReason("tool_calls")
            yield Update(index, pieces + choice.late_text, ending=finish_reason)

    def _translate_choice(self, choice: wire.Choice) -> Iterator[Update]:
        if not 0 <= choice.index < len(self._choices):
            raise BadResponseError("it sent a choice that was not asked for")
        state = self._choices[choice.index]
        delta = choice.delta or choice.message or wire.Delta(content=choice.text)
        if choice.finish_reason:
            state.finish_reason = self._finish_reason(choice)

        pieces = _text_pieces(delta)
        scores = _scored_tokens(choice.logprobs) if choice.logprobs else []
        if (pieces or delta.tool_calls) and not self._has_reported_usage:
            # Count a token for each chunk until the upstream reports its own count, which some never do.
            self._usage.completion_tokens += 1
        if state.tool_calls.has_begun:
            state.late_text += pieces
            pieces = []
        state.tool_calls.add_reasoning_details(delta.reasoning_details or [])
        for fragment in delta.tool_calls or ():
            pieces += state.tool_calls.add(fragment)
        # An update carries the logprobs of one token at most.
        for scored in scores[:-1]:
            yield Update(choice.index, [], scored)
        if pieces or scores:
            yield Update(choice.index, pieces, scores[-1] if scores else None)

    def _finish_reason(self, choice: wire.Choice) -> FinishReason:
        if choice.finish_reason in _FAILED_FINISH_REASONS:
            raise BadResponseError(f"it ended the answer with {choice.finish_reason}")
        if str(choice.finish_reason).lower().startswith(_FILTERED_FINISH_REASONS):
            return FinishReason("content_filter")
        stop_string = choice.stop_reason if choice.stop_reason in self._stops else None
        return FinishReason("length" if choice.finish_reason == "length" else "stop", stop_string)

    def _record_usage(self, reported: wire.ReportedUsage) -> None:
        if reported.prompt_tokens + reported.completion_tokens <= 0:
            return
        self._has_reported_usage = True
        prompt_details = reported.prompt_tokens_details or wire.UsageDetails()
        completion_details = reported.completion_tokens_details or wire.UsageDetails()
        if reported.prompt_tokens > 0:
            self._usage.prompt_tokens = reported.prompt_tokens
        self._usage.completion_tokens = max(0, reported.completion_tokens)
        if self._shows_cached_tokens:
            self._usage.cached_tokens = prompt_details.cached_tokens or 0
        self._usage.reasoning_tokens = completion_details.reasoning_tokens or 0


def _text_pieces(delta: wire.Delta) -> list[Piece]:
    """Return a delta's reasoning and text, as far as it has any."""
    pieces = []
    if reasoning := delta.reasoning_content or delta.reasoning:
        pieces.append(Piece("reasoning", reasoning))
    content = "" if delta.content is None else str(delta.content)
    if text := delta.refusal or content:
        pieces.append(Piece("text", text))
    return pieces


def _scored_tokens(logprobs: wire.Logprobs) -> list[ScoredToken]:
    scored = []
    for token in logprobs.content or _from_legacy_logprobs(logprobs):
        top = [_alternative(other) for other in token.top_logprobs or ()]
        scored.append(ScoredToken(_alternative(token), top))
    return scored


def _from_legacy_logprobs(logprobs: wire.Logprobs) -> Iterator[wire.TokenLogprob]:
    """Convert the parallel lists of a legacy completion to the form of a chat completion."""
    top_logprobs = logprobs.top_logprobs or [{}] * len(logprobs.tokens)
    for token, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, top_logprobs, strict=False):
        alternatives = [wire.TokenLogprob(other, other_logprob) for other, other_logprob in top.items()]
        yield wire.TokenLogprob(token, logprob, top_logprobs=alternatives)


def _alternative(token: wire.TokenLogprob) -> Alternative:
    if token.bytes:
        return Alternative(bytes(value % 256 for value in token.bytes), token.logprob)
    return Alternative(token.token.encode(), token.logprob)
