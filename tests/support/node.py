"""Runs a script that uses npm's `openai` or `ollama` client."""

import json
import shutil
import subprocess

from tests.support.machine import ROOT, unavailable


def node(script, url):
    if not shutil.which("node"):
        unavailable("Node.js is not installed")
    result = subprocess.run(["node", ROOT / "tests/model/node" / script, url], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
