"""Reshapes a conversation, as clients send it, into what a given template accepts."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from modelserver_serving.chat.request import Conversation, Message, Tool
from modelserver_serving.chat.template import Json, Template, template_call

_TOOL_PROMPT = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""


def template_tools(tools: Sequence[Tool]) -> list[Json]:
    return [{"type": "function", "function": _described(tool)} for tool in tools]


def template_messages(
    conversation: Conversation, history: Sequence[Message], template: Template, default_system: str | None
) -> list[Json]:
    opening = next((index for index, message in enumerate(history) if message.role != "system"), len(history))
    instructions = [message.content for message in history[:opening]] or [default_system or ""]
    # Most templates refuse a later system message. As a user's it keeps its place, and the cached prefix.
    turns = [_as_user(message) if message.role == "system" else message for message in history[opening:]]
    turns = [_with_reasoning_apart(message, template) for message in turns]

    if template.tool_format is None:
        turns = [_without_calls(message) for message in turns]
        if tools := conversation.callable_tools:
            lines = "\n".join(json.dumps(_described(tool), ensure_ascii=False) for tool in tools)
            instructions.append(_TOOL_PROMPT.format(tools=lines))
    if conversation.json_schema is not None:
        schema = json.dumps(conversation.json_schema, ensure_ascii=False)
        instructions.append(f"Answer with JSON that follows this schema: {schema}")
    if system := "\n\n".join(filter(None, instructions)):
        turns.insert(0, Message("system" if template.takes_system else "user", system))

    turns = list(_merged(turns))
    if any(len(message.calls) > 1 for message in turns) and not template.takes_parallel_calls:
        turns = list(_one_call_at_a_time(turns))
    names = {call.id: call.name for message in turns for call in message.calls}
    return [_plain(message, names, template.reply_format.short_ids) for message in turns]


def _described(tool: Tool) -> Json:
    parameters = {"type": "object", **tool.parameters}
    parameters.setdefault("properties", {})
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _as_user(message: Message) -> Message:
    return Message("user", message.content)


def _with_reasoning_apart(message: Message, template: Template) -> Message:
    """Some clients send reasoning back inside the content, where escaping would hide it from the template."""
    opener, closer = template.reply_format.reasoning
    if message.role == "assistant" and closer in template.source and message.content.lstrip().startswith(opener):
        reasoning, found, content = message.content.lstrip().removeprefix(opener).partition(closer)
        if found:
            return replace(message, reasoning=reasoning.strip(), content=content.lstrip())
    return message


def _without_calls(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
    written = (
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False) for call in message.calls
    )
    parts = [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in written)]
    return replace(message, content="\n".join(filter(None, parts)), calls=())


def _merged(messages: Iterable[Message]) -> Iterator[Message]:
    """Many templates insist that roles alternate."""
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool":
            yield from run
        else:
            content = "\n\n".join(message.content for message in run if message.content)
            reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
            yield Message(role, content, reasoning, [call for message in run for call in message.calls])


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    postponed: dict[str, Message] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in postponed:
            yield postponed.pop(message.call_id)
        postponed |= {call.id: Message("assistant", calls=[call]) for call in message.calls[1:]}
        yield replace(message, calls=message.calls[:1])


def _plain(message: Message, names: dict[str, str], short_ids: bool) -> Json:
    def shown(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9] if short_ids else call_id

    plain: Json = {"role": message.role, "content": message.content}
    if message.calls:
        plain["tool_calls"] = [template_call(replace(call, id=shown(call.id))) for call in message.calls]
    if message.role == "tool":
        plain |= {"tool_call_id": shown(message.call_id), "name": names.get(message.call_id, "")}
    if message.reasoning:
        plain["reasoning_content"] = message.reasoning
        # gpt-oss calls it this, and refuses it beside both content and calls.
        if not (message.content and message.calls):
            plain["thinking"] = message.reasoning
    return plain
