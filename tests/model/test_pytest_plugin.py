"""The fixtures that users' own tests get from the installed package."""

import json
import socket
import subprocess
import sys

import pytest

from tests.support.machine import MODEL_CACHE
from tests.support.manifests import SMALL, manifest

USERS_TESTS = """
from pathlib import Path

import openai

def test_answer(modelserver):
    url = modelserver("model.yaml")
    assert modelserver("model.yaml") == url
    Path("url").write_text(url)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    reply = client.completions.create(model="any", prompt="1, 2, 3,", max_tokens=2, temperature=0)
    assert reply.choices[0].text == " 4"

def test_mistake(session_modelserver):
    document = {"apiVersion": "modelserver.dev/v1alpha1", "kind": "ModelServer", "metadata": {"name": "a"}}
    session_modelserver(document | {"spec": {"model": "/no/such.gguf"}})
"""


@pytest.mark.slow
def test_fixture_serves_a_manifest_stops_it_and_shows_why_another_failed(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELSERVER_CACHE", str(MODEL_CACHE))
    (tmp_path / "model.yaml").write_text(json.dumps(manifest(quantization="q8_0", **SMALL)))
    (tmp_path / "test_app.py").write_text(USERS_TESTS)
    result = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed" in result.stdout, result.stdout
    assert "/no/such.gguf does not exist" in result.stdout
    port = int((tmp_path / "url").read_text().rpartition(":")[2])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
