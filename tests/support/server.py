"""Runs `modelserver run` as a user would, and talks to it."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import anthropic
import httpx2
import openai
import psutil
import websockets.sync.client

from tests.support.machine import MODEL_CACHE, ROOT, eventually
from tests.support.manifests import manifest

STRICT = {"max_retries": 0, "_strict_response_validation": True}
# A first start downloads the model, and may convert it.
_LOG_WAIT_SECONDS = 500


class Server:
    """A context manager that runs one server, and has a client of each kind for it: `http`, `openai`, `anthropic`.

    `arguments` go on the command line, `spec` into the manifest, and `beside` holds further manifests for the same
    file. `module` replaces the CLI's module, and `command` the whole command. With `ready=False`, entering waits only
    for the port to open, and not for the model to load.
    """

    def __init__(self, *arguments, env=None, command=None, ready=True, module="modelserver_cli", beside=(), **spec):
        self._folder = tempfile.TemporaryDirectory()
        self._log_file = Path(self._folder.name, "log")
        self.manifest_file = manifest_file = Path(self._folder.name, "model.json")
        self.save(manifest(**spec), *beside)
        self._command = command or [sys.executable, "-m", module, "run", manifest_file, "--port", "0", *arguments]
        self._env = {**os.environ, "MODELSERVER_CACHE": str(MODEL_CACHE), "PYTHONPATH": _python_path(), **(env or {})}
        self._waits_until_ready = ready

    def __enter__(self):
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(self._command, env=self._env, cwd=ROOT, stdout=log, stderr=log)
        try:
            self.url = self.logged(r"Listening on (\S+),")[1]
            self.http = httpx2.Client(base_url=self.url, timeout=120)
            self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", **STRICT)
            self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", **STRICT)
            if self._waits_until_ready:
                self.logged("Serving ")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                process.kill()
        self.process.wait()
        self._folder.cleanup()

    def save(self, *documents):
        self.manifest_file.write_text("\n---\n".join(map(json.dumps, documents)))

    def edit(self, *documents):
        """Save the manifest, and wait until `run` has applied it as far as it can."""
        announced = self.log.count(" Serving ")
        self.save(*documents)
        eventually(lambda: self.log.count(" Serving ") > announced, _LOG_WAIT_SECONDS, interval=0.05)

    @property
    def log(self):
        return self._log_file.read_text()

    def logged(self, pattern):
        """Wait until the log matches `pattern`, and return the match. Fails at once if the server has exited."""

        def search():
            has_exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_exited, self.log
            return match

        return eventually(search, _LOG_WAIT_SECONDS, interval=0.05)

    def health(self):
        return self.http.get("/health").json()

    def engine(self):
        """Return the engine's process, waiting for it to start."""
        return eventually(lambda: psutil.Process(self.process.pid).children())[0]

    def kill_replicas(self):
        """Kill every replica behind the gateway."""
        for replica in psutil.Process(self.process.pid).children():
            replica.kill()

    def chat(self, content="Hello", model="any", **options):
        return self.openai.chat.completions.create(model=model, messages=user(content), **options)

    def tokenize(self, text):
        return self.http.post("/v1/tokenize", json={"content": text}).json()["tokens"]

    def lenient_openai(self):
        """Return a client that does not validate replies, for those that the SDK's own types do not allow."""
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none")

    def websocket(self, **options):
        return websockets.sync.client.connect(self.url.replace("http", "ws") + "/ws/generate", **options)

    def post_unread(self, path, body):
        """Send a request over a bare socket with a small receive buffer, and return that without reading from it."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        content = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall((head + content).encode())
        return connection


def _python_path():
    """Return the tests' own PYTHONPATH with the repository added, so that the server can import `tests.support`."""
    if inherited := os.environ.get("PYTHONPATH"):
        return f"{inherited}{os.pathsep}{ROOT}"
    return str(ROOT)


def user(content):
    """Return a conversation of one user message."""
    return [{"role": "user", "content": content}]


def streamed_text(stream):
    """Return the text of a streamed chat completion."""
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
