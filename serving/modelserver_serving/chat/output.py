"""Decides how the reply to a conversation is constrained and parsed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.grammars.reply import answer_schema, json_grammar, reply_grammar
from modelserver_serving.chat.layout import StateName, call_in_reasoning, constrained_layout, free_layout
from modelserver_serving.chat.parsers.marked import MarkedSplitter
from modelserver_serving.chat.parsers.splitter import Splitter, VerbatimSplitter
from modelserver_serving.chat.request import REASONING_BUDGETS, Conversation
from modelserver_serving.chat.schemas.tools import Loosening, enforce
from modelserver_serving.chat.template import Template
from modelserver_serving.engine.messages import Grammar, ReasoningLimit

MAX_FORCED_CALLS = 8
# A smaller `max_tokens` was chosen for the answer alone, unless the request asks for reasoning.
_MIN_TOKENS_FOR_UNASKED_REASONING = 2048


@dataclass(frozen=True)
class OutputParserConfig:
    """How to constrain and parse the reply to one prompt. The defaults suit a raw completion."""

    new_splitter: Callable[[], Splitter] = VerbatimSplitter
    """Creates the parser for one choice."""
    grammar: Grammar | None = None
    reasoning: ReasoningLimit | None = None
    """None if the reply cannot hold reasoning."""
    template_stops: Sequence[str] = ()
    """Stop strings that end the assistant's turn, beside those of the request."""
    markers: Sequence[str] = ()
    """Control tokens that are part of these reach the splitter. All others are hidden."""

    def reasoning_limit(self, max_tokens: int) -> ReasoningLimit | None:
        """Return the limit for a choice of at most `max_tokens`. A constrained reply always gets room to answer."""
        if self.reasoning is None:
            return None
        if self.reasoning.tokens is not None and self.reasoning.tokens < max_tokens:
            return self.reasoning
        if self.grammar and not self.grammar.has_free_text:
            return msgspec.structs.replace(self.reasoning, tokens=max_tokens // 2)
        return None


@dataclass(frozen=True)
class ReplyPlan:
    """What a rendered prompt says about its reply."""

    conversation: Conversation
    template: Template
    first_state: StateName
    answer_tags: Sequence[str]
    reasoning_budget: int | None

    def parser_config(self, loosened: Mapping[str, Loosening]) -> OutputParserConfig:
        """Return the config in which the `loosened` tools are not held to their whole schemas."""
        conversation = self.conversation
        if conversation.gbnf is not None:
            return raw_config(None, conversation.gbnf)
        reply_format = self.template.reply_format
        tools = [enforce(tool, loosened.get(tool.name)) for tool in conversation.callable_tools]
        has_reasoning = self.template.has_reasoning

        answer = None
        if conversation.answer_schema is not None:
            answer = answer_schema(conversation.answer_schema, conversation.strict)
        if conversation.is_constrained:
            has_reasoning = has_reasoning and self.reasoning_budget != 0
            layout = constrained_layout(reply_format, bool(tools), has_reasoning, has_answer=answer is not None)
        else:
            layout = free_layout(reply_format, bool(tools), has_reasoning, self.answer_tags)

        needs_grammar = bool(tools) or conversation.is_constrained
        markers = self._markers(needs_grammar)
        grammar = None
        if needs_grammar:
            text = reply_grammar(layout, self.first_state, reply_format, tools, answer)
            optional_call = reply_format.opener if tools and answer is not None else ""
            grammar = Grammar(text, markers, has_free_text=not conversation.is_constrained, optional_call=optional_call)
        new_splitter = partial(MarkedSplitter, layout, self.first_state, reply_format.calls, tools, self._max_calls())
        config = OutputParserConfig(new_splitter, grammar, markers=markers)
        if not conversation.is_constrained:
            config = replace(config, template_stops=self.template.stops)
        if has_reasoning and self.first_state != "text":
            config = replace(config, reasoning=self._reasoning_limit(reply_format, bool(tools)))
        return config

    def _markers(self, has_grammar: bool) -> tuple[str, ...]:
        """With a grammar, these are the same for all of a template's requests, so the engine prepares them once."""
        reply_format = self.template.reply_format
        markers = []
        if self.template.has_reasoning:
            markers += [reply_format.reasoning_opener, reply_format.reasoning_closer]
        if has_grammar or reply_format.headers or reply_format.answer_header:
            markers += reply_format.tool_call_markers
        return tuple(markers)

    def _max_calls(self) -> int | None:
        conversation = self.conversation
        choice = conversation.tool_choice
        names_one_tool = choice.mode == "required" and choice.names is not None and len(choice.names) == 1
        if names_one_tool or not choice.parallel:
            return 1
        # A small model that may write nothing else would repeat its call until the tokens run out.
        return MAX_FORCED_CALLS if conversation.is_constrained else None

    def _reasoning_limit(self, reply_format: Format, has_tools: bool) -> ReasoningLimit:
        return ReasoningLimit(
            tokens=self.reasoning_budget,
            opener="" if self.first_state == "reasoning" else reply_format.reasoning_opener,
            closer=reply_format.reasoning_closer,
            call_start=call_in_reasoning(reply_format) if has_tools else "",
            markers=self._markers(has_grammar=True),
        )


def reasoning_budget(conversation: Conversation, enable_thinking: object) -> int | None:
    """Return the most tokens that the model may reason for, given the template's variable `enable_thinking`."""
    budget = conversation.reasoning_budget
    if budget is None:
        budget = REASONING_BUDGETS.get(conversation.effort or "")
    if not conversation.is_constrained:
        return budget
    max_tokens = conversation.max_tokens
    has_little_room = max_tokens is not None and max_tokens < _MIN_TOKENS_FOR_UNASKED_REASONING
    is_unasked = enable_thinking is None and budget is None
    if conversation.gbnf is not None or enable_thinking is False or (is_unasked and has_little_room):
        return 0
    return budget


def raw_config(json_schema: dict[str, Any] | None, gbnf: str | None, strict: bool = False) -> OutputParserConfig:
    """Return the config for a reply that is taken as it is, and follows the schema or the grammar if there is one."""
    if gbnf is not None:
        return OutputParserConfig(grammar=Grammar(gbnf, is_gbnf=True))
    if json_schema is not None:
        return OutputParserConfig(grammar=Grammar(json_grammar(answer_schema(json_schema, strict))))
    return OutputParserConfig()
