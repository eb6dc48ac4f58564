"""One request's choices on their way through the engine."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from modelserver_serving.chat.decoding import Decoder, TokenBytes
from modelserver_serving.chat.reply import Answer, Update, Usage
from modelserver_serving.chat.request import Refusal
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.supervisor import Supervisor


def engine_refusal(message: str, code: str | None) -> Refusal:
    return Refusal(message, code) if code else Refusal(message, "engine_error", 500)


@dataclass(frozen=True)
class Choice:
    index: int
    command: m.Generate
    decoder: Decoder
    counts_prompt: bool
    """Several choices of one prompt pay for it once."""


class Generation:
    """Starts when made, and must be closed."""

    def __init__(self, engine: Supervisor, tokens: TokenBytes, choices: Sequence[Choice], usage: Usage) -> None:
        self.size = len(choices)
        self.usage = usage
        self.started = asyncio.Event()
        usage.prompt_tokens = sum(len(choice.command.prompt) for choice in choices if choice.counts_prompt)
        self._engine = engine
        self._tokens = tokens
        self._open = {choice.command.id: choice for choice in choices}
        self._events: asyncio.Queue[m.Event] = asyncio.Queue()
        engine.submit([choice.command for choice in choices], self._receive)

    def close(self) -> None:
        self._engine.cancel(list(self._open))
        self._open.clear()

    async def updates(self) -> AsyncIterator[Update]:
        """Raises Refusal if the engine gives up on a choice."""
        while self._open:
            event = await self._events.get()
            if choice := self._open.get(event.id):
                yield self._update(choice, event)

    async def answers(self) -> list[Answer]:
        answers = [Answer() for _ in range(self.size)]
        async for update in self.updates():
            answers[update.choice].add(update)
        return answers

    def _receive(self, event: m.Event) -> None:
        self.started.set()
        if not isinstance(event, m.Started):
            self._events.put_nowait(event)
        elif self._open[event.id].counts_prompt:
            self.usage.cached_tokens += event.cached_tokens

    def _update(self, choice: Choice, event: m.Event) -> Update:
        decoder, scored = choice.decoder, None
        if isinstance(event, m.Token):
            pieces = decoder.push(event.token)
            self.usage.completion_tokens += 1
            self.usage.reasoning_tokens += decoder.splitter.is_reasoning
            scored = self._tokens.scored(event.token, event.score) if event.score else None
        elif isinstance(event, m.Finished):
            pieces = decoder.finish(event.reason == "length")
        elif isinstance(event, m.PromptScored):
            pairs = zip(choice.command.prompt[1:], event.scores, strict=True)
            return Update(choice.index, [], prompt_scores=[self._tokens.scored(*pair) for pair in pairs])
        else:
            assert isinstance(event, m.Failed)
            raise engine_refusal(event.message, event.code)
        if decoder.ending:
            del self._open[event.id]
            self._engine.cancel([event.id])
        return Update(choice.index, pieces, scored, decoder.ending)
