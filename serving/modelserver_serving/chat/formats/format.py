"""The description of how one model family writes tool calls and reasoning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from modelserver_serving.chat.formats.syntax import CallSyntax
from modelserver_serving.chat.request import Tool, ToolCall


@dataclass(frozen=True)
class MessageHeaders:
    """The markers of a format whose reply is a series of messages, each with a header that gives its kind."""

    opener: str
    """Starts a header."""
    closer: str
    """Ends a header, and starts its message."""
    message_end: str
    reasoning: str
    """In a header, announces reasoning."""
    recipient: str
    """In a header, starts a tool call."""


@dataclass(frozen=True)
class ToolPrompt:
    """The part of a system prompt that lists the tools, and says how to call them."""

    before: str
    describe: Callable[[Tool], str]
    after: str


@dataclass(frozen=True)
class Format:
    """One model family's markers, and the syntax of its tool calls."""

    name: str
    template_hint: str
    """Text that every chat template of this format contains."""
    opener: str
    """Starts a tool call, or a section of them."""
    calls: CallSyntax
    inner_markers: tuple[str, ...] = ()
    """The text in `calls` that a vocabulary may have as control tokens."""
    bare_opener: str | None = None
    """A pattern that starts a call without the opener, if a declared tool's name follows."""
    bare_json: bool = False
    """Whether such a call looks like a JSON answer, and therefore counts only at the start of a reply."""
    reasoning_opener: str = "<think>"
    reasoning_closer: str = "</think>"
    headers: MessageHeaders | None = None
    answer_header: str = ""
    """What the model must write before an answer."""
    answer_tags: Callable[[str], tuple[str, ...]] = lambda prompt: ()
    """Given the prompt, returns the tags that the model puts around its answer. They are dropped."""
    call_id: Callable[[ToolCall, int], str] = lambda call, index: call.id
    """Returns the id that the template needs for a past tool call, given how many calls came before it."""
    adapt_schema: Callable[[dict[str, Any]], dict[str, Any]] = lambda schema: schema
    """Rewrites a tool's parameters where the template would fail on them."""
    finish_prompt: Callable[[str], str] = lambda prompt: prompt
    """Adds what the template leaves out at the end of a prompt."""
    write_calls: Callable[[Sequence[ToolCall]], str] | None = None
    """Writes past tool calls as the model does, for a family in which some templates cannot."""
    tool_prompt: ToolPrompt | None = None
    """For a family in which some templates ignore the tools."""

    @property
    def tool_call_markers(self) -> list[str]:
        """All markers that are needed to find and parse tool calls."""
        return [self.opener, *self.inner_markers]
