"""Reshapes a conversation, as clients send it, into the messages that a given chat template accepts."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from modelserver_serving.chat.formats import hermes
from modelserver_serving.chat.formats.format import Format
from modelserver_serving.chat.request import Conversation, Message, Tool, ToolCall
from modelserver_serving.chat.template import Json, Template, template_tool_call

# Describes tools to a model whose template has no tool-call format of its own.
_GENERIC_TOOL_PROMPT = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""

# Turns for templates that insist on them. They have text, since some of those also reject an empty message.
_FILLER_GREETING = Message("user", "Hello.")
_FILLER_ANSWER = Message("assistant", "Understood.")
_FILLER_RESULT = "No result."


def template_tools(tools: Sequence[Tool], tool_format: Format) -> list[Json]:
    """Return a template's `tools` variable."""
    adapted = [replace(tool, parameters=tool_format.adapt_schema(tool.parameters)) for tool in tools]
    return [{"type": "function", "function": _describe_tool(tool)} for tool in adapted]


def template_messages(
    conversation: Conversation, history: Sequence[Message], template: Template, default_system: str | None
) -> list[Json]:
    """Return a template's `messages` variable. `history` is the conversation's messages without one to continue."""
    system_messages = list(takewhile(lambda message: message.role == "system", history))
    turns = []
    for message in history[len(system_messages) :]:
        if message.role == "system":
            # Most templates reject a later system message. As a user message it keeps its place and the cached prefix.
            message = Message("user", message.content)
        message = _extract_reasoning(message, template)
        if template.tool_format is None:
            message = _tool_use_as_text(message)
        turns.append(message)

    instructions = [message.content for message in system_messages] or [default_system or ""]
    system_prompt = _join_paragraphs([*instructions, *_output_instructions(conversation, template)])
    if system_prompt:
        ends_with_result = bool(turns) and turns[-1].role == "tool"
        keeps_system = template.supports_system_role and (not ends_with_result or template.keeps_system_after_results)
        turns.insert(0, Message("system" if keeps_system else "user", system_prompt))
    if all(message.role != "user" for message in turns) and template.needs_a_user_turn:
        turns.insert(1 if system_prompt else 0, _FILLER_GREETING)

    turns = list(_with_missing_results(merge_same_roles(turns)))
    has_parallel_calls = any(len(message.calls) > 1 for message in turns)
    if has_parallel_calls and not template.supports_parallel_calls:
        turns = list(_serialize_parallel_calls(turns))
    turns = list(_with_filler_turns(turns, template))
    turns = list(_with_template_call_ids(turns, template.reply_format))

    tool_names_by_call_id = {}
    for message in turns:
        for call in message.calls:
            tool_names_by_call_id[call.id] = call.name
    return [_template_message(message, tool_names_by_call_id) for message in turns]


def _output_instructions(conversation: Conversation, template: Template) -> list[str]:
    """Return what the system prompt must add about the tools and the JSON schema."""
    instructions = []
    tools = conversation.callable_tools
    if tools and template.tool_format is None:
        lines = "\n".join(json.dumps(_describe_tool(tool), ensure_ascii=False) for tool in tools)
        instructions.append(_GENERIC_TOOL_PROMPT.format(tools=lines))
    if conversation.answer_schema is not None:
        schema = json.dumps(conversation.answer_schema, ensure_ascii=False)
        answer = "Once you need no more tools, answer" if tools else "Answer"
        instructions.append(f"{answer} with JSON that follows this schema: {schema}")
    return instructions


def _describe_tool(tool: Tool) -> Json:
    parameters = {"type": "object", **tool.parameters}
    parameters.setdefault("properties", {})
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _extract_reasoning(message: Message, template: Template) -> Message:
    """Move reasoning out of an assistant message's content, where escaping would hide it from the template."""
    opener = template.reply_format.reasoning_opener
    closer = template.reply_format.reasoning_closer
    if message.role != "assistant" or closer not in template.source:
        return message
    content = message.content.lstrip()
    if not content.startswith(opener):
        return message
    reasoning, found_closer, answer = content.removeprefix(opener).partition(closer)
    if not found_closer:
        return message
    return replace(message, reasoning=reasoning.strip(), content=answer.lstrip())


def _tool_use_as_text(message: Message) -> Message:
    """Rewrite tool calls and tool results as plain text, in the form that the generic tool prompt describes."""
    if message.role == "tool":
        return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
    parts = [message.content] if message.content else []
    parts += [hermes.write_call(call) for call in message.calls]
    return replace(message, content="\n".join(parts), calls=())


def merge_same_roles(messages: Iterable[Message]) -> Iterator[Message]:
    """Merge consecutive messages of one role, except tool results. Many templates insist that roles alternate."""
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "tool":
            yield from run
        else:
            content = _join_paragraphs(message.content for message in run)
            reasoning = _join_paragraphs(message.reasoning for message in run)
            calls = [call for message in run for call in message.calls]
            yield Message(role, content, reasoning, calls)


def _with_missing_results(messages: Iterable[Message]) -> Iterator[Message]:
    """Where only some of a message's calls have results, add the others. Templates pair the two by their position."""
    calls: Sequence[ToolCall] = ()
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        results = {message.call_id: message for message in run}
        if not are_results:
            calls = run[-1].calls
        elif len(results) == len(run) and results.keys() < {call.id for call in calls}:
            run = [results.get(call.id) or Message("tool", _FILLER_RESULT, call_id=call.id) for call in calls]
        yield from run


def _serialize_parallel_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Leave one tool call in each message. Every further one gets a message of its own, just before its result."""
    answered = {message.call_id for message in messages if message.role == "tool"}
    postponed: dict[str, Message] = {}
    for message in messages:
        if message.role == "tool" and message.call_id in postponed:
            yield postponed.pop(message.call_id)
        yield replace(message, calls=message.calls[:1])
        for call in message.calls[1:]:
            if call.id in answered:
                postponed[call.id] = Message("assistant", calls=[call])
            else:
                yield Message("assistant", calls=[call])


def _with_filler_turns(messages: Iterable[Message], template: Template) -> Iterator[Message]:
    """Add turns for a template that wants the user to start, and an answer without tool calls to each user message."""
    previous = Message("system")
    for message in messages:
        starts_with_assistant = message.role == "assistant" and previous.role == "system"
        if starts_with_assistant and template.needs_user_first:
            yield _FILLER_GREETING
        interrupts_tool_use = message.role == "user" and (previous.role == "tool" or previous.calls)
        if interrupts_tool_use and template.needs_answer_after_tools:
            yield _FILLER_ANSWER
        yield message
        previous = message


def _with_template_call_ids(messages: Iterable[Message], reply_format: Format) -> Iterator[Message]:
    """Replace the client's ids, in tool calls and in their results, by those that the format needs."""
    new_ids: dict[str, str] = {}
    index = 0
    for message in messages:
        calls = []
        for call in message.calls:
            new_ids[call.id] = reply_format.call_id(call, index)
            calls.append(replace(call, id=new_ids[call.id]))
            index += 1
        if message.role != "tool":
            yield replace(message, calls=calls)
        elif message.call_id in new_ids:
            yield replace(message, call_id=new_ids[message.call_id])
        else:  # The client has cut the call out of the history.
            yield replace(message, call_id=reply_format.call_id(ToolCall("", {}, message.call_id), index))


def _template_message(message: Message, tool_names_by_call_id: dict[str, str]) -> Json:
    """Return a message as the dictionary that templates expect."""
    fields: Json = {"role": message.role, "content": message.content}
    if message.calls:
        fields["tool_calls"] = [template_tool_call(call) for call in message.calls]
    if message.role == "tool":
        fields["tool_call_id"] = message.call_id
        fields["name"] = tool_names_by_call_id.get(message.call_id, "")
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
        # gpt-oss reads `thinking`, and rejects it in a message that has both content and tool calls.
        if not (message.content and message.calls):
            fields["thinking"] = message.reasoning
    return fields


def _join_paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(text for text in texts if text)
