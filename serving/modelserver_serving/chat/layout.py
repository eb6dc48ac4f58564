"""The order in which reasoning, text and tool calls may come in one reply, as a state machine.

The grammar and the parser are both made from it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from modelserver_serving.chat.formats.format import Format, MessageHeaders

StateName = Literal["start", "reasoning", "reasoned", "called", "text", "json", "header", "reasoning header"]
Content = Literal["space", "text", "reasoning", "header", "json"]


class Transition(NamedTuple):
    """A marker that leads to another state."""

    marker: str
    target: StateName


class CallStart(NamedTuple):
    """A way to begin tool calls. The state `called` follows them."""

    trigger: str
    """A pattern that commits the model to a call."""
    before_name: str
    """The pattern between that and the tool's name."""
    is_bare: bool = False
    """Whether the trigger counts only if a declared tool's name follows it."""


@dataclass(frozen=True)
class State:
    """One part of a reply. A state of `space` holds only whitespace, so its markers must come at its start."""

    content: Content
    transitions: Sequence[Transition] = ()
    call_starts: Sequence[CallStart] = ()
    otherwise: StateName | None = None
    """For `space`: the state that anything but a marker belongs to."""
    may_end: bool = True
    """Whether the reply may end here."""

    @property
    def ways_out(self) -> list[Transition | CallStart]:
        return [*self.transitions, *self.call_starts]


Layout = dict[StateName, State]


def free_layout(reply_format: Format, has_tools: bool, has_reasoning: bool, answer_tags: Sequence[str]) -> Layout:
    """Return the layout of a reply that may hold any text, with tool calls anywhere in it."""
    if reply_format.headers:
        return _layout_with_headers(reply_format, reply_format.headers, has_tools)

    in_text: list[CallStart] = []
    at_start: list[CallStart] = []
    if has_tools:
        in_text = [_after_opener(reply_format)]
        (at_start if reply_format.bare_json else in_text).extend(_bare_starts(reply_format))

    from_start = []
    after_reasoning = []
    if has_reasoning:
        # A model may close its reasoning twice, or after the tool call that has ended it.
        after_reasoning = [Transition(reply_format.reasoning_closer, "reasoned")]
        from_start = [Transition(reply_format.reasoning_opener, "reasoning"), *after_reasoning]
    return {
        "start": State("space", from_start, at_start, otherwise="text"),
        "reasoning": _reasoning(reply_format, has_tools, may_end=True),
        "reasoned": State("space", after_reasoning, at_start, otherwise="text"),
        "called": State("space", after_reasoning, at_start, otherwise="text"),
        "text": State("text", [Transition(tag, "text") for tag in answer_tags], in_text),
    }


def constrained_layout(reply_format: Format, has_tools: bool, has_reasoning: bool, has_answer: bool) -> Layout:
    """Return the layout of a reply that, after any reasoning, is either tool calls or a JSON answer."""
    call_starts = [_after_opener(reply_format), *_bare_starts(reply_format)] if has_tools else []
    to_answer = []
    otherwise: StateName | None = None
    if has_answer and reply_format.answer_header:
        to_answer = [Transition(reply_format.answer_header, "json")]
    elif has_answer:
        otherwise = "json"
    to_reasoning = [Transition(reply_format.reasoning_opener, "reasoning")] if has_reasoning else []
    return {
        "start": State("space", to_reasoning + to_answer, call_starts, otherwise, may_end=False),
        "reasoning": _reasoning(reply_format, has_tools and not reply_format.headers, may_end=False),
        "reasoned": State("space", to_answer, call_starts, otherwise, may_end=False),
        "called": State("space", call_starts=[] if reply_format.headers else call_starts),
        "json": State("json"),
    }


def _after_opener(reply_format: Format) -> CallStart:
    return CallStart(re.escape(reply_format.opener), reply_format.calls.list_start + reply_format.calls.before_name)


def _bare_starts(reply_format: Format) -> list[CallStart]:
    return [CallStart(reply_format.bare_opener, "", is_bare=True)] if reply_format.bare_opener else []


def call_in_reasoning(reply_format: Format) -> str:
    """Return the pattern that begins a call in unclosed reasoning. A mere mention of the opener does not."""
    trigger, before_name, _ = _after_opener(reply_format)
    return trigger + before_name


def _reasoning(reply_format: Format, has_tools: bool, may_end: bool) -> State:
    call_starts = [CallStart(call_in_reasoning(reply_format), "")] if has_tools else []
    return State("reasoning", [Transition(reply_format.reasoning_closer, "reasoned")], call_starts, may_end=may_end)


def _layout_with_headers(reply_format: Format, headers: MessageHeaders, has_tools: bool) -> Layout:
    to_header = [Transition(headers.message_end, "header"), Transition(headers.opener, "header")]
    call_starts = [CallStart(re.escape(headers.recipient), reply_format.calls.before_name)] if has_tools else []
    from_header = [Transition(headers.reasoning, "reasoning header"), Transition(headers.closer, "text")]
    return {
        "start": State("space", otherwise="header"),
        "header": State("header", from_header, call_starts),
        "reasoning header": State("header", [Transition(headers.closer, "reasoning")], call_starts),
        "reasoning": State("reasoning", to_header),
        "called": State("space", otherwise="text"),
        "text": State("text", to_header),
    }
