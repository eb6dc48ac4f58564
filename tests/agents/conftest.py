import os
import subprocess

import pytest

from tests.support.llama_server import free_port
from tests.support.machine import DEV_CACHE, ROOT, unavailable
from tests.support.models import real_template
from tests.support.scripted_server import scripted

_PROGRAMS = ROOT / "tests/agents/programs"
_FOLDERS = [DEV_CACHE / "agents-python/bin", DEV_CACHE / "agents/bin", _PROGRAMS / "node_modules/.bin"]


@pytest.fixture(scope="session")
def qwen():
    """The scripted engine with Qwen3's template. Each byte is a token, so a coding agent's prompt needs much room."""
    with scripted(chatTemplate=real_template("Qwen-Qwen3-0.6B"), contextLength=200_000, maxConcurrency=2) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def run(tmp_path):
    """Return a function that runs an agent with an empty home folder, and returns what it prints."""
    if not all(folder.is_dir() for folder in _FOLDERS):
        unavailable("The agents are not installed: that takes scripts/test-tools, and micromamba or conda")
    # Whatever an agent would send anywhere but to the server goes to a port on which nothing listens.
    nowhere = f"http://127.0.0.1:{free_port()}"
    environment = {
        "PATH": os.pathsep.join([*map(str, _FOLDERS), os.defpath]),
        "HOME": str(tmp_path),
        "HTTP_PROXY": nowhere,
        "HTTPS_PROXY": nowhere,
        "NO_PROXY": "127.0.0.1,localhost",
    }

    def run_agent(*command, **variables):
        command = [_PROGRAMS / word if word.endswith((".py", ".js")) else word for word in command]
        options = {"cwd": tmp_path, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
        result = subprocess.run(command, env=environment | variables, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_agent
