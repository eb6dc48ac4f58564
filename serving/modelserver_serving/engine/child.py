"""Starts an engine process. It imports little, so that the model can load while the API is still being imported."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from modelserver_core.sizing.kv_cache import ShardWorker
from modelserver_core.spec.resource import Spec
from modelserver_serving.engine.fork import ForkedProcess

_DEFAULT_ENVIRONMENT = {
    # torch asks for the user's name, and an arbitrary UID has none.
    "USER": "modelserver",
    # Huge pages for the KV cache and the buffers make prefill about 3% faster.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_FORCED_ENVIRONMENT = {
    # The weights are on disk by now, and a repository must not make the engine fetch more.
    "HF_HUB_OFFLINE": "1",
    # Each of these libraries would otherwise start a thread for every core of the node.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "RAYON_NUM_THREADS": "1",
    # Looking for them reads the metadata of every installed package, at each start.
    "PYDANTIC_DISABLE_PLUGINS": "1",
}
_READ_AT_START = ("GLIBC_TUNABLES", "OPENBLAS_NUM_THREADS", "PYDANTIC_DISABLE_PLUGINS")
_ERROR_LINE = re.compile(rb"assert|error|fatal|failed|what\(\)", re.IGNORECASE)
# A backtrace follows the cause of an abort, in lines that start with a frame number or a library.
_BACKTRACE_LINE = re.compile(rb"#\d|\S+\(\S*\) ?\[0x")
# The kernel kills an engine when the thread that started it ends. This thread lasts as long as the process.
_PARENT_THREAD = ThreadPoolExecutor(1)


def environment_for_forking() -> dict[str, str]:
    """Return the variables that a process must be started with, if it is to fork an engine."""
    return {name: value for name, value in _engine_environment().items() if name in _READ_AT_START}


def _engine_environment() -> dict[str, str]:
    return {**_DEFAULT_ENVIRONMENT, **os.environ, **_FORCED_ENVIRONMENT}


class EngineProcess:
    """A started engine process and the socket to it. Its standard error is copied to ours."""

    def __init__(self, process: subprocess.Popen[bytes] | ForkedProcess, connection: socket.socket) -> None:
        self.process = process
        self.socket = connection
        self._last_error_line = b""
        self._stderr_reader = threading.Thread(target=self._forward_stderr, daemon=True)
        self._stderr_reader.start()

    def last_error_line(self) -> str:
        """Return the last line of standard error that looks like an error, waiting up to a second for it.

        Native code reports why it aborts nowhere else.
        """
        self._stderr_reader.join(1)
        return self._last_error_line.decode(errors="replace").strip()

    def _forward_stderr(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as lines:
            for line in lines:
                os.write(sys.stderr.fileno(), line)
                if _ERROR_LINE.search(line) and not _BACKTRACE_LINE.match(line):
                    self._last_error_line = line


@dataclass(frozen=True)
class Launcher:
    """Starts engine processes for one model."""

    spec: Spec
    backend: str
    path: Path
    """The weights to load."""
    source: Path | None = None
    """The repository that the weights were converted from, which may hold pooling settings."""
    scratch_folder: Path | None = None
    """Replaces the system's folder for temporary files, in which conversations are parked."""
    projector: Path | None = None
    """The image encoder's GGUF file."""
    module: str = "modelserver_serving.engine.process"

    def start(self, workers: Sequence[ShardWorker] = (), vocabulary_json: str = "null") -> EngineProcess:
        """Start an engine, without waiting for its model to load. It reads the spec from its standard input.

        An engine that is given a vocabulary does not read the model's own, which shortens a restart.
        """
        return _PARENT_THREAD.submit(self._start, workers, vocabulary_json).result()

    def fork(self) -> EngineProcess:
        """Like `start`, on Linux, for the main thread of a process that has no other."""
        return self._start((), "null", by_fork=True)

    def _start(self, workers: Sequence[ShardWorker], vocabulary_json: str, by_fork: bool = False) -> EngineProcess:
        supervisor_end, engine_end = socket.socketpair()
        descriptor = engine_end.fileno()
        paths = [str(path or "") for path in (self.path, self.source, self.projector)]
        arguments = [self.module, str(descriptor), self.backend, *paths, json.dumps(workers), vocabulary_json]
        environment = _engine_environment()
        if self.scratch_folder:
            environment["TMPDIR"] = str(self.scratch_folder)
        process: subprocess.Popen[bytes] | ForkedProcess
        with engine_end:
            if by_fork:
                process = ForkedProcess(arguments, descriptor, environment)
            else:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "modelserver_serving.engine.bootstrap", *arguments],
                    stdin=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[descriptor],
                    env=environment,
                    # Ctrl-C must reach only the API process, which lets streams finish first.
                    start_new_session=True,
                )
        assert process.stdin is not None
        # An engine that has already been killed is the supervisor's to report.
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(self.spec.model_dump_json(exclude_unset=True, exclude={"pod"}).encode())
        return EngineProcess(process, supervisor_end)


StartEngine = tuple[Launcher | None, EngineProcess | None]
"""The launcher, and the first engine process if start-up could already begin one.

A sharded model has no process until its workers answer. A remote or sidecar model has no launcher either.
"""
