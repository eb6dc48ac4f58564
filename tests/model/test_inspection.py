"""The routes for inspecting the model and the server."""

import json

import pytest

from tests.support.scripted_engine import script
from tests.support.server import user


@pytest.mark.parametrize(
    "text",
    ["", "Hello , world !  It 's\n\ttabbed ", "naïve 😀 日本語", "<|im_start|>user", " " * 100_000],
    ids=["empty", "spaces", "unicode", "control token", "long"],
)
def test_detokenize_is_the_inverse_of_tokenize(server, text):
    reply = server.http.post("/v1/detokenize", json={"tokens": server.tokenize(text)})
    assert reply.json() == {"content": text}


def probe(server, prompt, **options):
    return server.http.post("/v1/probe_context_slices", json={"prompt": prompt, **options}).json()


def test_probe_shows_the_next_token_after_each_trailing_slice(server):
    prompt = "The big dog ran to the old barn"
    slices = probe(server, prompt)
    assert [item["slice_factor"] for item in slices] == [1, 0.5, 0.25, 0.125]
    assert [item["prompt_slice"] for item in slices] == [prompt, " to the old barn", " old barn", " barn"]
    for item in slices:
        probabilities = [entry["probability"] for entry in item["logprobs"]]
        assert len(probabilities) == 1000
        assert probabilities == sorted(probabilities, reverse=True)
        assert 0.5 < sum(probabilities) <= 1

    [alone] = probe(server, " old barn", slices=[1], n_probs=1)
    assert alone["logprobs"][0]["probability"] == pytest.approx(slices[2]["logprobs"][0]["probability"], rel=0.2)


@pytest.mark.parametrize(("max_tokens", "reason"), [(2, "length"), (20, "stop")])
def test_websocket_tells_why_it_finished_if_asked(scripted_server, max_tokens, reason):
    with scripted_server.websocket() as socket:
        socket.send(json.dumps({"prompt": script("Hello"), "max_tokens": max_tokens, "include_finish_reason": True}))
        last = next(reply for reply in map(json.loads, socket) if "content" not in reply)
    assert last == {"status": "done", "finish_reason": reason}


def test_websocket_sends_each_token_and_survives_a_bad_message(server):
    with server.websocket() as socket:
        for bad_message in ("not json", '{"prompt": ""}', "[]"):
            socket.send(bad_message)
            assert list(json.loads(socket.recv())) == ["error"]
        socket.send(json.dumps({"prompt": "1, 2, 3, 4,", "max_tokens": 3, "temperature": 0}))
        tokens = [json.loads(socket.recv()) for _ in range(3)]
        assert json.loads(socket.recv()) == {"status": "done"}
    assert "".join(token["content"] for token in tokens) == " 5,"
    for token in tokens:
        assert len(token["logprobs"]) == 5
        assert token["logprobs"][0]["token"] == token["content"]


def test_openapi_document_has_every_listed_route_but_the_websocket(scripted_server):
    documented = set()
    for path, operations in scripted_server.http.get("/openapi.json").json()["paths"].items():
        documented.update(f"{method.upper()} {path}" for method in operations)
    listed = set(scripted_server.http.get("/").json()["routes"])
    assert documented == listed - {"WebSocket /ws/generate"}
    for page in ("/docs", "/redoc"):
        assert "/openapi.json" in scripted_server.http.get(page).text


def test_health_reports_the_engines_state(scripted_server):
    assert {"slots", "queue", "restarts", "last_error"} <= scripted_server.health().keys()


def test_log_has_one_line_for_a_request_and_none_of_its_text(server):
    response = server.openai.chat.completions.with_raw_response.create(
        model="x", messages=user("What is the capital of Zanzibar?"), max_tokens=6, temperature=0
    )
    logs = server.http.get("/logs?lines=1").json()
    line = json.loads(logs["logs"][0])
    assert line["id"] == response.headers["x-request-id"]
    assert line["status"] == 200
    assert line["completion_tokens"] == 6
    assert line["tokens_per_second"] > 0
    assert logs["returned_lines"] == 1
    assert logs["total_lines"] > 1
    assert "capital" not in server.log
