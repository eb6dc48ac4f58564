"""Requests as clients really send them, and requests that must be refused without harm."""

import json

import pytest

from tests.support.scripted_engine import NAN, SLOW, script
from tests.support.server import streamed_text, user

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
HI = {"messages": user(script("hi")), "max_tokens": 9}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]
TOOL = {"type": "function", "function": {"name": "a"}}


def with_schema(schema):
    return HI | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def nested_object(depth):
    return {"properties": {"a": nested_object(depth - 1)}} if depth else {}


def wide_object(width):
    return {"properties": {str(number): {} for number in range(width)}}


# The path, the body, the status, and words of the error's message.
REFUSED = [
    (CHAT, b"", 400, "not valid JSON"),
    (CHAT, b"[]", 400, "must be a JSON object"),
    (CHAT, b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', 400, "not valid JSON"),
    (CHAT, b'{"messages": [{"role": "user", "content": "a"}], "temperature": 1e999}', 400, "temperature"),
    (CHAT, b'{"a": ' + b"[" * 100_000, 400, "more than 200 levels"),
    (CHAT, b" " * (2**24 + 1), 413, "16 MiB"),
    (CHAT, HI | {"unknown": [[]] * 250_000}, 413, "opening brackets"),
    (CHAT, HI | {"modalities": [0] * 2_500_001}, 413, "commas"),
    (CHAT, HI | {"logit_bias": dict.fromkeys(range(5000), "x")}, 400, "logit_bias: should have at most 4096"),
    (TEXT, {"prompt": [[1] * 4000] * 16, "n": 128}, 400, "prompt tokens between them"),
    (TEXT, {"prompt": ["a"] * 1000, "logprobs": 0, "max_tokens": 4000}, 400, "lower max_tokens"),
    (TEXT, {"prompt": ["a"] * 2049}, 400, "prompt: should have at most 2048 items"),
    (TEXT, {"prompt": [[1]] * 2049}, 400, "at most 2048 items"),
    ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "input: should have at most 2048 items"),
    (CHAT, HI | {"chat_template_kwargs": {"x": [["a"] * 5000] * 2}}, 400, "at most 10000 values"),
    (MESSAGES, HI | {"chat_template_kwargs": {"x": ["a"] * 10_000}}, 400, "at most 10000 values"),
    (RESPONSES, {"input": "a", "chat_template_kwargs": {"x": ["a"] * 10_000}}, 400, "at most 10000 values"),
    (CHAT, HI | {"chat_template_kwargs": {"x": ["a"] * 2_400_000}}, 413, "160 MiB of memory"),
    (CHAT, HI | {"cache_salt": "a" * 1025}, 400, "1024 characters"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": user("a") * 10_001}, 400, "10000"),
    (CHAT, {"messages": [{"role": "robot"}]}, 400, "messages.0.role"),
    (CHAT, {"messages": user([{"type": "text", "text": 7}])}, 400, "messages.0.content.0.text"),
    (CHAT, {"messages": user(IMAGE)}, 400, "must be an http(s) address"),
    (CHAT, {"messages": user("a" * 5000), "stream": True}, 400, "tokens > 4095 maximum"),
    (CHAT, {"messages": user("a" * 2**23)}, 400, "prompt is too long"),
    (CHAT, HI | {"n": 129}, 400, "n: "),
    (CHAT, HI | {"logit_bias": {"259": 1}}, 400, "vocabulary of 259"),
    (CHAT, HI | {"top_logprobs": 2}, 400, "logprobs"),
    (CHAT, HI | {"modalities": ["audio"]}, 400, "not supported"),
    (CHAT, HI | {"tools": [{"type": "retrieval"}]}, 400, "retrieval is not supported"),
    (CHAT, HI | {"tools": [TOOL], "functions": [{"name": "b"}]}, 400, "either `tools` or"),
    (CHAT, HI | {"guided_choice": ["a"]}, 400, "`guided_choice` is not supported"),
    (CHAT, HI | {"grammar": "root ::= ("}, 400, "not valid GBNF"),
    (CHAT, HI | {"grammar": 'root ::= "a"', "tools": [TOOL]}, 400, "cannot be combined"),
    (CHAT, with_schema({"type": "string"}) | {"json_schema": {"type": "null"}}, 400, "only one of"),
    (CHAT, with_schema({"pattern": "[a"}), 400, "unclosed character class"),
    (RESPONSES, {"input": "a", "response_format": {"type": "json_object"}}, 400, "`text.format`"),
    (CHAT, HI | {"tools": [TOOL, TOOL]}, 400, "same name"),
    (CHAT, HI | {"tool_choice": TOOL}, 400, "not among the tools"),
    (CHAT, with_schema(nested_object(90)), 400, "127 levels of nesting"),
    (CHAT, with_schema(wide_object(20_000)), 400, "1000 properties in one object"),
    (CHAT, with_schema({"anyOf": [wide_object(1000)] * 11}), 400, "10000 properties in all"),
    (CHAT, with_schema({"const": "a" * 500_001}), 400, "500000 characters"),
    (TEXT, {"prompt": ""}, 400, "empty"),
    (TEXT, {"prompt": []}, 400, "empty"),
    (TEXT, {"prompt": [[1], []]}, 400, "empty"),
    (TEXT, {"prompt": [1, 259]}, 400, "vocabulary of 259"),
    (TEXT, {"prompt": [-1]}, 400, "prompt"),
    (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
    (TEXT, {"prompt": ["a"] * 100, "n": 100}, 400, "2048 choices"),
    (TEXT, {"prompt": "a", "n_probs": 1000, "max_tokens": 4000}, 400, "log-probabilities"),
    (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, 400, "set spec.responses.redis"),
    (RESPONSES, {"input": "a", "tool_choice": {"type": "web_search"}}, 400, "web_search is not supported"),
    (RESPONSES, {"input": user([{"type": "input_image"}])}, 400, "needs `image_url`"),
    (MESSAGES, {"messages": user("a")}, 400, "max_tokens"),
    (MESSAGES, HI | {"messages": user([{"type": "image", "source": {}}])}, 400, "not a PNG"),
    (MESSAGES, HI | {"messages": user([{"type": "document", "source": {}}])}, 400, "document is not supported"),
    ("/v1/detokenize", {"tokens": [259]}, 400, "vocabulary of 259"),
    ("/chat/completions", HI, 404, "need /v1"),
    ("/v1/models", HI, 405, "no route POST"),
]


@pytest.mark.parametrize(("path", "body", "status", "words"), REFUSED, ids=[f"{case[0]} {case[3]}" for case in REFUSED])
def test_bad_request_gets_its_protocols_error(scripted_server, path, body, status, words):
    content = body if isinstance(body, bytes) else json.dumps(body)
    reply = scripted_server.http.post(path, content=content)
    error = reply.json()["error"]
    assert reply.status_code == status, error
    assert words in error["message"]
    expected_fields = {"type", "message"} if path == MESSAGES else {"type", "message", "param", "code"}
    assert set(error) == expected_fields


@pytest.mark.parametrize("headers", [{}, {"content-type": "application/x-www-form-urlencoded"}], ids=["none", "form"])
def test_nulls_unknown_keys_late_system_messages_and_any_content_type_are_accepted(scripted_server, headers):
    echoed = {"role": "assistant", "content": None, "parsed": None, "audio": None, "tool_calls": None, "novel": 1}
    late_system_message = {"role": "system", "content": script("hi")}
    nulls = dict.fromkeys(["tools", "tool_choice", "stream", "stop", "n", "temperature", "response_format", "model"])
    body = {"messages": [*user("a"), echoed, late_system_message], "new_field": {"a": 1}, **nulls}
    reply = scripted_server.http.post(CHAT, content=json.dumps(body), headers=headers)
    assert reply.json()["choices"][0]["message"]["content"] == "hi"


@pytest.mark.parametrize(
    ("written", "read"),
    [(r"cut \ud83e", "cut \ufffd"), (r"\udd14\ud83e\udd14", "\ufffd🤔"), (r"\\ud83e \ud83e", "\\ud83e \ufffd")],
)
def test_half_an_emoji_becomes_the_replacement_character(scripted_server, written, read):
    reply = scripted_server.http.post(TEXT, content=f'{{"prompt": "{written}", "echo": true, "max_tokens": 0}}')
    assert reply.json()["choices"][0]["text"] == read


def test_body_without_a_length_is_cut_off_at_the_limit(scripted_server):
    mebibytes = (b" " * 2**20 for _ in range(17))
    assert scripted_server.http.post(CHAT, content=mebibytes).status_code == 413


def test_oversized_max_tokens_is_clamped_to_the_context(scripted_server):
    reply = scripted_server.chat("a" * 4000, max_tokens=10**9)
    assert reply.usage.total_tokens == 4096
    assert reply.choices[0].finish_reason == "length"


def test_request_whose_logits_are_unusable_fails_alone(scripted_server):
    other = scripted_server.chat(SLOW + script("x" * 50), stream=True)
    reply = scripted_server.http.post(CHAT, json={"messages": user(NAN)})
    assert reply.status_code == 500
    assert "no usable logits" in reply.json()["error"]["message"]
    assert streamed_text(other) == "x" * 50


@pytest.mark.parametrize(
    "schema",
    [{"type": "nonsense"}, {"$ref": "#/nowhere"}, {"type": "integer", "minimum": 2, "maximum": 1}, {"enum": []}],
)
def test_schema_that_cannot_compile_is_refused_before_the_stream(server, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = server.http.post(CHAT, json=HI | {"response_format": response_format, "stream": True})
    assert reply.status_code == 400
    assert reply.json()["error"]["code"] == "invalid_json_schema"
