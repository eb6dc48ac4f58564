"""The remote backend against upstreams that behave as hosted providers document."""

import json

import anthropic
import openai
import pytest

from tests.support.machine import eventually
from tests.support.scripted_upstream import STALL, Response, ScriptedUpstream, delta
from tests.support.server import Server, streamed_text, user
from tests.support.vision import image_part, in_base64, noise

FUNCTION = {"name": "look", "parameters": {"type": "object"}}
SIGNATURE = {"google": {"thought_signature": "CpcH+/A=" * 200}}
DETAILS = [{"type": "reasoning.encrypted", "data": "opaque"}]


def server_for(upstream, **fields):
    return Server(model="main", backend="remote", remote={"upstreams": [{"url": upstream.url, **fields}], "retries": 0})


@pytest.fixture(scope="module")
def running():
    with ScriptedUpstream("provider") as upstream, server_for(upstream, models=["other"]) as server:
        yield upstream, server
        assert "Traceback" not in server.log


@pytest.fixture
def upstream(running):
    running[0].requests.clear()
    return running[0]


@pytest.fixture
def remote(running):
    return running[1]


def refusal(message, **others):
    return Response(400, body={"error": {"message": message, **others}})


def call(arguments, index=0, **others):
    return delta(tool_calls=[{"index": index, "function": {"name": "look", "arguments": arguments}, **others}])


def loop_in_chat(server):
    tools = [{"type": "function", "function": FUNCTION}]
    message = server.chat("a", tools=tools).choices[0].message
    results = [{"role": "tool", "tool_call_id": item.id, "content": "seen"} for item in message.tool_calls]
    server.openai.chat.completions.create(model="a", messages=[*user("a"), message, *results], tools=tools)


def loop_in_responses(server):
    request = {"model": "a", "tools": [{"type": "function", **FUNCTION}]}
    response = server.openai.responses.create(input="a", **request)
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "seen"} for item in response.output[1:]
    ]
    server.openai.responses.create(input=results, previous_response_id=response.id, **request)


def loop_in_messages(server):
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    request = {"model": "a", "tools": tools, "max_tokens": 99, "thinking": {"type": "adaptive"}}
    with server.anthropic.messages.stream(messages=user("a"), **request) as stream:
        content = stream.get_final_message().content
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "seen"} for block in content[1:]]
    server.anthropic.messages.create(
        messages=[*user("a"), {"role": "assistant", "content": content}, *user(results)], **request
    )


@pytest.mark.parametrize("loop", [loop_in_chat, loop_in_responses, loop_in_messages])
def test_second_turn_returns_reasoning_signatures_and_call_ids(upstream, remote, loop):
    upstream.script = [
        [
            delta(reasoning_content="Hm."),
            call('{"at": 1}', id="functions.look:0", extra_content=SIGNATURE),
            call('{"at": 2}', id="call_plain_2"),  # Gemini gives every call the index 0.
            delta("stop", reasoning_details=DETAILS),
        ]
    ]
    loop(remote)
    _, answer, *results = upstream.requests[1].body["messages"]
    assert (answer["reasoning_content"], answer["reasoning_details"]) == ("Hm.", DETAILS)
    assert [(item["id"], item.get("extra_content")) for item in answer["tool_calls"]] == [
        ("functions.look:0", SIGNATURE),
        ("call_plain_2", None),
    ]
    assert [result["tool_call_id"] for result in results] == ["functions.look:0", "call_plain_2"]


def test_arguments_stream_before_the_upstream_has_finished_them(upstream, remote):
    upstream.script = [
        [call('{"at"', id="call_12345678"), delta(tool_calls=[{"index": 0, "function": {"arguments": ": "}}]), STALL]
    ]
    with remote.chat(stream=True, tools=[{"type": "function", "function": FUNCTION}]) as chunks:
        _, opening, arguments = (next(chunks).choices[0].delta for _ in range(3))
    assert (opening.tool_calls[0].id, arguments.tool_calls[0].function.arguments) == ("call_12345678", '{"at": ')


@pytest.mark.parametrize(
    ("words", "history_has_reasoning", "is_adapted"),
    [
        ("Unrecognized request argument supplied: reasoning_effort", True, lambda body: "reasoning_effort" not in body),
        ("property 'reasoning_content' is unsupported", True, lambda body: "reasoning_content" not in str(body)),
        (
            "The reasoning_content must be passed back",
            False,
            lambda body: body["messages"][1]["reasoning_content"] == "",
        ),
    ],
)
def test_request_is_adapted_once_to_what_a_provider_asks_for(words, history_has_reasoning, is_adapted):
    answer = {"role": "assistant", "content": "b"} | ({"reasoning": "Hm."} if history_has_reasoning else {})
    request = {"model": "a", "messages": [*user("a"), answer, *user("c")], "reasoning_effort": "high"}
    with ScriptedUpstream("provider") as upstream, server_for(upstream) as server:
        upstream.script = [refusal(words)]
        for _ in range(2):
            assert server.openai.chat.completions.create(**request).choices[0].message.content == "provider"
        assert len(upstream.requests) == 3
        assert all(is_adapted(sent.body) for sent in upstream.requests[1:])


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            refusal(
                "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens."
            ),
            "9000 tokens > 8192",
        ),
        (refusal("prompt is too long: 210000 tokens > 200000 maximum"), "210000 tokens > 200000"),
        (
            refusal("The input token count (1100000) exceeds the maximum number of tokens allowed (1048576)."),
            "1100000 tokens",
        ),
        (refusal("Too much.", code="context_length_exceeded"), "Too much."),
    ],
)
def test_overflow_stays_recognizable(upstream, remote, error, words):
    upstream.script = [error, error]
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long.*{words}"):
        remote.anthropic.messages.create(model="a", messages=user("a"), max_tokens=9)
    with pytest.raises(openai.BadRequestError) as caught:
        remote.chat()
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "words",
    [
        "maximum context length is 8192 tokens. However, you requested 32010 tokens (10 in the messages, 32000 in",
        "The request exceeds the maximum number of tools (128).",
    ],
)
def test_other_limits_are_not_taken_for_a_long_prompt(upstream, remote, words):
    upstream.script = [refusal(words)]
    with pytest.raises(openai.BadRequestError) as caught:
        remote.chat()
    assert (caught.value.code, words in caught.value.message) == ("upstream_refused", True)


def test_reasoning_is_dropped_for_a_provider_that_answers_with_pydantics_errors():
    error = {"loc": ["body", "messages", 1, "reasoning_content"], "msg": "Extra inputs are not permitted"}
    messages = [*user("a"), {"role": "assistant", "content": "b", "reasoning": "Hm."}, *user("c")]
    with ScriptedUpstream("provider") as upstream, server_for(upstream) as server:
        upstream.script = [Response(422, body={"message": {"detail": [error]}})]
        server.openai.chat.completions.create(model="a", messages=messages)
        assert "Hm." not in str(upstream.requests[1].body)


def test_effort_that_is_refused_beside_tools_is_still_sent_without_them(upstream, remote):
    upstream.script = [refusal("Function tools with reasoning_effort are not supported for this model.")]
    remote.chat(reasoning_effort="high", tools=[{"type": "function", "function": FUNCTION}])
    remote.anthropic.messages.create(model="a", messages=user("a"), max_tokens=9, output_config={"effort": "max"})
    assert [sent.body.get("reasoning_effort") for sent in upstream.requests] == ["high", None, "high"]


def test_request_that_offers_only_a_hosted_search_is_refused(remote):
    tools = [{"name": "web_search", "type": "web_search_20250305"}]
    with pytest.raises(anthropic.BadRequestError, match="web_search_20250305"):
        remote.anthropic.messages.create(model="a", messages=user("a"), max_tokens=9, tools=tools)


@pytest.mark.parametrize("reason", ["content_filter", "content_filter: PROHIBITED_CONTENT", "refusal"])
def test_filtered_answer_is_an_answer(upstream, remote, reason):
    upstream.script = [[delta(reason)]]
    assert remote.chat().choices[0].finish_reason == "content_filter"
    assert (len(upstream.requests), remote.health()["upstreams"][0]["state"]) == (1, "healthy")


@pytest.mark.parametrize("failure", [Response(500), Response(529), [{"error": {"message": "overloaded"}}]])
def test_one_models_error_leaves_the_others_serving(upstream, remote, failure):
    upstream.script = [failure]
    with pytest.raises(openai.InternalServerError):
        remote.openai.chat.completions.create(model="other", messages=user("a"))
    assert remote.health()["upstreams"][0]["state"] == "healthy"
    assert streamed_text(remote.chat(stream=True)) == "provider"


def test_errors_of_every_model_are_an_outage():
    with ScriptedUpstream("provider") as upstream, server_for(upstream, models=["other"]) as server:
        upstream.script = [Response(500)] * 2
        for model in ("other", "main"):
            assert (
                server.http.post("/v1/chat/completions", json={"model": model, "messages": user("a")}).status_code
                == 502
            )
        assert "is dead" in server.log


@pytest.mark.parametrize(
    ("status", "probe_answers"),
    [
        (401, []),  # Anthropic takes a Bearer key everywhere but at /models.
        (403, [refusal("Could not finish the message because max_tokens or model output limit was reached.")]),
    ],
)
def test_provider_that_will_not_list_its_models_becomes_ready_by_one_token(status, probe_answers):
    with ScriptedUpstream("provider") as upstream:
        upstream.models_status = status
        upstream.script = probe_answers
        with server_for(upstream) as server:
            assert server.http.get("/readyz").status_code == 200
            assert [sent.body["max_tokens"] for sent in upstream.requests] == [1]


def test_key_that_is_refused_everywhere_never_becomes_ready():
    with ScriptedUpstream("provider") as upstream:
        upstream.models_status = 401
        upstream.script = [Response(401)] * 20
        spec = {"model": "main", "backend": "remote", "remote": {"upstreams": [{"url": upstream.url}]}}
        with Server(ready=False, **spec) as server:
            eventually(lambda: "refuses our key" in json.dumps(server.health()))
            assert server.http.get("/readyz").status_code == 503


def test_suffix_is_passed_on_and_ignored_dimensions_are_cut_here(upstream, remote):
    upstream.script = [
        [{"choices": [{"text": "b", "finish_reason": "stop"}]}],
        Response(200, body={"data": [{"index": 0, "embedding": [3, 4, 12]}]}),
    ]
    assert remote.openai.completions.create(model="a", prompt="a", suffix="c").choices[0].text == "b"
    assert upstream.requests[0].body["suffix"] == "c"
    [item] = remote.lenient_openai().embeddings.create(model="a", input="a", dimensions=2).data
    assert item.embedding == pytest.approx([0.6, 0.8])


def test_images_are_passed_on_and_those_of_a_tool_follow_its_result(upstream, remote):
    picture = noise(8, 8)
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(picture)}}
    question = {"type": "text", "text": "And this?"}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "call_12345678", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "call_12345678", "content": [block]}
    remote.anthropic.messages.create(model="a", max_tokens=9, messages=[*user([block, question]), use, *user([result])])
    first, _, tool, last = upstream.requests[0].body["messages"]
    assert first["content"] == [image_part(picture), question]
    assert (tool["content"], last["role"], last["content"][-1]) == ("[image]", "user", image_part(picture))
