"""The internal stream of updates from which every protocol's reply is written.

An unstreamed reply is made by collecting the same updates into an `Answer`.
"""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

PieceKind = Literal["text", "reasoning", "call", "arguments"]


class Piece(NamedTuple):
    """A fragment of a reply: some text, some reasoning, the start of a tool call, or some of its arguments."""

    kind: PieceKind
    text: str
    """For a `call`, the tool's name. Its `arguments` follow as pieces of JSON text."""
    call_id: str = ""
    """For a `call`, the id that the client must send back. Empty if any will do."""


class Call(NamedTuple):
    """A tool call, with as much of its arguments as there is."""

    name: str
    arguments: str
    id: str


class Alternative(NamedTuple):
    """A token that could stand at some position, with its logprob."""

    data: bytes
    logprob: float

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class ScoredToken(NamedTuple):
    """The logprobs at one position: of the token that stands there, and of the likeliest tokens."""

    token: Alternative
    top: list[Alternative]


class FinishReason(NamedTuple):
    """Why a choice ended."""

    reason: Literal["stop", "length", "tool_calls", "content_filter"]
    stop_string: str | None = None
    """The request's stop string that matched, if one did."""


class Update(NamedTuple):
    """What one step of generation adds to the choice with the index `choice`."""

    choice: int
    pieces: list[Piece]
    scored: ScoredToken | None = None
    ending: FinishReason | None = None
    prompt_scores: list[ScoredToken] | None = None


@dataclass
class Usage:
    """The token counts of one request, over all its choices."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass
class Answer:
    """All updates of one choice, collected."""

    pieces: list[Piece] = field(default_factory=list)
    scores: list[ScoredToken] = field(default_factory=list)
    prompt_scores: list[ScoredToken] = field(default_factory=list)
    ending: FinishReason = FinishReason("stop")

    def add(self, update: Update) -> None:
        self.pieces += update.pieces
        if update.scored:
            self.scores.append(update.scored)
        if update.prompt_scores:
            self.prompt_scores += update.prompt_scores
        if update.ending:
            self.ending = update.ending

    def joined(self, kind: PieceKind) -> str:
        """Return the text of all pieces of one kind."""
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    def calls(self) -> list[Call]:
        calls: list[Call] = []
        for kind, pieces in groupby(self.pieces, lambda piece: piece.kind):
            if kind == "call":
                calls += [Call(piece.text, "", piece.call_id) for piece in pieces]
            elif kind == "arguments":
                calls[-1] = calls[-1]._replace(arguments="".join(piece.text for piece in pieces))
        return calls
