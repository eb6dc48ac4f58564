"""Runs one request's choices on the engine, and turns the engine's events into updates.

A stream can be resumed in two ways, because two things can die:

- The engine process. The API process outlives it, with the client's connection and every decoder. So the supervisor
  only resends each request with its tokens so far (`engine/in_flight.py`), and this module notices nothing. That needs
  no gateway.
- The whole replica. All of that state is then lost, and only the gateway still has the connection. So events also go
  into checkpoints for the gateway's resume log (`chat/resume.py`), and this module replays them on another replica to
  rebuild the state.

Both end in the same command: a `Generate` whose `output` is not empty.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import msgspec

from modelserver_core.protocol.errors import ReplicaError, RequestError
from modelserver_serving.backends.admission import queue_full
from modelserver_serving.backends.base import Generation
from modelserver_serving.chat.decoding import Decoder, TokenBytes
from modelserver_serving.chat.reply import Update, Usage
from modelserver_serving.chat.resume import ResumeState
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.supervisor import Supervisor


def to_request_error(message: str, code: str | None) -> RequestError:
    """Return the client's error for the message and code of a `RequestFailed` event."""
    if code == m.REPLICA_UNAVAILABLE:
        return ReplicaError(message, "engine_error", 500)
    if code == m.SHED:
        return queue_full()
    if code:
        return RequestError(message, code)
    return RequestError(message, "engine_error", 500)


@dataclass(frozen=True)
class Choice:
    """One of a request's answers: the engine's command for it, and the decoder of its tokens."""

    index: int
    command: m.Generate
    new_decoder: Callable[[], Decoder]
    """Called at its first token, so that a choice takes little memory while it waits."""
    counts_prompt: bool
    """Whether its prompt counts towards usage. Of several choices for one prompt, only the first one's does."""


class EngineGeneration(Generation):
    """A generation on our own engine. It starts when it is created, and must be closed."""

    def __init__(
        self,
        engine: Supervisor,
        tokens: TokenBytes,
        choices: Sequence[Choice],
        usage: Usage,
        resume: ResumeState | None,
    ) -> None:
        self.size = len(choices)
        self.usage = usage
        self.started = asyncio.Event()
        """Set once any choice has left the engine's queue, or the request has been shed."""
        self._engine = engine
        self._tokens = tokens
        self._resume = resume
        self._open_choices = {choice.command.id: choice for choice in choices}
        self._decoders: dict[int, Decoder] = {}
        self._events: asyncio.Queue[m.Event] = asyncio.Queue()
        self._replayed_events_left = 0
        """How many events at the front of the queue came from the resume log, and must not go into it again."""
        self._ids_with_cached_tokens_counted: set[int] = set()

        usage.prompt_tokens = sum(len(choice.command.prompt) for choice in choices if choice.counts_prompt)
        unfinished = choices
        if resume and resume.past:
            self._replay(choices, resume)
            unfinished = self._finish_ended_choices(choices, resume)
        self._ids_in_engine = {choice.command.id for choice in unfinished}
        engine.submit([choice.command for choice in unfinished], self._receive)

    def count_running_or_waiting(self) -> int:
        """Count the choices that the engine has not finished. The client may be slower to read them."""
        return len(self._ids_in_engine)

    def shed(self) -> None:
        """Give up this generation's place in the queue. Its reader gets a 429."""
        self._engine.fail(m.RequestFailed(min(self._ids_in_engine), "", m.SHED))
        self._cancel(list(self._ids_in_engine))

    @property
    def unread_events(self) -> int:
        return self._events.qsize()

    def close(self) -> None:
        """Cancel the choices that are still running."""
        self._cancel(list(self._open_choices))
        self._open_choices.clear()

    async def updates(self) -> AsyncIterator[Update]:
        while self._open_choices:
            event = await self._events.get()
            is_replayed = self._replayed_events_left > 0
            if is_replayed:
                self._replayed_events_left -= 1
            choice = self._open_choices.get(event.id)
            if choice is None:
                continue
            if self._resume and not is_replayed and isinstance(event, m.PromptScored | m.Token | m.Finished):
                self._resume.record(event, choice.index)
            yield self._to_update(choice, event)

    def _replay(self, choices: Sequence[Choice], resume: ResumeState) -> None:
        """Queue another replica's events as if they were our engine's, which restores every decoder and writer."""
        for logged in resume.past:
            event = msgspec.structs.replace(logged, id=choices[logged.id].command.id)
            if isinstance(event, m.Started):
                self._count_cached_tokens(event)
            else:
                self._events.put_nowait(event)
        self._replayed_events_left = self._events.qsize()
        self.started.set()

    def _finish_ended_choices(self, choices: Sequence[Choice], resume: ResumeState) -> list[Choice]:
        """Queue the `Finished` event of each choice whose log stops just before it. Return the choices that go on."""
        finished_indexes = {event.id for event in resume.past if isinstance(event, m.Finished)}
        unfinished = []
        for choice in choices:
            if choice.index in finished_indexes:
                continue
            output = choice.command.output
            if output and output[-1] in self._tokens.end:
                self._events.put_nowait(m.Finished(choice.command.id, "stop"))
            elif output and len(output) == choice.command.max_tokens:
                self._events.put_nowait(m.Finished(choice.command.id, "length"))
            else:
                unfinished.append(choice)
        return unfinished

    def _cancel(self, ids: list[int]) -> None:
        self._ids_in_engine.difference_update(ids)
        self._engine.cancel(ids)

    def _receive(self, event: m.Event) -> None:
        self.started.set()
        if isinstance(event, m.Finished | m.RequestFailed):
            self._ids_in_engine.discard(event.id)
        if isinstance(event, m.Started):
            self.started_at = self.started_at or time.time_ns()
            was_counted = self._count_cached_tokens(event)
            if was_counted and self._resume:
                self._resume.record(event, self._open_choices[event.id].index)
        else:
            self._events.put_nowait(event)

    def _count_cached_tokens(self, event: m.Started) -> bool:
        """Add a prompt's cached tokens to the usage, once for each prompt. Return whether this event was counted."""
        if not self._open_choices[event.id].counts_prompt or event.id in self._ids_with_cached_tokens_counted:
            return False
        self._ids_with_cached_tokens_counted.add(event.id)
        self.usage.cached_tokens += event.cached_tokens
        return True

    def _to_update(self, choice: Choice, event: m.Event) -> Update:
        """Decode one event, and close its choice if that ends it."""
        if event.id not in self._decoders:
            self._decoders[event.id] = choice.new_decoder()
        decoder = self._decoders[event.id]
        scored = None
        if isinstance(event, m.Token):
            pieces = decoder.push(event.token)
            self.usage.completion_tokens += 1
            if decoder.splitter.is_reasoning:
                self.usage.reasoning_tokens += 1
            if event.score:
                scored = self._tokens.scored(event.token, event.score)
        elif isinstance(event, m.Finished):
            pieces = decoder.finish(event.reason == "length")
        elif isinstance(event, m.PromptScored):
            pairs = zip(choice.command.prompt[1:], event.scores, strict=True)
            return Update(choice.index, [], prompt_scores=[self._tokens.scored(token, score) for token, score in pairs])
        else:
            assert isinstance(event, m.RequestFailed)
            raise to_request_error(event.message, event.code)
        if decoder.ending:
            del self._open_choices[event.id], self._decoders[event.id]
            self._cancel([event.id])  # After a stop string, the engine is still generating.
        return Update(choice.index, pieces, scored, decoder.ending)
