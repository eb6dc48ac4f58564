"""`chat` beside a local `run`, and the files that `run` and `pull` find or fetch."""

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
from tests.support.scripted_engine import script
from tests.support.scripted_server import scripted
from tests.support.server import Server, user

COMMAND = [sys.executable, "-m", "modelserver_cli"]


def chat(*arguments):
    result = subprocess.run([*COMMAND, "chat", *arguments], input=script("Hello"), capture_output=True, text=True)
    return result.stdout + result.stderr


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, for this process's commands and, as a mapping, for a `Server`."""
    monkeypatch.setenv("MODELSERVER_CACHE", str(tmp_path / "cache"))
    return {"MODELSERVER_CACHE": str(tmp_path / "cache")}


@pytest.mark.slow
def test_chat_finds_a_local_run_or_takes_an_address(cache):
    with scripted(beside=[manifest("second", chatTemplate="chatml")], env=cache, ready=False) as server:
        assert chat().startswith("Hello\n")
        for arguments in (["test"], [server.url, "--model", "test"], [f"{server.url}/v1/", "--model", "test"]):
            assert chat(*arguments) == "Hello\n"
        assert server.log.count('request model="default/test" id') >= 3
        assert "has no third to chat with. It has: second, test." in chat(server.url, "--model", "third")
    assert "No `modelserver run` is running here" in chat()
    assert f"{server.url} cannot be reached" in chat(server.url)


def test_model_that_ollama_has_downloaded_is_served_in_place_with_its_settings(tmp_path, cache):
    store = tmp_path / "ollama"
    (store / "blobs").mkdir(parents=True)
    (store / "blobs/sha256-0123abcd").symlink_to(weights(quantization="q8_0").path)
    (store / "blobs/sha256-1").write_text("Answer briefly.")
    (store / "blobs/sha256-2").write_text(json.dumps({"temperature": 0, "num_ctx": 512, "stop": ["<|im_end|>"]}))
    digests = {"model": "0123abcd", "system": "1", "params": "2"}
    layers = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{v}"} for k, v in digests.items()]
    listing = store / "manifests/registry.ollama.ai/library/smollm2/135m"
    listing.parent.mkdir(parents=True)
    listing.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))

    command = [*COMMAND, "run", "smollm2:135m", "--port=0", "--output=json"]
    with Server(command=command, env=cache | {"OLLAMA_MODELS": str(store)}) as server:
        assert json.loads(server.logged(r'\{"url".*')[0])["models"] == ["smollm2:135m"]
        assert server.health()["context_length"] == 512
        assert "Paris" in server.chat("What is the capital of France?", max_tokens=12).choices[0].message.content
        rendered = server.http.post("/v1/chat/completions/render", json={"messages": user("Hi")})
        assert "Answer briefly." in rendered.json()["prompt"]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["run", "--port=0"], ["run", "--port=0", "org/missing"], ["pull"]], ids=" ".join)
def test_interrupt_stops_a_download_at_once_and_the_next_start_resumes_it(tmp_path, cache, monkeypatch, arguments):
    content = GGUF + bytes(64 * 2**20)
    with Hub(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.add("org/large", {"model.gguf": content})
        hub.allowance = 48 * 2**20
        with subprocess.Popen([*COMMAND, *arguments, "org/large"], stderr=subprocess.PIPE) as process:

            def saved_bytes():
                journals = (tmp_path / "cache").rglob("*.journal")
                return max(
                    (json.loads(file.read_text())[1][0][0] for file in journals if file.stat().st_size), default=0
                )

            eventually(lambda: saved_bytes() > 2**20, 120)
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
        assert file.read_bytes() == content
