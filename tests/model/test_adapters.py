"""Adapters of the real model behind `modelserver run`, through the official SDKs."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import psutil
import pytest

from tests.support.adapters import random_adapter
from tests.support.hub import Hub
from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.models import tiny, weights
from tests.support.scripted_server import scripted
from tests.support.server import Server, streamed_text, user

QUESTION = user("What is the capital of France?")
SPEC = {"contextLength": 512, "defaults": {"temperature": 0}}


def answer(server, model, max_tokens=12, **options):
    options["extra_body"] = {"ignore_eos": True}
    return server.openai.chat.completions.create(model=model, messages=QUESTION, max_tokens=max_tokens, **options)


def text_of(reply):
    return reply.choices[0].message.content


def real_adapter(seed):
    return random_adapter(weights().path, seed, strength=0.3)


@pytest.fixture(scope="module", params=["llama-cpp", pytest.param("transformers", marks=pytest.mark.slow)])
def adapted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    (folder / "pickled").mkdir()
    (folder / "pickled/adapter_model.bin").write_bytes(b"\x80\x04")
    model = weights(quantization="q8_0") if request.param == "llama-cpp" else weights()
    with Hub(folder / "hub") as hub:
        hub.add("org/adapter", {file.name: file for file in real_adapter(1).iterdir()})
        sources = {
            "local": real_adapter(0),
            "published": "org/adapter",
            "foreign": random_adapter(tiny("full")),
            "pickled": folder / "pickled",
            "missing": "org/nowhere",
        }
        adapters = [{"name": name, "model": str(source)} for name, source in sources.items()]
        environment = {"HF_ENDPOINT": hub.url, "MODELSERVER_CACHE": str(folder / "cache")}
        # In bfloat16, which some processors default to, batching and caching round enough to change a greedy token.
        engine = {"dtype": "float32"} if request.param == "transformers" else {}
        with Server(model=str(model.path), adapters=adapters, env=environment, engine=engine, **SPEC) as server:
            yield server
            assert "Traceback" not in server.log


def test_good_adapters_are_listed_with_their_model(adapted):
    listed = [(model.id, getattr(model, "parent", None)) for model in adapted.openai.models.list()]
    assert listed == [("test", None), ("local", "test"), ("published", "test")]
    assert adapted.anthropic.models.retrieve("local").id == "local"


def test_each_name_has_its_own_answer_alone_and_among_the_others(adapted):
    names = ["test", "local", "published"]
    alone = [answer(adapted, name) for name in names]
    assert [(reply.model, reply.usage.prompt_tokens_details.cached_tokens) for reply in alone] == [
        (name, 0) for name in names
    ]
    assert "Paris" in text_of(alone[0])
    assert len(set(map(text_of, alone))) == 3
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda name: text_of(answer(adapted, name)), names * 2))
    assert together == list(map(text_of, alone)) * 2


def test_every_protocol_picks_the_adapter(adapted):
    expected = text_of(answer(adapted, "local", max_tokens=4))
    assert adapted.anthropic.messages.create(model="local", messages=QUESTION, max_tokens=4).content[0].text == expected
    assert adapted.openai.responses.create(model="local", input=QUESTION, max_output_tokens=4).output_text == expected
    raw = [adapted.openai.completions.create(model=name, prompt="Once", max_tokens=8) for name in ("test", "local")]
    assert raw[0].choices[0].text != raw[1].choices[0].text


@pytest.mark.parametrize(
    ("name", "reason"), [("foreign", "WrongBaseModel"), ("pickled", "NotAnAdapter"), ("missing", "ModelNotFound")]
)
def test_bad_adapter_is_refused_by_name_and_never_answered_by_the_base(adapted, name, reason):
    with pytest.raises(openai.InternalServerError, match=f"{name} has failed with {reason}"):
        answer(adapted, name)
    assert f"The adapter {name} has failed" in adapted.log


def test_answer_keeps_its_adapter_when_the_engine_dies(adapted):
    expected = text_of(answer(adapted, "published", max_tokens=60))
    stream = answer(adapted, "published", max_tokens=60, stream=True)
    start = streamed_text(next(stream) for _ in range(3))
    adapted.engine().kill()
    assert start + streamed_text(stream) == expected
    assert adapted.health()["restarts"] == 1


def test_ollamas_clients_get_an_adapter_under_its_tagged_name(adapted):
    client = ollama.Client(adapted.url)
    assert "local:latest" in [entry.model for entry in client.list().models]
    reply = client.chat("local:latest", QUESTION, options={"num_predict": 6})
    assert text_of(answer(adapted, "local")).startswith(reply.message.content)
    assert not text_of(answer(adapted, "test")).startswith(reply.message.content)


@pytest.mark.slow
def test_saving_the_manifest_adds_and_removes_an_adapter_without_a_restart():
    spec = SPEC | {"quantization": "q8_0", "autoscaling": {"minReplicas": 0, "maxReplicas": 1}}
    with Server(**spec) as server:
        base = text_of(answer(server, "test"))
        processes = psutil.Process(server.process.pid).children(recursive=True)
        server.edit(manifest(adapters=[{"name": "tuned", "model": str(real_adapter(0))}], **spec))
        assert text_of(answer(server, "tuned:latest")) != base
        server.edit(manifest(**spec))
        with pytest.raises(openai.NotFoundError):
            answer(server, "tuned")
        assert psutil.Process(server.process.pid).children(recursive=True) == processes


@pytest.mark.slow
def test_gateway_routes_by_an_adapters_name_and_a_failover_keeps_it():
    adapters = [{"name": "tuned", "model": str(real_adapter(0))}]
    other = manifest("other", quantization="q8_0", **SPEC)
    with Server(quantization="q8_0", adapters=adapters, beside=[other], **SPEC) as server:
        assert "tuned" in [model.id for model in server.openai.models.list()]
        expected = text_of(answer(server, "tuned", max_tokens=200))
        assert not expected.startswith(text_of(answer(server, "test")))
        with server.websocket() as socket:
            socket.send(json.dumps({"model": "tuned", "prompt": "Once", "max_tokens": 1}))
            assert "content" in json.loads(socket.recv())
        stream = answer(server, "default/tuned", max_tokens=200, stream=True)
        start = streamed_text(next(stream) for _ in range(3))
        server.kill_replicas()
        assert start + streamed_text(stream) == expected
        assert "lost its replica" in server.log


def test_interrupt_does_not_wait_for_a_download(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        hub.add("org/adapter", {"adapter.gguf": bytes(1000)})
        hub.faults = [429] * 100
        environment = {"HF_ENDPOINT": hub.url, "MODELSERVER_CACHE": str(tmp_path / "cache")}
        with scripted(adapters=[{"name": "slow", "model": "org/adapter"}], env=environment, ready=False) as server:
            eventually(hub.downloads)
            server.process.send_signal(signal.SIGINT)
            server.process.wait(120)
            assert len(hub.downloads()) < 4, "It went on trying"
            assert "Traceback" not in server.log
