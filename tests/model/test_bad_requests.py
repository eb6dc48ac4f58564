"""Requests as clients really send them, and requests that must be refused without harm."""

import json

import pytest

from tests.support.scripted_engine import NAN, SLOW, script
from tests.support.scripted_server import scripted
from tests.support.server import streamed_text, user

CHAT, TEXT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
HI = {"messages": user(script("hi")), "max_tokens": 9}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]
TOOL = {"type": "function", "function": {"name": "a"}}

REFUSED = [
    (CHAT, b"", 400, "not valid JSON"),
    (CHAT, b"[]", 400, "must be a JSON object"),
    (CHAT, b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', 400, "not valid JSON"),
    (CHAT, b'{"messages": [{"role": "user", "content": "a"}], "temperature": 1e999}', 400, "temperature"),
    (CHAT, b'{"messages": [{"role": "user", "content": "\\ud83d"}]}', 400, "not valid JSON"),
    (CHAT, b'{"a": ' + b"[" * 100_000, 400, "recursion limit"),
    (CHAT, b" " * (2**24 + 1), 413, "16 MiB"),
    (CHAT, HI | {"unknown": [[]] * 250_000}, 413, "opening brackets"),
    (CHAT, HI | {"modalities": [0] * 2_500_001}, 413, "commas"),
    (CHAT, HI | {"logit_bias": dict.fromkeys(range(5000), "x")}, 400, "logit_bias: should have at most 4096"),
    (TEXT, {"prompt": [[1] * 4000] * 16, "n": 128}, 400, "prompt tokens between them"),
    (TEXT, {"prompt": ["a"] * 1000, "logprobs": 0, "max_tokens": 4000}, 400, "lower max_tokens"),
    (CHAT, {"messages": []}, 400, "messages"),
    (CHAT, {"messages": user("a") * 10_001}, 400, "10000"),
    (CHAT, {"messages": [{"role": "robot"}]}, 400, "messages.0.role"),
    (CHAT, {"messages": user([{"type": "text", "text": 7}])}, 400, "messages.0.content.0.text"),
    (CHAT, {"messages": user(IMAGE)}, 400, "image_url is not supported"),
    (CHAT, {"messages": user("a" * 5000), "stream": True}, 400, "tokens > 4095 maximum"),
    (CHAT, {"messages": user("a" * 2**23)}, 400, "prompt is too long"),
    (CHAT, HI | {"n": 129}, 400, "n: "),
    (CHAT, HI | {"logit_bias": {"259": 1}}, 400, "vocabulary of 259"),
    (CHAT, HI | {"top_logprobs": 2}, 400, "logprobs"),
    (CHAT, HI | {"modalities": ["audio"]}, 400, "not supported"),
    (CHAT, HI | {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, 400, "custom is not supported"),
    (CHAT, HI | {"tools": [TOOL, TOOL]}, 400, "same name"),
    (CHAT, HI | {"tool_choice": TOOL}, 400, "not among the tools"),
    (TEXT, {"prompt": ""}, 400, "empty"),
    (TEXT, {"prompt": []}, 400, "empty"),
    (TEXT, {"prompt": [[1], []]}, 400, "empty"),
    (TEXT, {"prompt": [1, 259]}, 400, "vocabulary of 259"),
    (TEXT, {"prompt": [-1]}, 400, "prompt"),
    (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
    (TEXT, {"prompt": ["a"] * 100, "n": 100}, 400, "2048 choices"),
    (TEXT, {"prompt": "a", "n_probs": 1000, "max_tokens": 4000}, 400, "log-probabilities"),
    (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, 400, "previous_response_id cannot be used"),
    (RESPONSES, {"input": "a", "tools": [{"type": "web_search"}]}, 400, "web_search is not supported"),
    (RESPONSES, {"input": user([{"type": "input_image"}])}, 400, "input_image is not supported"),
    (MESSAGES, {"messages": user("a")}, 400, "max_tokens"),
    (MESSAGES, HI | {"messages": user([{"type": "image", "source": {}}])}, 400, "image is not supported"),
    ("/v1/detokenize", {"tokens": [259]}, 400, "vocabulary of 259"),
    ("/chat/completions", HI, 404, "need /v1"),
    ("/v1/models", HI, 405, "no route POST"),
]


@pytest.mark.parametrize(("path", "body", "status", "words"), REFUSED, ids=[f"{case[0]} {case[3]}" for case in REFUSED])
def test_bad_request_gets_its_protocols_error(puppet, path, body, status, words):
    reply = puppet.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, words in error["message"]) == (status, True), error
    assert set(error) == ({"type", "message"} if path == MESSAGES else {"type", "message", "param", "code"})


def test_nulls_unknown_keys_late_system_messages_and_any_content_type_are_taken(puppet):
    echoed = {"role": "assistant", "content": None, "parsed": None, "audio": None, "tool_calls": None, "novel": 1}
    body = {"messages": [*user("a"), echoed, {"role": "system", "content": script("hi")}], "new_field": {"a": 1}}
    body |= dict.fromkeys(["tools", "tool_choice", "stream", "stop", "n", "temperature", "response_format", "model"])
    for headers in ({}, {"content-type": "application/x-www-form-urlencoded"}):
        reply = puppet.http.post(CHAT, content=json.dumps(body), headers=headers)
        assert reply.json()["choices"][0]["message"]["content"] == "hi"


def test_body_without_a_length_is_cut_off_at_the_limit(puppet):
    assert puppet.http.post(CHAT, content=(b" " * 2**20 for _ in range(17))).status_code == 413


def test_oversized_max_tokens_is_clamped_to_the_context(puppet):
    reply = puppet.chat("a" * 4000, max_tokens=10**9)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")


def test_split_characters_and_stop_strings_are_the_same_streamed_and_not(puppet):
    options = {"content": script("é😀 EN, then END!"), "stop": "END"}
    assert (
        puppet.chat(**options).choices[0].message.content
        == streamed_text(puppet.chat(**options, stream=True))
        == "é😀 EN, then "
    )


def test_text_offsets_count_characters_of_the_text(puppet):
    prompt = "é" + script("é!")
    [choice] = puppet.http.post(TEXT, json={"prompt": prompt, "echo": True, "logprobs": 0}).json()["choices"]
    offsets, end = choice["logprobs"]["text_offset"], len(prompt)
    assert choice["text"] == prompt + "é!"
    assert (offsets[:4], offsets[-4:]) == ([0, 0, 0, 1], [end, end, end + 1, end + 2])


def test_request_whose_logits_are_unusable_fails_alone(puppet):
    other = puppet.chat(SLOW + script("x" * 50), stream=True)
    assert "no usable logits" in puppet.http.post(CHAT, json={"messages": user(NAN)}).json()["error"]["message"]
    assert streamed_text(other) == "x" * 50


def test_bos_is_never_doubled_or_added_to_token_ids():
    with scripted(chatTemplate="{{ bos_token if messages[0].content == 'b' }}{{ messages[0].content }}") as server:
        assert [server.chat(text, max_tokens=1).usage.prompt_tokens for text in "ab"] == [2, 2]
        counts = [
            server.openai.completions.create(model="x", prompt=prompt).usage.prompt_tokens
            for prompt in ("a", "<s>a", [97])
        ]
        assert counts == [2, 2, 1]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('Roles must alternate: ' + messages[0].content) }}", "Roles must alternate: <s>"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% for _ in range(9999) %}{{ [[messages] * 9] | tojson(indent=999) }}{% endfor %}", "would be longer"),
    ],
)
def test_template_that_raises_gives_a_400(template, words):
    with scripted(chatTemplate=template) as server:
        reply = server.http.post(CHAT, json={"messages": user("<s>")})
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True)


def test_template_that_does_not_compile_ends_the_start():
    with scripted(chatTemplate="{{ a }}\n{% if %}", ready=False) as server:
        assert server.process.wait() == 1
        assert "error: The chat template does not compile (line 2" in server.log


@pytest.mark.parametrize(
    "schema", [{"type": "nonsense"}, {"$ref": "#/nowhere"}, {"type": "array", "uniqueItems": True}, {"enum": []}]
)
def test_schema_that_cannot_compile_is_refused_before_the_stream(server, schema):
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = server.http.post(CHAT, json=HI | {"response_format": format, "stream": True})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_json_schema")


def test_spec_sets_defaults_and_limits():
    with scripted(
        servedName="org/name", defaults={"system": script("from the spec"), "maxTokens": 4}, limits={"maxTokens": 8}
    ) as server:
        replies = server.chat(), server.chat(max_tokens=99)
        assert [(reply.model, reply.choices[0].message.content) for reply in replies] == [
            ("org/name", "from"),
            ("org/name", "from the"),
        ]
