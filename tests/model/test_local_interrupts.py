"""Stopping `run` and `pull` while they download."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.hub import Hub
from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.models import GGUF, weights
from tests.support.server import Server

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "modelserver_cli"]
CONTENT = GGUF + bytes(64 * 2**20)

# A command that waits for a silent Hub then never ends.
NEVER_TIME_OUT = """
from modelserver_serving.weights import http
http.STALL_SECONDS = 86400
"""
# Ctrl-C comes when the test closes standard input. It may land in code that swallows it, such as a weakref callback.
INTERRUPT_WHILE_THE_API_IS_IMPORTED = """
import contextlib, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "modelserver_serving.server":
        sys.stdin.read()
        with contextlib.suppress(%s):
            signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub with org/large, from which the commands fill an empty cache."""
    with Hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("MODELSERVER_CACHE", str(tmp_path / "cache"))
        hub.add("org/large", {"model.gguf": CONTENT})
        yield hub


@pytest.fixture
def start():
    """A function that starts the command after running some Python in its process."""
    processes = []

    def start(prelude, *arguments):
        code = NEVER_TIME_OUT + prelude + "import modelserver_cli.__main__"
        command = [sys.executable, "-c", code, *arguments]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()


def saved_bytes(tmp_path):
    journals = (tmp_path / "cache").rglob("*.journal")
    return max((json.loads(file.read_text())[1][0][0] for file in journals), default=0)


def assert_ends_as_interrupted(process):
    _, log = process.communicate(timeout=120)
    assert "Traceback" not in log
    assert process.returncode == 130, log


@pytest.mark.parametrize("arguments", [["run", "--port=0"], ["run", "--port=0", "org/missing"], ["pull"]], ids=" ".join)
def test_interrupt_stops_a_download_at_once_and_the_next_start_resumes_it(tmp_path, hub, arguments):
    hub.allowance = 48 * 2**20
    with subprocess.Popen([*COMMAND, *arguments, "org/large"], stderr=subprocess.PIPE) as process:
        eventually(lambda: saved_bytes(tmp_path) > 2**20, 120)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        # The Hub sends nothing more, so a command that waited for it would first log that the download stalls.
        log = process.stderr.read().decode()
    assert "nothing arrived" not in log
    assert "Traceback" not in log
    assert not psutil.wait_procs(children, timeout=60)[1]

    hub.allowance = None
    hub.requests.clear()
    subprocess.run([*COMMAND, "pull", "org/large"], check=True, capture_output=True)
    assert "bytes=0-67108863" not in [headers["Range"] for headers in hub.downloads()]
    [file] = (tmp_path / "cache").rglob("model.gguf")
    assert file.read_bytes() == CONTENT


@pytest.mark.parametrize("swallowed", ["", "KeyboardInterrupt"], ids=["raised", "swallowed"])
def test_interrupt_before_the_server_has_started_stops_a_download(tmp_path, hub, start, swallowed):
    hub.allowance = 48 * 2**20
    process = start(INTERRUPT_WHILE_THE_API_IS_IMPORTED % swallowed, "run", "--port=0", "org/large")
    eventually(lambda: saved_bytes(tmp_path) > 2**20, 120)
    assert_ends_as_interrupted(process)


@pytest.mark.parametrize("arguments", [["run", "--port=0"], ["pull"]], ids=" ".join)
def test_interrupt_does_not_wait_for_a_source_that_sends_no_headers(tmp_path, hub, start, arguments):
    hub.faults = [None, "silence", "silence"]  # The first request reads the model's header.
    process = start("", *arguments, "org/large")
    eventually(lambda: not hub.faults and any((tmp_path / "cache").rglob("*.partial")), 120)
    process.send_signal(signal.SIGINT)
    assert_ends_as_interrupted(process)


def test_edit_to_another_model_stops_the_first_ones_download(tmp_path, hub):
    hub.allowance = 48 * 2**20
    environment = {"MODELSERVER_CACHE": str(tmp_path / "cache")}
    with Server(model="org/large", env=environment, ready=False) as server:
        eventually(lambda: saved_bytes(tmp_path) > 2**20, 120)
        server.edit(manifest(model=str(weights(quantization="q8_0").path)))
        run = psutil.Process(server.process.pid)
        eventually(lambda: not any(file.path.endswith(".partial") for file in run.open_files()))
        assert server.chat(model="test", max_tokens=1).usage.completion_tokens == 1
        assert "Traceback" not in server.log
