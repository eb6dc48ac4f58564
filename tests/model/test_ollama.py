"""Ollama's API through its official clients: on the real model, and on scripted tokens at a pod and at the gateway."""

import json

import ollama
import pytest

from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.models import real_template
from tests.support.node import node
from tests.support.scripted_engine import CRASH, SLOW, script, script_call
from tests.support.scripted_server import scripted
from tests.support.scripted_upstream import ScriptedUpstream, delta
from tests.support.server import Server, user

FRANCE = "What is the capital of France?"
GREEDY = {"temperature": 0, "num_predict": 20}


def locate(city: str) -> str:
    """Find a city's weather station."""


def measure(station: int) -> str:
    """Read a station's thermometer."""


@pytest.fixture(scope="module", params=["pod", "gateway"])
def qwen(request):
    """The scripted engine with Qwen3's template, which has reasoning and tools."""
    beside = [manifest("other")] if request.param == "gateway" else []
    with scripted(chatTemplate=real_template("Qwen-Qwen3-0.6B"), beside=beside) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(qwen):
    return ollama.Client(qwen.url)


def test_chat_and_generate_answer_as_chat_completions_does(server):
    expected = server.chat(FRANCE, temperature=0, max_tokens=20)
    text = expected.choices[0].message.content
    client = ollama.Client(server.url)
    reply = client.chat("smollm2", user(FRANCE), options=GREEDY)
    assert (reply.message.content, reply.done, reply.done_reason) == (text, True, expected.choices[0].finish_reason)
    assert (reply.prompt_eval_count, reply.eval_count) == (
        expected.usage.prompt_tokens,
        expected.usage.completion_tokens,
    )
    assert reply.total_duration >= reply.eval_duration > 0

    *parts, last = client.generate("smollm2", FRANCE, options=GREEDY, stream=True)
    assert "".join(part.response for part in parts) == text
    assert len(parts) > 3
    assert [part.done for part in (parts[-1], last)] == [False, True]


def test_options_and_formats_shape_the_answer(server):
    client = ollama.Client(server.url)

    def generate(**options):
        return client.generate("smollm2", "1, 2, 3, 4,", raw=True, options={"num_predict": 12} | options)

    assert generate(temperature=0, stop=["7"]).response == " 5, 6, "
    assert generate(top_k=1, num_ctx=99999).response == generate(temperature=0).response
    assert generate(temperature=0).done_reason == "length"
    assert generate(temperature=2, seed=1).response == generate(temperature=2, seed=1).response
    assert generate(temperature=2, seed=1).response != generate(temperature=2, seed=2).response

    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    reply = client.chat("smollm2", user(FRANCE), format=schema, options={"temperature": 0}, logprobs=True)
    assert json.loads(reply.message.content) == {"city": "Paris"}
    assert "".join(entry.token for entry in reply.logprobs).startswith(reply.message.content)
    assert client.generate("smollm2", FRANCE, format="json", options=GREEDY).response.lstrip().startswith("{")


def test_context_carries_a_conversation_on(server):
    client = ollama.Client(server.url)
    first = client.generate("smollm2", FRANCE, options=GREEDY)
    second = client.generate("smollm2", "And of Italy?", context=first.context, options=GREEDY)
    history = [*user(FRANCE), {"role": "assistant", "content": first.response}, *user("And of Italy?")]
    assert second.response == client.chat("smollm2", history, options=GREEDY).message.content
    with pytest.raises(ollama.ResponseError, match="not from one of this server's replies"):
        client.generate("smollm2", "Hi", context=[1, 9226, 198])


@pytest.mark.slow
def test_npm_client_works(server):
    result = node("ollama.js", server.url)
    assert "Paris" in result["streamed"]
    assert result["generated"] == result["streamed"]
    assert "modelserver pull" in result["refusal"]
    assert result["capabilities"] == ["completion", "tools"]
    assert result["loaded"] == ["smollm2:latest"]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_whole_tool_calls_come_apart_from_the_text(client, stream):
    calls = [{"name": "locate", "arguments": {"city": "Tromsø"}}, {"name": "measure", "arguments": {"station": 12}}]
    output = "<think>Hm.</think>Wait." + "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    reply = client.chat("test:latest", user(script(output)), tools=[locate, measure], think=True, stream=stream)
    messages = [part.message for part in (reply if stream else [reply])]
    assert "".join(message.thinking or "" for message in messages) == "Hm."
    assert "".join(message.content for message in messages) == "Wait."
    assert [call.function.model_dump() for message in messages for call in message.tool_calls or ()] == calls


def test_call_that_the_token_limit_cuts_off_is_left_out(client):
    question = user(script_call("locate", {"city": "x" * 100}))
    reply = client.chat("test", question, tools=[locate], think=False, options={"num_predict": 70})
    assert (reply.message.tool_calls, reply.done_reason) == (None, "length")


def test_think_false_closes_the_reasoning_in_the_prompt(client):
    def prompt_tokens(think):
        return client.chat("test", user(script("a")), think=think).prompt_eval_count

    assert prompt_tokens(False) - prompt_tokens(True) == len("<think>\n\n</think>\n\n")


def test_models_are_listed_and_described(client):
    assert "test:latest" in [entry.model for entry in client.list().models]
    assert {entry.name: entry.context_length for entry in client.ps().models}["test:latest"] == 4096
    shown = client.show("test:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[shown.modelinfo["general.architecture"] + ".context_length"] == 4096
    assert client.generate("test").done_reason == client.chat("test").done_reason == "load"


def test_requests_as_curl_and_older_clients_send_them(qwen):
    reply = qwen.http.post("/api/generate", content=json.dumps({"model": "test", "prompt": script("ab")}))
    assert reply.headers["content-type"].startswith("application/x-ndjson")
    assert [json.loads(line)["response"] for line in reply.text.splitlines()] == ["a", "b", ""]
    assert qwen.http.post("/api/show", json={"name": "test"}).json()["capabilities"]
    assert qwen.http.get("/api/version").json()["version"].count(".") == 2
    assert qwen.http.head("/").status_code == 200


def test_heartbeats_do_not_break_the_client(qwen, client):
    question = user(SLOW + script_call("locate", {"city": "x" * 100}))
    body = {"model": "test", "messages": question, "tools": [{"function": {"name": "locate"}}], "think": False}
    body["tools"][0]["function"]["parameters"] = {"type": "object", "properties": {"city": {"type": "string"}}}
    assert qwen.http.post("/api/chat", json=body).text.startswith(" "), "no heartbeat came while the call was held"
    first, _ = client.chat("test", question, tools=[locate], think=False, stream=True)
    assert first.message.tool_calls[0].function.arguments == {"city": "x" * 100}


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda client: client.pull("llama3.2"), "modelserver pull"),
        (lambda client: client.create("mine", from_="test"), "write a manifest"),
        (lambda client: client.delete("test"), "modelserver cache remove"),
        (lambda client: client.copy("test", "mine"), "aliases"),
        (lambda client: client.generate("test", "Hi", template="[{{ .Prompt }}]"), "spec.chatTemplate"),
        (lambda client: client.chat("test", user("a" * 5000)), "prompt is too long"),
    ],
    ids=["pull", "create", "delete", "copy", "template", "overflow"],
)
def test_refusal_says_what_to_do_instead(client, change, advice):
    with pytest.raises(ollama.ResponseError, match=advice) as caught:
        change(client)
    assert not caught.value.error.startswith("{"), "the error is not in Ollama's shape"


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2], ids=["pod", "gateway"])
def test_stream_that_fails_ends_with_an_error_that_the_client_raises(replicas):
    with scripted(replicas=replicas) as server:
        with pytest.raises(ollama.ResponseError, match=r"engine|failed"):
            list(ollama.Client(server.url).chat("test", user(CRASH), stream=True))
        eventually(lambda: server.http.get("/readyz").is_success)


def test_upstream_gets_ids_that_pair_each_result_with_its_call():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("locate", "measure", "locate")]
    results = [{"role": "tool", "content": "", **named} for named in ({"tool_name": "measure"}, {}, {})]
    history = [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results]
    with ScriptedUpstream("theirs") as upstream:
        upstream.script = [[delta(content="Done."), delta("stop")]]
        with Server(model="theirs", backend="remote", remote={"upstreams": [{"url": upstream.url}]}) as server:
            assert ollama.Client(server.url).chat("test", history).message.content == "Done."
    _, assistant, *sent_results = upstream.requests[0].body["messages"]
    first, second, third = (call["id"] for call in assistant["tool_calls"])
    assert len({first, second, third}) == 3
    assert [result["tool_call_id"] for result in sent_results] == [second, first, third]
