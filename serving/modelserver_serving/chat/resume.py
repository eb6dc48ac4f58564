"""A replica's side of resuming a stream that another replica began.

While it streams, a replica puts the engine's events into checkpoints, and the gateway keeps them in its resume log.
After a failover, the gateway sends that log to another replica in an envelope. The envelope's content is untrusted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from modelserver_core.protocol import internal
from modelserver_core.protocol.errors import RequestError
from modelserver_serving.chat.decoding import TokenBytes
from modelserver_serving.engine.messages import Finished, Generate, PromptScored, Score, Started, Token

LoggedEvent = Started | PromptScored | Token | Finished
"""An engine event in the resume log. Its `id` is the index of its choice."""


class ResponseIdentity(msgspec.Struct, frozen=True, omit_defaults=True):
    """The random values and the timestamp of a reply. With the engine's events, they determine the whole reply."""

    nonce: str
    seed: int
    created: int
    revision: str
    """The `resume_fingerprint` of the replica that began the reply."""
    adapter: str = ""
    """The digest of the adapter with which it began."""


class Envelope(msgspec.Struct, frozen=True):
    """What the gateway sends to resume a stream. Its JSON is shared with gateways of other releases."""

    version: int
    response_identity: ResponseIdentity = msgspec.field(name="opening")
    delivered_frames: int = msgspec.field(name="frames")
    events: list[LoggedEvent]


class ResumeState:
    """One request's events: those to replay from an envelope, and the new ones for the next checkpoint."""

    def __init__(self) -> None:
        self.past: list[LoggedEvent] = []
        """The events to replay."""
        self.delivered = 0
        """How many frames the client already has, which must not be sent again."""
        self._unsent: list[LoggedEvent] = []

    def resume(self, envelope_json: bytes, revision: str) -> ResponseIdentity:
        """Load an envelope and return the reply's seed. Raises RequestError unless `revision` began the reply."""
        try:
            envelope = msgspec.json.decode(envelope_json, type=Envelope)
        except msgspec.DecodeError as error:
            raise _invalid_envelope(str(error)) from None
        if envelope.version != internal.ENVELOPE_VERSION or envelope.response_identity.revision != revision:
            raise other_revision()
        self.past = envelope.events
        self.delivered = envelope.delivered_frames
        return envelope.response_identity

    def record(self, event: LoggedEvent, choice: int) -> None:
        """Keep an event for the next checkpoint."""
        self._unsent.append(msgspec.structs.replace(event, id=choice))

    def take(self) -> bytes:
        """Return and forget the events since the last checkpoint, as the items of a JSON array without its brackets."""
        events = self._unsent
        self._unsent = []
        return msgspec.json.encode(events)[1:-1]


def remaining_commands(commands: Sequence[Generate], past: Sequence[LoggedEvent], tokens: TokenBytes) -> list[Generate]:
    """Return the commands that continue after the `past` events. Raises RequestError for an impossible event."""
    choices = [_ReplayedChoice(command, tokens) for command in commands]
    for event in past:
        if not 0 <= event.id < len(choices) or choices[event.id].is_finished:
            raise _invalid_envelope("an event belongs to no open choice")
        choices[event.id].apply(event)
    return [choice.remaining_command() for choice in choices]


@dataclass
class _ReplayedChoice:
    """Validates one choice's past events, and tracks how far they have taken it."""

    command: Generate
    tokens: TokenBytes
    output: list[int] = field(default_factory=list)
    is_prompt_scored: bool = False
    is_finished: bool = False

    def apply(self, event: LoggedEvent) -> None:
        if isinstance(event, Finished):
            self.is_finished = True
        elif isinstance(event, Started):
            if not 0 <= event.cached_tokens <= len(self.command.prompt):
                raise _invalid_envelope("more is cached than the prompt holds")
        elif isinstance(event, PromptScored):
            if len(event.scores) != len(self.command.prompt) - 1:
                raise _invalid_envelope("the scores are not the prompt's")
            for score in event.scores:
                self._check_score(score)
            self.is_prompt_scored = True
        else:
            has_end_token = bool(self.output) and self.output[-1] in self.tokens.end
            if has_end_token or len(self.output) >= self.command.max_tokens:
                raise _invalid_envelope("an answer goes on past its end")
            self._check_token(event.token)
            if event.score:
                self._check_score(event.score)
            self.output.append(event.token)

    def remaining_command(self) -> Generate:
        score_prompt = self.command.score_prompt and not self.is_prompt_scored
        return msgspec.structs.replace(self.command, output=self.output, score_prompt=score_prompt)

    def _check_score(self, score: Score) -> None:
        for token, _ in score.top:
            self._check_token(token)

    def _check_token(self, token: int) -> None:
        if not 0 <= token < len(self.tokens.pieces):
            raise _invalid_envelope("a token lies outside the vocabulary")


def other_revision() -> RequestError:
    return RequestError("This replica runs another revision.", "other_revision", internal.OTHER_REVISION)


def _invalid_envelope(cause: str) -> RequestError:
    return RequestError(f"The resume envelope is not valid: {cause}.", "invalid_envelope")
