"""The main function of a pod's `sync-adapters` container.

It runs in every pod, and mostly waits. So it imports only the standard library, and leaves the fetching to a child.
"""

import math
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from modelserver_core import names

_POLL_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 10
_MAX_RETRY_SECONDS = 300


class AdapterWatch:
    """Runs `command` whenever `file` changes, and again with backoff for as long as that fails."""

    def __init__(self, file: Path, command: Sequence[str]) -> None:
        self._file = file
        self._command = command
        self._content = b""
        self._child: subprocess.Popen[bytes] | None = None
        self._start_at = math.inf
        self._retry_seconds = _FIRST_RETRY_SECONDS

    def poll(self, now: float) -> None:
        content = self._file.read_bytes() if self._file.exists() else b""
        if content != self._content:
            self._content = content
            self._stop_child()
            self._start_at = now
            self._retry_seconds = _FIRST_RETRY_SECONDS
        if self._child and self._child.poll() is not None:
            if self._child.returncode:
                self._start_at = now + self._retry_seconds
                self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)
            self._child = None
        if now >= self._start_at:
            self._start_at = math.inf
            self._child = subprocess.Popen(self._command)

    def _stop_child(self) -> None:
        if self._child:
            self._child.kill()
            self._child.wait()
        self._child = None


def watch_adapters() -> NoReturn:
    # PID 1 has no default action for a signal. Its child ends with the container.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    watch = AdapterWatch(
        Path(names.ADAPTER_LIST_FILE), [sys.executable, "-P", "-m", "modelserver_cli", "fetch-adapters"]
    )
    while True:
        watch.poll(time.monotonic())
        time.sleep(_POLL_SECONDS)
