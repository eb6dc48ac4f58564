"""Finds the tightest grammar for a reply that the engine can compile.

An agent offers tools that others wrote. One schema that does not compile must not stop it, unless that one is strict.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from modelserver_core.protocol.errors import RequestError
from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.grammars.reply import tool_grammar
from modelserver_serving.chat.output import OutputParserConfig, ReplyPlan
from modelserver_serving.chat.request import Tool
from modelserver_serving.chat.schemas.limits import check_tool_schemas
from modelserver_serving.chat.schemas.tools import Loosening, enforce
from modelserver_serving.engine.messages import Grammar

InThread = Callable[[Callable[[], Any]], Awaitable[Any]]
Check = Callable[[Grammar], Awaitable[None]]
"""Raises RequestError unless the grammar compiles."""


async def enforceable_config(plan: ReplyPlan, in_thread: InThread, check: Check) -> OutputParserConfig:
    """Return the reply's config. Raises RequestError if a strict tool or the answer's schema cannot be enforced."""
    conversation = plan.conversation
    if not conversation.callable_tools and not conversation.is_constrained:
        return plan.parser_config({})

    async def checked_config(loosened: dict[str, Loosening]) -> OutputParserConfig:
        config: OutputParserConfig = await in_thread(partial(plan.parser_config, loosened))
        if config.grammar:
            await check(config.grammar)
        return config

    async def least_loosening(tool: Tool) -> Loosening | None:
        for loosening in (None, "types"):
            try:
                await check(await in_thread(partial(_grammar_of, plan.template.reply_format, tool, loosening)))
            except RequestError as error:
                _raise_unless_about_schema(error)
                if tool.strict or tool.input_grammar:
                    raise RequestError(f"The tool {tool.name}: {error}", error.code, param="tools") from None
            else:
                return loosening
        return "name"

    only_names: dict[str, Loosening] = {
        tool.name: "name" for tool in conversation.callable_tools if not (tool.strict or tool.input_grammar)
    }
    if conversation.callable_tools and not await in_thread(partial(check_tool_schemas, conversation)):
        return await checked_config(only_names)
    try:
        return await checked_config({})
    except RequestError as error:
        _raise_unless_about_schema(error)

    loosenings = {tool.name: await least_loosening(tool) for tool in conversation.callable_tools}
    try:
        return await checked_config({name: loosening for name, loosening in loosenings.items() if loosening})
    except RequestError as error:
        _raise_unless_about_schema(error)
    # Each tool compiles by itself, so together they are too large, or else the answer's schema is at fault.
    return await checked_config(only_names)


def _grammar_of(reply_format: Format, tool: Tool, loosening: Loosening | None) -> Grammar:
    return Grammar(tool_grammar(reply_format, enforce(tool, loosening)))


def _raise_unless_about_schema(error: RequestError) -> None:
    if error.code != "invalid_json_schema":
        raise error
