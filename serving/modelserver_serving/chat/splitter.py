"""One state machine that splits a reply into text, reasoning and tool calls."""

import json
from collections.abc import Sequence
from typing import Literal, Protocol

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.markers import find_marker
from modelserver_serving.chat.reply import Piece
from modelserver_serving.chat.request import Tool

Mode = Literal["start", "text", "reasoning", "header", "call"]


class Splitter(Protocol):
    @property
    def is_reasoning(self) -> bool: ...

    def push(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]: ...


class Verbatim:
    is_reasoning = False

    def push(self, text: str) -> list[Piece]:
        return [Piece("text", text)] if text else []

    def finish(self) -> list[Piece]:
        return []


class MarkedSplitter:
    """A call is held until it is whole and parses, so a client never sees a broken one."""

    def __init__(self, format: Format, tools: Sequence[Tool], reasons: bool, mode: Mode = "start") -> None:
        self._format = format
        self._tools = tools
        self._mode = mode
        self._pending = ""
        self._held: list[str] = []
        self._opener = ""
        self._blanks = ""
        """What stood between the text and a call. It comes back if more text follows."""
        self._trims = mode != "text"
        self._exits: dict[Mode, dict[str, Mode]]
        if headers := format.headers:
            ends: dict[str, Mode] = {headers.message_end: "header", headers.opener: "header"}
            self._exits = {"header": {headers.closer: "text"}, "text": ends, "reasoning": ends, "call": ends}
            self._mode = "header" if mode == "start" else mode
            return
        calls: dict[str, Mode] = {format.opener: "call"} if tools else {}
        starts: dict[str, Mode] = {format.reasoning[0]: "reasoning"} if reasons else {}
        if tools and format.bare_opener:
            starts[format.bare_opener] = "call"
        self._exits = {
            "start": starts,
            "text": calls,
            "reasoning": {format.reasoning[1]: "start"},
            "call": {format.closer: "text"} if format.closer else calls,
        }

    @property
    def is_reasoning(self) -> bool:
        return self._mode == "reasoning"

    def push(self, text: str) -> list[Piece]:
        self._pending += text
        pieces: list[Piece] = []
        while self._advance(pieces):
            pass
        return pieces

    def finish(self) -> list[Piece]:
        rest, self._pending = self._pending, ""
        return self._close(rest.rstrip() if self.is_reasoning else rest, "")

    def _advance(self, pieces: list[Piece]) -> bool:
        """Consume up to the next marker. Returns whether the mode changed."""
        if self._trims:
            self._pending = self._pending.lstrip()
        pending, exits = self._pending, self._exits[self._mode]
        if not pending:
            return False
        start, marker = find_marker(pending, exits)
        if self._mode == "start" and start > 0:
            self._mode = "text"
            return True
        if marker is not None:
            self._pending = pending[start + len(marker) :]
            self._switch(pending[:start], marker, exits[marker], pieces)
            return True
        if self._mode in ("call", "header"):
            self._held.append(pending[:start])
        elif exits:
            # Blanks before a marker belong to the marker.
            start = len(pending[:start].rstrip())
        if start and self._mode in ("text", "reasoning"):
            pieces.append(self._words(pending[:start]))
            self._trims = False
        self._pending = pending[start:]
        return False

    def _switch(self, body: str, marker: str, target: Mode, pieces: list[Piece]) -> None:
        if self._mode == "header":
            assert self._format.headers is not None
            header = "".join(self._held) + body
            target = self._format.headers.kind(header)
            self._held = [header + marker] if target == "call" else []
        else:
            closer = marker if marker == self._format.closer else ""
            pieces += self._close(body if self._mode == "call" else body.rstrip(), closer)
            if self._mode == "text" and target == "call":
                self._blanks += body[len(body.rstrip()) :]
            is_bare = marker == self._format.bare_opener
            self._held, self._opener = ([marker], "") if is_bare else ([], marker)
        was_no_call = self._mode == "call" and pieces[-1].kind == "text"
        self._mode, self._trims = target, target != "call" and not was_no_call

    def _close(self, body: str, closer: str) -> list[Piece]:
        if self._mode == "call":
            return self._calls("".join(self._held) + body, closer)
        if self._mode == "header" or not body:
            return []
        return [self._words(body)]

    def _words(self, text: str) -> Piece:
        blanks, self._blanks = self._blanks, ""
        return Piece("reasoning" if self.is_reasoning else "text", blanks + text)

    def _calls(self, text: str, closer: str) -> list[Piece]:
        try:
            calls, rest = self._format.parse(text, self._tools)
            if calls and {call.name for call in calls} <= {tool.name for tool in self._tools}:
                pieces = [
                    piece
                    for call in calls
                    for piece in (Piece("call", call.name), Piece("arguments", _arguments(call.arguments)))
                ]
                return [*pieces, self._words(rest.strip())] if rest.strip() else pieces
        except (ValueError, RecursionError):
            pass
        # Not a call after all. It is still what the model wrote, so it is not dropped.
        if self._format.headers:
            return [Piece("text", text.partition(self._format.headers.closer)[2])]
        return [self._words(self._opener + text + closer)]


def _arguments(arguments: object) -> str:
    """Raises ValueError for what JSON in UTF-8 cannot carry: an infinity, or half a surrogate pair."""
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
