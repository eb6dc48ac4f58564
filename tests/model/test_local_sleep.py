"""Models under `run` that sleep, wake, and make room for each other."""

from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import psutil
import pytest

from tests.support.gateway import bearer
from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.scripted_engine import SLOW, script
from tests.support.scripted_server import scripted
from tests.support.server import Server, streamed_text

pytestmark = pytest.mark.slow
SLEEPS = {"autoscaling": {"minReplicas": 0, "maxReplicas": 1}, "resources": {"requests": {"memory": "100Gi"}}}


def states(server):
    return {name: details["status"] for name, details in server.health()["models"].items()}


def ask(server, model):
    assert server.chat(script(model), model).choices[0].message.content == model


def three_sleepers(memory):
    beside = [manifest(name, chatTemplate="chatml", **SLEEPS) for name in "bc"]
    return scripted(f"--memory={memory}", name="a", beside=beside, **SLEEPS)


def test_real_model_is_described_asleep_wakes_for_a_request_and_sleeps_again():
    autoscaling = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 2}
    embedder = manifest("embed", model="hf://sentence-transformers/all-MiniLM-L6-v2", autoscaling=autoscaling)
    with Server(quantization="q8_0", contextLength=512, autoscaling=autoscaling, beside=[embedder]) as server:
        client = ollama.Client(server.url)
        listed = {entry["id"]: entry for entry in server.http.get("/v1/models").json()["data"]}
        assert (listed["test"]["task"], listed["test"]["context_window"]) == ("generate", 512)
        assert (listed["embed"]["task"], listed["embed"]["context_window"]) == ("embed", 256)
        assert client.show("embed").capabilities == ["embedding"]
        assert server.http.get("/readyz").status_code == 200
        assert states(server) == {"test": "sleeping", "embed": "sleeping"}

        for _ in range(2):
            reply = server.chat("What is the capital of France?", "test", temperature=0, max_tokens=12)
            assert "Paris" in reply.choices[0].message.content
            [replica] = [child for child in psutil.Process(server.process.pid).children() if child.children()]
            processes = [replica, *replica.children()]
            eventually(lambda: not client.ps().models)
            assert not psutil.wait_procs(processes, timeout=60)[1]


def test_longest_idle_model_makes_room():
    with three_sleepers("250Gi") as server:
        for model in "abac":
            ask(server, model)
        assert states(server) == {"a": "ok", "b": "sleeping", "c": "ok"}
        assert "default/b goes to sleep, to make room for default/c" in server.log
        ask(server, "b")
        assert states(server) == {"a": "sleeping", "b": "ok", "c": "ok"}


def test_models_that_do_not_fit_together_take_turns_and_lose_no_answer():
    def stream(model):
        return streamed_text(server.chat(SLOW + script(model * 60), model, stream=True))

    with three_sleepers("150Gi") as server, ThreadPoolExecutor(4) as pool:
        models = list("abcabcab")
        assert list(pool.map(stream, models)) == [model * 60 for model in models]
        assert list(states(server).values()).count("ok") == 1
        assert "lost its replica" not in server.log


def test_engine_that_a_wake_up_has_forked_is_replaced_when_it_dies():
    with scripted(**SLEEPS) as server:
        [standby] = eventually(psutil.Process(server.process.pid).children)
        stream = server.chat(SLOW + script("x" * 200), stream=True)
        start = streamed_text(next(stream) for _ in range(3))
        [engine] = standby.children()
        assert engine.cmdline() == standby.cmdline()
        assert not engine.net_connections("tcp"), "it has kept the replica's socket"
        engine.kill()
        assert start + streamed_text(stream) == "x" * 200
        assert server.health()["restarts"] == 1


def test_wrong_key_wakes_nothing_and_the_right_one_sees_the_details(tmp_path):
    (tmp_path / "keys").write_text("none\n")
    with scripted("--api-keys", tmp_path / "keys", servedName="org/chat:latest", **SLEEPS) as server:
        assert server.http.post("/api/chat", json={}, headers=bearer("wrong")).status_code == 401
        assert "task" not in server.http.get("/v1/models", headers=bearer("wrong")).text
        [entry] = server.http.get("/v1/models", headers=bearer("none")).json()["data"]
        assert (entry["id"], entry["task"]) == ("org/chat:latest", "generate")
        assert "wakes up" not in server.log
        ask(server, "org/chat")


def test_model_that_fails_to_wake_says_why_and_is_loaded_again_only_for_a_request(tmp_path):
    gate = tmp_path / "gate"
    gate.write_text("Too large")
    with scripted(env={"GATE": str(gate)}, **SLEEPS) as server:
        with pytest.raises(openai.InternalServerError, match="Too large"):
            server.chat()
        eventually(lambda: states(server) == {"test": "sleeping"}, 120)
        gate.write_text("")
        ask(server, "test")
