"""Parses a reply in the model's own format, where markers such as `<think>` set off reasoning and tool calls."""

import re
from collections.abc import Sequence
from itertools import groupby

import regex

from modelserver_serving.chat.formats.syntax import CallSyntax
from modelserver_serving.chat.layout import CallStart, Layout, State, StateName, Transition
from modelserver_serving.chat.parsers.arguments import read_arguments
from modelserver_serving.chat.parsers.reader import Reader, Steps, UnexpectedTextError
from modelserver_serving.chat.reply import Piece, PieceKind
from modelserver_serving.chat.schemas.tools import EnforcedTool

_KINDS: dict[str, PieceKind] = {"text": "text", "json": "text", "reasoning": "reasoning"}


class MarkedSplitter:
    """Follows a layout from the state `first`, and streams all that it reads. The reply ends after `max_calls`.

    Only a grammar makes it safe to stream a tool call before it is complete.
    """

    def __init__(
        self, layout: Layout, first: StateName, syntax: CallSyntax, tools: Sequence[EnforcedTool], max_calls: int | None
    ) -> None:
        self.is_done = False
        self._layout = layout
        self._state = layout[first]
        self._syntax = syntax
        self._tools = {enforced.tool.name: enforced for enforced in tools}
        longest_first = sorted(self._tools, key=len, reverse=True)
        self._name = f"(?P<name>{'|'.join(map(re.escape, longest_first))}){syntax.name_closer}"
        self._max_calls = max_calls
        self._call_count = 0
        self._is_in_call = False
        self._strips_leading_space = first != "text"
        self._held_space = ""
        """Whitespace after text. It is dropped if a marker follows, but put back if text goes on after a tool call."""
        self._reader = Reader()
        self._steps = self._read_reply()

    @property
    def is_reasoning(self) -> bool:
        return self._state.content == "reasoning" and not self._is_in_call

    def push(self, text: str) -> list[Piece]:
        self._reader.text += text
        pieces = []
        while (piece := next(self._steps, None)) is not None:
            if piece.text:
                pieces.append(piece)
        return _join_arguments(pieces)

    def finish(self) -> list[Piece]:
        self._reader.has_ended = True
        return self.push("")

    def _read_reply(self) -> Steps[None]:
        while not self.is_done:
            state = self._state
            way_out = yield from (self._read_space(state) if state.content == "space" else self._read_content(state))
            if way_out is None:
                return
            if isinstance(way_out, Transition):
                self._reader.take(len(way_out.marker))
                self._state = self._layout[way_out.target]
                if state.content != "space":
                    self._held_space = ""
                    self._strips_leading_space = True
            else:
                yield from self._read_calls(way_out)

    def _read_space(self, state: State) -> Steps[Transition | CallStart | None]:
        """Skip whitespace, and return what comes next. None is the end of the reply."""
        yield from self._reader.expect(r"\s*", longest=True)
        ways_out = state.ways_out
        if ways_out and (match := (yield from self._reader.peek(self._pattern(ways_out)))):
            return _matched(ways_out, match)
        return Transition("", state.otherwise) if state.otherwise else None

    def _read_content(self, state: State) -> Steps[Transition | CallStart | None]:
        """Stream text or reasoning up to the next marker, and return that. None is the end of the reply."""
        ways_out = state.ways_out
        pattern = self._pattern(ways_out)
        while True:
            text, match = self._reader.take_until(pattern) if ways_out else (self._take_all(), None)
            is_last = self._reader.has_ended and match is None
            if kind := _KINDS.get(state.content):
                holds_space = kind == "reasoning" or (bool(ways_out) and not is_last)
                yield Piece(kind, self._release(text, holds_space))
            if match:
                return _matched(ways_out, match)
            if is_last:
                return None
            yield None

    def _take_all(self) -> str:
        return self._reader.take(len(self._reader.text))

    def _release(self, text: str, holds_space: bool) -> str:
        """Return the part of some new text that can be sent now."""
        if self._strips_leading_space:
            text = text.lstrip()
            if not text:
                return ""
            self._strips_leading_space = False
        end = len(text.rstrip()) if holds_space else len(text)
        if holds_space and end == 0:
            self._held_space += text
            return ""
        released = self._held_space + text[:end]
        self._held_space = text[end:]
        return released

    def _read_calls(self, start: CallStart) -> Steps[None]:
        """Read one tool call, or a section of them. The text starts with the trigger."""
        reader = self._reader
        syntax = self._syntax
        rest_of_head = self._name + syntax.before_arguments
        self._is_in_call = True
        head = yield from reader.accept(start.trigger + start.before_name + rest_of_head, longest=True)
        if head is None:
            yield from self._read_false_start()
            return
        if self._state.content == "reasoning":
            self._held_space = ""
        try:
            while head:
                yield Piece("call", head["name"])
                yield from read_arguments(reader, syntax, self._tools[head["name"]])
                self._call_count += 1
                if self._call_count == self._max_calls:
                    self.is_done = True
                    return
                head = None
                if syntax.separator is not None:
                    head = yield from reader.accept(syntax.separator + syntax.before_name + rest_of_head, longest=True)
            yield from reader.expect(syntax.closer)
        except UnexpectedTextError:
            if reader.has_ended:  # The token limit has cut the call off.
                self._take_all()
        self._is_in_call = False
        self._strips_leading_space = True
        self._state = self._layout["called"]

    def _read_false_start(self) -> Steps[None]:
        """Go on after a trigger that no call follows: it was cut off, or begins a JSON answer that resembles one."""
        self._is_in_call = False
        state = self._state
        if state.content == "space":
            self._state = self._layout[state.otherwise] if state.otherwise else State("header")
        elif kind := _KINDS.get(state.content):
            yield Piece(kind, self._release(self._reader.take(1), holds_space=False))
        else:
            self._reader.take(1)

    def _pattern(self, ways_out: Sequence[Transition | CallStart]) -> str:
        """Return a pattern with a group for each way out of a state."""
        patterns = []
        for way_out in ways_out:
            if isinstance(way_out, Transition):
                patterns.append(re.escape(way_out.marker))
            else:
                patterns.append(way_out.trigger + self._name if way_out.is_bare else way_out.trigger)
        return "|".join(f"(?P<way{index}>{pattern})" for index, pattern in enumerate(patterns))


def _matched(ways_out: Sequence[Transition | CallStart], match: regex.Match[str]) -> Transition | CallStart:
    return next(way_out for index, way_out in enumerate(ways_out) if match[f"way{index}"] is not None)


def _join_arguments(pieces: list[Piece]) -> list[Piece]:
    """Join neighbouring pieces of arguments, so that a token makes one event."""
    joined: list[Piece] = []
    for kind, run in groupby(pieces, lambda piece: piece.kind):
        if kind == "arguments":
            joined.append(Piece(kind, "".join(piece.text for piece in run)))
        else:
            joined += run
    return joined
