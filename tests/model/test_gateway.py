"""`run` with several models and replicas, and answers that go on when a replica's process is killed."""

import contextlib
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest

from modelserver_core.protocol import credentials, internal
from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.scripted_engine import NAN, SLOW, script
from tests.support.scripted_server import scripted
from tests.support.server import Server, streamed_text, user
from tests.support.traffic import client, count, counted, text_of

TEXT = "Grüße, 世界! " * 6
CALLS = "".join(f'<tool_call>\n{{"name": "look", "arguments": {{"at": "{at * 30}"}}}}\n</tool_call>' for at in "ab")
TOOL = {"name": "look", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}}


def replica_urls(server):
    """Return the URL of each replica, by its process."""
    urls = {}
    for process in psutil.Process(server.process.pid).children():
        with contextlib.suppress(psutil.Error):
            for connection in process.net_connections():
                if connection.status == "LISTEN":
                    urls[process] = internal.url(*connection.laddr)
    return urls


def count_ready_replicas(server):
    return sum(server.http.get(f"{url}/readyz").is_success for url in replica_urls(server).values())


def the_busy_replica(server):
    def busy_replicas():
        busy = []
        for process, url in replica_urls(server).items():
            health = server.http.get(f"{url}/health").json()
            if health.get("slots", {}).get("busy"):
                busy.append(process)
        return busy

    [process] = eventually(busy_replicas, seconds=20, interval=0.01)
    return process


def check_graceful_shutdown(server):
    """Stop the gateway during a stream. The stream must finish, and no process may be left behind."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    stream = server.openai.chat.completions.create(model="single", messages=user(SLOW + script(TEXT)), stream=True)
    server.process.terminate()
    assert streamed_text(stream) == TEXT
    assert server.process.wait() == 0
    eventually(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def fuse(tmp_path_factory):
    """While this file exists, the next answer to reach its 40th token kills its replica."""
    return tmp_path_factory.mktemp("gateway") / "fuse"


@pytest.fixture(scope="module")
def gateway(fuse):
    """A gateway for two scripted models: `test` with two replicas, and `single` with one."""
    single = manifest("single", aliases=["org/alias"], chatTemplate="chatml")
    with scripted(env={"FUSE": str(fuse)}, replicas=2, beside=[single]) as server:
        yield server
        check_graceful_shutdown(server)


@contextlib.contextmanager
def losing_a_replica(gateway, fuse):
    failovers_before = gateway.log.count("lost its replica")
    fuse.touch()
    yield
    assert gateway.log.count("lost its replica") == failovers_before + 1


def test_one_address_serves_every_model_and_route(gateway):
    names = ["org/alias", "single", "test"]
    assert [model.id for model in gateway.openai.models.list()] == names
    assert [model.id for model in gateway.anthropic.models.list()] == names

    reply = gateway.anthropic.messages.create(model="org/alias", messages=user(script("hi")), max_tokens=9)
    assert reply.model == "single"
    assert reply.content[0].text == "hi"

    tokenized = gateway.http.post("/models/default/test/v1/tokenize", json={"content": "a"})
    assert tokenized.json()["tokens"][-1] == ord("a")


def test_unknown_hosts_and_models_are_rejected(gateway):
    assert gateway.http.get("/v1/models", headers={"host": "rebound.example"}).status_code == 403
    with pytest.raises(openai.NotFoundError, match="no model any"):
        gateway.chat()
    with pytest.raises(anthropic.NotFoundError, match="no model none"):
        gateway.anthropic.messages.create(model="none", messages=user("a"), max_tokens=9)


def comparable(events):
    """Join events, with each id numbered by its first use, and without what the clock and the cache decide."""
    numbers = {}

    def number_of(match):
        return str(numbers.setdefault(match[0], len(numbers)))

    text = re.sub(r"[0-9a-f]{24}", number_of, "\n".join(events))
    varying_fields = "created|created_at|completed_at|cached_tokens|cache_read_input_tokens|input_tokens|\\w+_duration"
    return re.sub(rf'"({varying_fields})":(\d+|"[^"]*")', "", text)


CHAT = {"messages": user(SLOW + script(TEXT + CALLS)), "tools": [{"function": TOOL}]}
USAGE = {"stream_options": {"include_usage": True}}
STREAMS = {
    "chat": ("/v1/chat/completions", CHAT | USAGE | {"logprobs": True}),
    "ollama-chat": ("/api/chat", CHAT | {"logprobs": True}),
    "ollama-generate": ("/api/generate", {"prompt": SLOW + script(TEXT)}),
    "completions": ("/v1/completions", {"prompt": SLOW + script(TEXT), "max_tokens": 99, "logprobs": 1, "echo": True}),
    "responses": (
        "/v1/responses",
        {"input": CHAT["messages"], "tools": [{"type": "function", **TOOL}], "top_logprobs": 1},
    ),
    "messages": (
        "/v1/messages",
        CHAT | {"tools": [{"name": "look", "input_schema": TOOL["parameters"]}], "max_tokens": 400},
    ),
}


@pytest.mark.parametrize(("path", "body"), STREAMS.values(), ids=STREAMS)
def test_stream_is_the_same_event_for_event_when_its_replica_is_killed(gateway, fuse, path, body):
    def stream_events():
        lines = gateway.http.post(path, json={"model": "test", "stream": True, **body}).text.split("\n")
        # No checkpoint reaches the client.
        if path.startswith("/api/"):
            return [json.dumps(json.loads(line), separators=(",", ":")) for line in lines[:-1]]
        assert all(line in ("", ": ping") or line.startswith(("data: ", "event: ")) for line in lines)
        return [line for line in lines if line.startswith("data: ")]

    undisturbed = stream_events()
    with losing_a_replica(gateway, fuse):
        resumed = stream_events()
    assert comparable(resumed) == comparable(undisturbed)
    assert len(undisturbed) > 40
    has_second_tool_call = sum(bool(re.search(r'"(arguments|delta|partial_json)":"b"', line)) for line in resumed) == 30
    if path.startswith("/api/"):  # There, a call comes whole.
        has_second_tool_call = any('"arguments":{"at":"' + "b" * 30 in line for line in resumed)
    assert has_second_tool_call == ("tools" in body)


def test_choices_and_stop_strings_survive_and_a_single_replica_is_waited_for(gateway, fuse):
    request = {"model": "single", "messages": user(SLOW + script(TEXT + "STOP more")), "n": 3, "stop": "STOP"}
    with losing_a_replica(gateway, fuse), gateway.openai.chat.completions.stream(**request, **USAGE) as stream:
        reply = stream.get_final_completion()
    assert [choice.message.content for choice in reply.choices] == [TEXT] * 3
    assert reply.usage.completion_tokens == 3 * len((TEXT + "STOP").encode())


@pytest.mark.parametrize("stream", [False, True])
def test_request_with_unusable_logits_is_tried_again_and_ends_as_the_servers_fault(gateway, stream):
    failovers_before = gateway.log.count("ReplicaGaveUpError")
    response = gateway.http.post(
        "/v1/chat/completions", json={"model": "test", "messages": user(NAN), "stream": stream}
    )
    assert "This request failed 3 times" in response.text
    assert gateway.log.count("ReplicaGaveUpError") == failovers_before + 3


def test_websocket_goes_on_with_another_replica(gateway, fuse):
    with losing_a_replica(gateway, fuse), gateway.websocket(max_queue=None) as socket:
        socket.send(json.dumps({"model": "none", "prompt": "a"}))
        assert "no model" in json.loads(socket.recv())["error"]

        socket.send(json.dumps({"model": "test", "prompt": SLOW + script(TEXT)}))
        text = ""
        message = json.loads(socket.recv())
        while "content" in message:
            text += message["content"]
            message = json.loads(socket.recv())
    assert text == TEXT
    assert message == {"status": "done"}


@pytest.mark.slow
def test_unstreamed_request_is_answered_while_its_first_replica_stays_frozen(gateway):
    request = {"model": "test", "messages": user(SLOW + script(TEXT * 3))}
    # A replica that an earlier test killed would hold up the search for the busy one until the answer is whole.
    eventually(lambda: count_ready_replicas(gateway) == 3)
    failovers_before = gateway.log.count("lost its replica")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.openai.chat.completions.create, **request)
        replica = the_busy_replica(gateway)
        replica.suspend()
        try:
            assert reply.result().choices[0].message.content == TEXT * 3
        finally:
            replica.resume()
    assert gateway.log.count("lost its replica") == failovers_before + 1


@pytest.mark.slow
def test_real_model_goes_on_with_its_schema_and_its_text():
    code_pattern = "([a-f][0-9]-){40}"
    schema = {
        "type": "object",
        "properties": {"code": {"type": "string", "pattern": f"^{code_pattern}$"}},
        "required": ["code"],
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    with Server(quantization="q8_0", replicas=2, contextLength=1024) as server:
        stream = server.chat(stream=True, response_format=response_format)
        text = "".join(next(stream).choices[0].delta.content for _ in range(15))
        the_busy_replica(server).kill()
        text += streamed_text(stream)
        assert re.fullmatch(code_pattern, json.loads(text)["code"])

        stream = count(client(server.url), "any name", 200)
        chunks = [next(stream) for _ in range(9)]
        the_busy_replica(server).kill()
        chunks += stream
        assert text_of(chunks) == counted(200)
        assert chunks[-1].usage.completion_tokens == 200


TOKEN_ONLY = {internal.TOKEN_HEADER: internal.peer_token("uid")}
PEER_HEADERS = TOKEN_ONLY | {internal.CREDENTIAL_HEADER: "credential"}
JSON_CHAT = {"messages": user("a"), "max_tokens": 3, "stream": True, "response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    """One replica of the real model, with no gateway in front, whose peer token and credential are known."""
    document = manifest(quantization="q8_0", contextLength=256)
    document["metadata"]["uid"] = "uid"
    file = tmp_path_factory.mktemp("replica") / "model.json"
    file.write_text(json.dumps(document))
    command = [sys.executable, "-m", "modelserver_cli", "run", file, "--port", "0"]
    with Server(command=command, env={credentials.DIGEST_VARIABLE: credentials.digest_of("credential")}) as server:
        yield server
        assert server.health()["restarts"] == 0


@pytest.fixture(scope="module")
def seed(replica):
    """The payload of the first checkpoint in the replica's answer to `JSON_CHAT`."""
    stream = replica.http.post("/v1/chat/completions", json=JSON_CHAT, headers=TOKEN_ONLY).content
    first_line, _, _ = stream.partition(b"\n")
    return json.loads(internal.parse_checkpoint(first_line).payload)


def resume(replica, seed, events, headers=PEER_HEADERS):
    engine_events = b",".join(json.dumps(event).encode() for event in events)
    envelope = internal.envelope(json.dumps(seed).encode(), engine_events, frames=0)
    headers = headers | {internal.RESUME_HEADER: str(len(envelope))}
    return replica.http.post("/v1/chat/completions", content=envelope + json.dumps(JSON_CHAT).encode(), headers=headers)


def token_event(replica, text):
    return ["Token", 0, replica.tokenize(text)[-1]]


def test_resumed_request_is_cached_in_its_own_scope(replica, seed):
    def in_scope(scope):
        return PEER_HEADERS | {internal.CACHE_SCOPE_HEADER: scope}

    def cached_tokens(scope):
        reply = replica.http.post("/v1/chat/completions", json=JSON_CHAT | {"stream": False}, headers=in_scope(scope))
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert resume(replica, seed, [token_event(replica, "{")], headers=in_scope("owner")).status_code == 200
    assert cached_tokens("owner") > cached_tokens("another") == 0


def test_resuming_takes_the_credential_and_the_same_revision(replica, seed):
    events = [token_event(replica, "{")]
    assert resume(replica, seed, events).status_code == 200
    assert resume(replica, seed, events, headers={}).status_code == 403
    assert resume(replica, seed, events, headers={internal.TOKEN_HEADER: "0" * 64}).status_code == 403
    assert resume(replica, seed, events, headers=TOKEN_ONLY).status_code == 403
    assert resume(replica, seed, events, headers=TOKEN_ONLY | {internal.CREDENTIAL_HEADER: "0"}).status_code == 403
    assert resume(replica, seed | {"revision": "another"}, events).status_code == internal.OTHER_REVISION


def test_envelope_is_checked_before_anything_is_computed(replica, seed):
    for events, cause in (
        ([["Token", 0, 10**6]], "vocabulary"),
        ([["Token", 0, -1]], "vocabulary"),
        ([["Token", 1, 5]], "no open choice"),
        ([token_event(replica, "{")] * 4, "past its end"),
        ([token_event(replica, "hello")], "break the schema"),
        ([["Started", 0, 10**6]], "cached"),
        ([["Generate", 0]], "Invalid value"),
    ):
        response = resume(replica, seed, events)
        assert response.status_code == 400, response.text
        assert cause in response.text
