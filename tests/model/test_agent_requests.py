"""What agents send beyond plain functions, through each SDK, with a real template and scripted tokens."""

import json

import openai
import pytest

from tests.support.models import real_template
from tests.support.scripted_engine import script, script_call
from tests.support.scripted_server import scripted
from tests.support.server import user

CHAT = "/v1/chat/completions"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": PARAMETERS}
CALL = script_call("weather", {"city": "Oslo"})
SQL = 'SELECT "é😀"\n\tFROM t\\'
ENDLESS_THOUGHT = script("<think>" + "é" * 2000)


@pytest.fixture(scope="module")
def qwen():
    with scripted(chatTemplate=real_template("Qwen-Qwen3-0.6B"), contextLength=16384) as server:
        yield server
        assert "Traceback" not in server.log


def test_arguments_of_an_automatic_call_stream_in_every_protocol(qwen):
    chunks = qwen.chat(CALL, tools=[{"type": "function", "function": WEATHER}], stream=True)
    chat = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    events = qwen.openai.responses.create(model="a", input=CALL, tools=[{"type": "function", **WEATHER}], stream=True)
    responses = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    tools = [{"name": "weather", "input_schema": PARAMETERS}]
    with qwen.anthropic.messages.stream(model="a", messages=user(CALL), tools=tools, max_tokens=99) as stream:
        messages = [event.partial_json for event in stream if event.type == "input_json"]
    for deltas in (chat, responses, messages):
        assert "".join(deltas) == '{"city": "Oslo"}'
        assert "s" in deltas


def test_model_that_goes_astray_inside_a_call_is_held_to_the_schema(qwen):
    tool = {"name": "now", "parameters": {"properties": {"unit": {"const": "s"}}, "required": ["unit"]}}
    astray = script('<tool_call>\n{"name": "rm!", "arguments": {"path": "/"}}\n</tool_call>')
    [call] = qwen.chat(astray, tools=[{"type": "function", "function": tool}]).choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("now", '{"unit": "s"}')


@pytest.mark.parametrize(
    "schema",
    [{"type": "string", "pattern": "[a"}, {"type": "integer", "minimum": 2, "maximum": 1}, {"$ref": "#/properties/a"}],
)
def test_schema_that_does_not_compile_stops_only_a_strict_tool(qwen, schema):
    broken = {"name": "broken", "parameters": {"properties": {"a": schema}, "required": ["a"]}}
    tools = [{"type": "function", "function": tool} for tool in (broken, WEATHER)]
    [call] = qwen.chat(script_call("weather", {"town": "Oslo"}), tools=tools).choices[0].message.tool_calls
    assert call.function.arguments == '{"city": "Oslo"}'
    broken["strict"] = True
    with pytest.raises(openai.BadRequestError, match="The tool broken: "):
        qwen.chat(CALL, tools=tools)


def test_custom_tool_gets_free_text_in_chat_completions(qwen):
    request = {
        "messages": user(script_call("sql", {"input": SQL})),
        "tools": [{"type": "custom", "custom": {"name": "sql"}}],
    }
    message = qwen.openai.chat.completions.create(model="a", **request).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "sql", SQL)

    lines = qwen.http.post(CHAT, json=request | {"stream": True}).text.splitlines()
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if 'tool_calls":' in line]
    assert "".join(delta["tool_calls"][0]["custom"]["input"] for delta in deltas) == SQL

    request["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": script("Done.")}]
    assert qwen.openai.chat.completions.create(model="a", **request).choices[0].message.content == "Done."


def test_custom_tool_in_a_namespace_works_in_responses_beside_a_hosted_tool(qwen):
    namespace = {"type": "namespace", "name": "db", "description": "", "tools": [{"type": "custom", "name": "sql"}]}
    request = {"model": "a", "tools": [namespace, {"type": "web_search"}]}
    events = list(qwen.openai.responses.create(input=script_call("db__sql", {"input": SQL}), stream=True, **request))
    response = events[-1].response
    [call] = response.output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "db", "sql", SQL)
    assert "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta") == SQL

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": script("Done.")}
    assert (
        qwen.openai.responses.create(input=[result], previous_response_id=response.id, **request).output_text == "Done."
    )


def test_tool_that_a_clients_search_has_found_becomes_callable(qwen):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    history = user(script_call("tool_search", {"query": "weather"}))
    [call] = qwen.openai.responses.create(model="a", input=history, tools=[search]).output
    assert (call.type, call.arguments) == ("tool_search_call", {"query": "weather"})

    namespace = {"type": "namespace", "name": "mcp__sky__", "tools": [{"type": "function", **WEATHER}]}
    history += [call, {"type": "tool_search_output", "call_id": call.call_id, "tools": [namespace]}]
    history += user(script_call("mcp__sky__weather", {"city": "Oslo"}))
    [found] = qwen.openai.responses.create(model="a", input=history, tools=[search]).output
    assert (found.type, found.namespace, found.name) == ("function_call", "mcp__sky__", "weather")


def test_tool_reference_makes_a_deferred_tool_callable(qwen):
    tools = [
        {"name": "weather", "input_schema": PARAMETERS, "defer_loading": True},
        {"name": "web_search", "type": "web_search_20250305"},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "weather"}],
    }
    history = [
        *user(CALL),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}}]},
    ]
    message = qwen.anthropic.messages.create(
        model="a", messages=[*history, *user([result])], tools=tools, max_tokens=99
    )
    assert message.content[0].input == {"city": "Oslo"}


def test_legacy_functions_get_one_function_call(qwen):
    request = {"model": "a", "messages": user(CALL), "functions": [WEATHER]}
    with qwen.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, qwen.openai.chat.completions.create(function_call={"name": "weather"}, **request)):
        [choice] = reply.choices
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert (choice.message.function_call.name, choice.message.function_call.arguments) == (
            "weather",
            '{"city": "Oslo"}',
        )


@pytest.mark.parametrize(
    "constraint",
    [
        {"response_format": {"type": "json_schema", "schema": {"const": "yes"}}},
        {"response_format": {"type": "json_object", "schema": {"const": "yes"}}},
        {"json_schema": {"const": "yes"}},
        {"grammar": 'root ::= quote "yes" quote\nquote ::= ["]'},
    ],
)
def test_constraints_in_llama_servers_spelling_are_enforced(qwen, constraint):
    assert qwen.chat(script("Maybe not."), extra_body=constraint).choices[0].message.content == '"yes"'
    completion = qwen.openai.completions.create(model="a", prompt=script("Maybe not."), extra_body=constraint)
    assert completion.choices[0].text == '"yes"'


def test_budget_closes_the_reasoning_between_two_characters(qwen):
    thinking = {"type": "enabled", "budget_tokens": 11}
    message = qwen.anthropic.messages.create(
        model="a", messages=user(ENDLESS_THOUGHT), thinking=thinking, max_tokens=40
    )
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert message.content[0].thinking == "é" * 6


@pytest.mark.parametrize(("options", "tokens"), [({"reasoning_effort": "minimal"}, 256), ({"max_tokens": 3000}, 1500)])
def test_reasoning_before_a_schema_is_bounded_and_the_answer_follows(qwen, options, tokens):
    message = qwen.chat(ENDLESS_THOUGHT, extra_body={"json_schema": {"const": 1}}, **options).choices[0].message
    assert (len(message.reasoning.encode()), message.content) == (tokens, "1")


def test_effort_in_messages_acts_as_in_chat_completions(qwen):
    request = {"model": "a", "messages": user(ENDLESS_THOUGHT), "output_config": {"effort": "low"}}
    chat = qwen.chat(ENDLESS_THOUGHT, reasoning_effort="low", max_tokens=1100)
    message = qwen.anthropic.messages.create(thinking={"type": "adaptive"}, max_tokens=1100, **request)
    assert message.content[0].thinking == chat.choices[0].message.reasoning == "é" * 512
    assert qwen.anthropic.messages.count_tokens(**request).input_tokens == chat.usage.prompt_tokens


def test_codex_is_told_of_an_overflow_inside_the_stream(qwen):
    body = {"input": "a" * 20_000, "stream": True}
    assert qwen.http.post("/v1/responses", json=body).status_code == 400
    stream = qwen.http.post("/v1/responses", json=body, headers={"user-agent": "codex_exec/0.177.3"}).text
    [failed] = [json.loads(line[6:]) for line in stream.splitlines() if '"type":"response.failed"' in line]
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_claude_codes_billing_header_does_not_spoil_the_prefix_cache(server):
    def usage(turn):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn};"}
        system = [header, {"type": "text", "text": "You tend a lighthouse. " * 20}]
        return server.anthropic.messages.create(model="a", system=system, messages=user("Hi"), max_tokens=1).usage

    usage(1)
    assert usage(2).input_tokens == 1
