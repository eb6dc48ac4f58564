"""The pytest fixtures that serve a manifest. pytest loads this in every project, so it imports little."""

import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

Manifest = str | os.PathLike[str] | Mapping[str, Any]

_STOP_SECONDS = 10
_LOG_CHARACTERS_SHOWN = 4000


class Servers:
    """Starts `modelserver run` when it is called, and stops what it has started when its fixture ends."""

    def __init__(self, folders: pytest.TempPathFactory) -> None:
        self._folders = folders
        self._urls: dict[tuple[str, ...], str] = {}
        self._processes: list[subprocess.Popen[bytes]] = []

    def __call__(self, manifest: Manifest, *options: str, timeout: float = 1800) -> str:
        """Serve a manifest's file, a manifest as a dictionary, or a model, and return the address once it answers.

        `options` are those of `modelserver run`. The same arguments give the same server again.
        """
        is_inline = isinstance(manifest, Mapping)
        source = json.dumps(manifest) if isinstance(manifest, Mapping) else os.fspath(manifest)
        key = (source, *options)
        if key not in self._urls:
            folder = self._folders.mktemp("modelserver")
            if is_inline:
                file = folder / "manifest.json"
                file.write_text(source, encoding="utf-8")
                source = str(file)
            self._urls[key] = self._start([source, *options], folder / "log", timeout)
        return self._urls[key]

    def close(self) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            with process:
                process.kill()

    def _start(self, arguments: list[str], log_file: Path, timeout: float) -> str:
        command = [sys.executable, "-m", "modelserver_cli", "run", "--port=0", "--output=json", *arguments]
        with log_file.open("wb") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
        self._processes.append(process)
        assert process.stdout is not None
        is_late = not select.select([process.stdout], [], [], timeout)[0]
        line = b"" if is_late else process.stdout.readline()

        ready = json.loads(line) if line else None
        if ready is None or ready["failed"]:
            log_end = log_file.read_text(encoding="utf-8", errors="replace")[-_LOG_CHARACTERS_SHOWN:]
            outcome = f"was not ready within {timeout:g} s" if is_late else "did not start"
            pytest.fail(f"{arguments[0]} {outcome}. The end of {log_file}:\n{log_end}", pytrace=False)
        url: str = ready["url"]
        return url


@pytest.fixture
def modelserver(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Servers]:
    """`modelserver("model.yaml")` serves the manifest on a free port until the test ends, and returns its address."""
    with contextlib.closing(Servers(tmp_path_factory)) as servers:
        yield servers


@pytest.fixture(scope="session")
def session_modelserver(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Servers]:
    """Like `modelserver`, but each manifest is loaded once, and served until all tests have run."""
    with contextlib.closing(Servers(tmp_path_factory)) as servers:
        yield servers
