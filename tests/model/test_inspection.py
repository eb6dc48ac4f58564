import json

import pytest
from websockets.sync.client import connect


@pytest.mark.parametrize(
    "text",
    ["", "Hello , world !  It 's\n\ttabbed ", "naïve 😀 日本語", "<|im_start|>user", " " * 100_000],
    ids=range(5),
)
def test_detokenize_is_the_inverse_of_tokenize(server, text):
    tokens = server.http.post("/v1/tokenize", json={"content": text}).json()
    assert server.http.post("/v1/detokenize", json=tokens).json() == {"content": text}


def test_probe_shows_the_next_token_after_each_trailing_slice(server):
    prompt = "The big dog ran to the old barn"
    slices = server.http.post("/v1/probe_context_slices", json={"prompt": prompt}).json()
    assert [(item["slice_factor"], item["prompt_slice"]) for item in slices] == [
        *((1, prompt), (0.5, " to the old barn"), (0.25, " old barn"), (0.125, " barn"))
    ]
    for item in slices:
        chances = [entry["probability"] for entry in item["logprobs"]]
        assert (len(chances), sorted(chances, reverse=True)) == (1000, chances)
        assert 0.5 < sum(chances) <= 1
    alone = server.http.post(
        "/v1/probe_context_slices", json={"prompt": " old barn", "slices": [1], "n_probs": 1}
    ).json()
    assert alone[0]["logprobs"][0]["probability"] == pytest.approx(slices[2]["logprobs"][0]["probability"], rel=0.2)


def test_websocket_sends_each_token_and_survives_a_bad_message(server):
    with connect(server.url.replace("http", "ws") + "/ws/generate") as socket:
        for bad in ("not json", '{"prompt": ""}', "[]"):
            socket.send(bad)
            assert list(json.loads(socket.recv())) == ["error"]
        socket.send(json.dumps({"prompt": "1, 2, 3, 4,", "max_tokens": 3, "temperature": 0}))
        *tokens, last = (json.loads(socket.recv()) for _ in range(4))
    assert ("".join(token["content"] for token in tokens), last) == (" 5,", {"status": "done"})
    assert all(len(token["logprobs"]) == 5 and token["logprobs"][0]["token"] == token["content"] for token in tokens)


def test_service_describes_itself(server):
    document = server.http.get("/openapi.json").json()
    described = {f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods}
    assert described == set(server.http.get("/").json()["routes"]) - {"WebSocket /ws/generate"}
    assert all("/openapi.json" in server.http.get(page).text for page in ("/docs", "/redoc"))
    assert {"slots", "queue", "restarts", "last_error"} <= server.health().keys()


def test_log_has_one_line_for_a_request_and_none_of_its_text(server):
    raw = server.openai.chat.completions.with_raw_response.create(
        model="x",
        messages=[{"role": "user", "content": "What is the capital of Zanzibar?"}],
        max_tokens=6,
        temperature=0,
    )
    logs = server.http.get("/logs?lines=1").json()
    line = json.loads(logs["logs"][0])
    assert (line["id"], line["status"], line["completion_tokens"]) == (raw.headers["x-request-id"], 200, 6)
    assert line["tokens_per_second"] > 0
    assert logs["returned_lines"] == 1 < logs["total_lines"]
    assert "capital" not in server.log
