"""`modelserver pull`, and the arguments that it shares with `run` and `plan`."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.manifests import manifest
from tests.support.models import GGUF


def pull_offline(*arguments):
    command = [sys.executable, "-m", "modelserver_cli", "pull", *arguments]
    return subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)


def test_pulled_model_and_its_adapters_then_need_no_network(modelserver, hub, tmp_path):
    hub.add("org/small", {"model.gguf": GGUF})
    hub.add("org/adapter", {"adapter.gguf": GGUF})
    file = tmp_path / "model.yaml"
    file.write_text(json.dumps(manifest(model="org/small", adapters=[{"name": "tuned", "model": "org/adapter"}])))

    refused = pull_offline(file)
    assert refused.returncode == 1
    assert "org/small is not in the cache, and HF_HUB_OFFLINE is set" in refused.stderr
    assert hub.requests == []

    pulled = json.loads(modelserver("pull", file, "-o", "json"))
    assert [entry["name"] for entry in pulled] == ["test", "tuned"]
    hub.requests.clear()
    assert json.loads(pull_offline(file, "-o", "json").stdout) == pulled
    assert hub.requests == []


def test_relative_path_is_looked_for_in_the_working_folder_and_then_beside_the_manifest(
    modelserver, hub, tmp_path, monkeypatch
):
    for folder in ("project", "elsewhere"):
        (tmp_path / folder / "models").mkdir(parents=True)
    file = tmp_path / "project/model.yaml"
    file.write_text(json.dumps(manifest(model="./models/m.gguf")))
    monkeypatch.chdir(tmp_path / "elsewhere")

    error = modelserver("pull", file, exit_code=1)
    assert f"{tmp_path}/project/models/m.gguf does not exist" in error
    assert " pod" not in error
    for folder in ("project", "elsewhere"):
        (tmp_path / folder / "models/m.gguf").write_bytes(GGUF)
        assert f"{tmp_path}/{folder}/models/m.gguf" in modelserver("pull", file)
    assert len(list((tmp_path / "cache/v1/records").iterdir())) == 2, "two projects' files share one record"


def test_gguf_file_is_known_by_its_content(modelserver, hub, tmp_path):
    (tmp_path / "sha256-0123abcd").write_bytes(GGUF)
    assert "sha256-0123abcd" in modelserver("pull", tmp_path / "sha256-0123abcd")
    assert json.loads(modelserver("plan", tmp_path / "sha256-0123abcd", "-o", "json"))["backend"] == "llama-cpp"


@pytest.mark.parametrize("command", ["plan", "pull", "run", "deploy"])
def test_name_that_is_no_model_is_answered_with_the_forms_that_are(modelserver, command, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    error = modelserver(command, "llama3.2:1b", exit_code=1)
    assert "Ollama has downloaded" in error
    assert "org/repo[:quantization]" in error
