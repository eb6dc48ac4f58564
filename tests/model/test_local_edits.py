"""Saving the manifest of a `run` that is serving."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import openai
import psutil
import pytest

from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.scripted_engine import SLOW, script
from tests.support.scripted_server import scripted
from tests.support.server import streamed_text, user

pytestmark = pytest.mark.slow
BROKEN = {"chatTemplate": "{{ unclosed"}


def model(name="test", **spec):
    return manifest(name, **{"chatTemplate": "chatml"} | spec)


def context_windows(server):
    return {entry["id"]: entry.get("context_window") for entry in server.http.get("/v1/models").json()["data"]}


def children(server):
    return set(psutil.Process(server.process.pid).children())


@contextlib.contextmanager
def under_traffic(server, name="test"):
    """Keep a long stream and short requests going during the block. No client retries, and all must be answered."""
    stop = threading.Event()

    def keep_asking(text):
        while not stop.is_set():
            assert streamed_text(server.chat(SLOW + script(text), name, stream=True)) == text

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(keep_asking, text) for text in ("x" * 200, "y")]
        try:
            yield
        finally:
            stop.set()
        for client in clients:
            client.result()


def test_single_model_is_changed_joined_and_removed_with_no_answer_lost():
    with scripted(rollout={"drainSeconds": 0}) as server:
        first_engine = server.engine()
        with under_traffic(server):
            server.edit(model(contextLength=1000))
            assert context_windows(server) == {"test": 1000}
            assert server.health()["context_length"] == 1000, "one model's details are no longer where they were"
            eventually(lambda: not first_engine.is_running() or first_engine.status() == "zombie")

            before = {child for child in children(server) if child != first_engine}
            server.edit(model(contextLength=1000, aliases=["nick"]), model("second"))
            assert context_windows(server) == {"test": 1000, "nick": 1000, "second": 4096}
            assert before < children(server), "a replica was restarted for an alias"

            server.edit(model(contextLength=2000), model("second"))
            assert context_windows(server) == {"test": 2000, "second": 4096}

        stream = server.chat(SLOW + script("z" * 300), "test", stream=True)
        server.edit(model("second"))
        assert streamed_text(stream) == "z" * 300
        with pytest.raises(openai.NotFoundError, match="Choose one of second"):
            server.chat(model="test")

        left = children(server)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        assert not psutil.wait_procs(left, timeout=60)[1]
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    "spec",
    [{}, {"replicas": 2}, {"replicas": 2, "rollout": {"strategy": "Recreate"}}],
    ids=["alone", "surge", "recreate"],
)
def test_bad_edit_leaves_the_model_serving_and_says_why(spec):
    with scripted(**spec) as server, under_traffic(server):
        server.manifest_file.write_text("kind: [")
        server.logged("The edit is not applied.*line 1: not valid YAML")
        server.save(model(contextLenght=9))
        server.logged("did you mean contextLength")

        server.edit(model(**spec | BROKEN), model("second"))
        server.logged("The edit of default/test is not applied, and it serves as before.*template")
        assert "template" in server.health()["models"]["test"]["last_error"]
        assert context_windows(server) == {"test": 4096, "second": 4096}

        server.edit(model(contextLength=1000, **spec))
        assert context_windows(server) == {"test": 1000}
        assert server.health()["last_error"] is None


def test_model_that_cannot_load_leaves_the_other_serving_until_it_is_mended():
    with scripted(beside=[model("bad", **BROKEN)]) as server:
        assert server.http.get("/readyz").status_code == 200
        assert server.health()["models"]["bad"]["status"] == "failed"
        with pytest.raises(openai.InternalServerError, match=r"default/bad did not start.*template"):
            server.chat(model="bad")
        assert server.chat(script("fine"), "test").choices[0].message.content == "fine"

        server.edit(model(), model("bad"))
        assert server.chat(script("mended"), "bad").choices[0].message.content == "mended"


def test_edit_of_a_sleeping_model_must_load_before_it_counts():
    sleeps = {"autoscaling": {"minReplicas": 0, "maxReplicas": 1}}
    with scripted(**sleeps) as server:
        server.edit(model(**sleeps | BROKEN))
        assert "is not applied" in server.log
        server.edit(model(**sleeps, defaults={"system": "Edited."}))
        rendered = server.http.post("/v1/chat/completions/render", json={"messages": user("Hi")})
        assert "Edited." in rendered.json()["prompt"]


@pytest.mark.parametrize(
    "spec",
    [{"rollout": {"strategy": "Recreate"}}, {"resources": {"requests": {"memory": "100Gi"}}}],
    ids=["asked", "full"],
)
def test_two_versions_never_run_at_once_if_that_is_asked_or_they_do_not_fit(spec):
    def count_engines():
        count = 0
        for process in psutil.Process(server.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                count += "tests.support.scripted_engine" in process.cmdline()
        return count

    with scripted("--memory=150Gi", **spec) as server, under_traffic(server), ThreadPoolExecutor(1) as pool:
        for context_length in (1000, 2000):
            editing = pool.submit(server.edit, model(contextLength=context_length, **spec))
            counts = set()
            while not wait([editing], timeout=0.05).done:
                counts.add(count_engines())
            editing.result()
            assert max(counts) == 1
            assert context_windows(server) == {"test": context_length}
