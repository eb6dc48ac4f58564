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

from tests.support.machine import MODEL_CACHE, ROOT, eventually
from tests.support.manifests import manifest

STRICT = {"max_retries": 0, "_strict_response_validation": True}


class Server:
    def __init__(self, *arguments, env=None, command=None, ready=True, module="modelserver_cli", beside=(), **spec):
        self._folder = tempfile.TemporaryDirectory()
        file, self._log = Path(self._folder.name, "model.json"), Path(self._folder.name, "log")
        file.write_text("\n---\n".join(map(json.dumps, [manifest(**spec), *beside])))
        self._command = command or [sys.executable, "-m", module, "run", file, "--port", "0", *arguments]
        self._env = {**os.environ, "MODELSERVER_CACHE": str(MODEL_CACHE), "PYTHONPATH": str(ROOT), **(env or {})}
        self._waits = ready

    def __enter__(self):
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(self._command, env=self._env, cwd=ROOT, stdout=log, stderr=log)
        try:
            self.url = self.logged(r"Listening on (\S+),")[1]
            self.http = httpx2.Client(base_url=self.url, timeout=120)
            self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", **STRICT)
            self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", **STRICT)
            if self._waits:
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

    @property
    def log(self):
        return self._log.read_text()

    def logged(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, self.log
            return match

        return eventually(found, 500, 0.05)

    def health(self):
        return self.http.get("/health").json()

    def engine(self):
        return eventually(lambda: psutil.Process(self.process.pid).children())[0]

    def post_unread(self, path, body):
        """Send a request over a bare socket, and return that without reading from it."""
        connection, content = socket.socket(), json.dumps(body)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall((head + content).encode())
        return connection

    def chat(self, content="Hello", **options):
        return self.openai.chat.completions.create(model="any", messages=user(content), **options)


def user(content):
    return [{"role": "user", "content": content}]


def streamed_text(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
