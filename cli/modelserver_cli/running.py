"""A list of the `run` commands on this machine, by which `chat` finds one."""

import contextlib
import fcntl
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from modelserver_serving.weights.cache import default_cache_folder


class RunningServer(NamedTuple):
    url: str
    names: Sequence[str]


class Registration:
    """This process's entry. It counts for as long as the process holds its lock, so a killed one leaves no entry."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._file: IO[str] | None = None
        with contextlib.suppress(OSError):  # The cache may be read-only.
            _folder().mkdir(parents=True, exist_ok=True)
            running_servers()
            draft = _folder() / f"{os.getpid()}.draft"
            self._file = draft.open("w", encoding="utf-8")
            fcntl.flock(self._file, fcntl.LOCK_EX)
            draft.replace(draft.with_suffix(".json"))

    def set_names(self, names: Sequence[str]) -> None:
        if self._file is None:
            return
        with contextlib.suppress(OSError):
            self._file.seek(0)
            self._file.truncate()
            json.dump({"url": self._url, "names": names}, self._file)
            self._file.flush()


def running_servers() -> list[RunningServer]:
    """Return the servers that run, and delete the entries of those that have ended."""
    servers = []
    for path in sorted(_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                servers.append(RunningServer(**json.load(file)))
            else:
                path.unlink()
    return servers


def _folder() -> Path:
    return default_cache_folder() / "running"
