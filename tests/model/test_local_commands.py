"""`chat` beside a local `run`, and the files that `run` finds."""

import json
import subprocess
import sys

import pytest

from tests.support.manifests import manifest
from tests.support.models import weights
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
