"""The weights cache on disk: its records, locks and pruning.

A record is a JSON file that maps a model's key to its files. The layout outlives releases: see docs/models.md before
changing it.
"""

import contextlib
import fcntl
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from modelserver_core.spec.resource import Backend, Spec
from modelserver_serving.weights.daemon_threads import run_in_daemons
from modelserver_serving.weights.hashing import key_of, sha256_of

log = logging.getLogger(__name__)

_FORMAT_VERSION = "v1"
SIBLINGS_FOLDER = "siblings"
_ENTRY_PATTERNS = ("hub/*/*/*", "url/*", "s3/*", "gs/*", "az/*", "oci/*", "siblings/*", "converted/*", "adapters/*")
_HASHING_THREADS = 4
_STAT_BLOCK_BYTES = 512


@dataclass(frozen=True)
class Weights:
    """A model's files, ready for a backend to open."""

    backend: Backend
    path: Path
    """A GGUF file for llama-cpp, a folder for transformers."""
    source: Path | None = None
    """The folder that a GGUF file was converted from."""
    projector: Path | None = None
    """The GGUF file with the image encoder, for llama-cpp."""
    has_sought_projector: bool | None = None
    """False if images were turned off when these were fetched. None if the release that fetched them had no images."""


@dataclass(frozen=True)
class Entry:
    """One download or conversion in the cache."""

    model: str
    kind: str
    folder: Path
    size: int
    used_at: float


class _Record(NamedTuple):
    """What listing and removing need of a record."""

    path: Path
    model: str
    folders: list[str]
    used_at: float


class _Use(NamedTuple):
    """When a folder was used, and for which model. Uses sort by time."""

    time: float
    model: str


def suffices(weights: Weights, spec: Spec) -> bool:
    """Return whether cached weights have all that the spec needs.

    Those that a release without images has cached go on serving text, with no network, unless the spec sets `images`.
    """
    if weights.backend != "llama-cpp" or not spec.images.enabled:
        return True
    if weights.has_sought_projector is None:
        return "images" not in spec.model_fields_set
    return weights.has_sought_projector


def default_cache_folder() -> Path:
    """Return MODELSERVER_CACHE if it is set, and otherwise a folder in the user's cache."""
    if configured := os.environ.get("MODELSERVER_CACHE"):
        return Path(configured).expanduser().absolute()
    if sys.platform == "darwin":
        return Path("~/Library/Caches/modelserver").expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "modelserver"


class Cache:
    """A cache folder, which several processes and pods may share."""

    def __init__(self, folder: Path) -> None:
        self.root = folder / _FORMAT_VERSION

    @contextlib.contextmanager
    def lock(self, target: Path, blocking: bool = True) -> Iterator[None]:
        """Take the exclusive right to write `target`. The kernel releases the lock if its holder dies.

        Without `blocking`, raises BlockingIOError if the lock is taken.
        """
        locks = self.root / "locks"
        locks.mkdir(parents=True, exist_ok=True)
        with (locks / key_of(self._stored_name(target))).open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not blocking:
                    raise
                log.info("Waiting for another process that is fetching the same files")
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def lookup(self, key: str, verify: bool = True) -> Weights | None:
        """Return the weights recorded under `key` and mark them as used, or None if they are missing or damaged.

        File sizes are always checked. With `verify`, digests are checked too.
        """
        record_path = self._record_path(key)
        try:
            record = json.loads(record_path.read_bytes())
            expected = {self.root / name: details for name, details in record["files"].items()}
            if not _sizes_match(expected):
                return None
            if verify and not _digests_match(expected):
                log.warning("A cached file is damaged")
                return None
        except (FileNotFoundError, ValueError):
            return None
        with contextlib.suppress(OSError):  # The cache may be read-only.
            record_path.touch()
        source = self.root / record["source"] if record["source"] else None
        projector = self.root / record["projector"] if record.get("projector") else None
        has_sought_projector = record.get("has_sought_projector")
        return Weights(record["backend"], self.root / record["path"], source, projector, has_sought_projector)

    def write_record(
        self, key: str, weights: Weights, digests: Mapping[Path, str], folders: Sequence[Path], model: str
    ) -> None:
        """Record `weights` under `key`.

        `digests` covers the files that are served, `folders` are those that pruning must keep, and `model` is the name
        to show in listings.
        """
        files = {}
        for file, digest in digests.items():
            files[self._stored_name(file)] = {"size": file.stat().st_size, "sha256": digest}
        record = {
            "model": model,
            "backend": weights.backend,
            "path": self._stored_name(weights.path),
            "source": self._stored_name(weights.source) if weights.source else None,
            "projector": self._stored_name(weights.projector) if weights.projector else None,
            "has_sought_projector": weights.has_sought_projector,
            "folders": [self._stored_name(folder) for folder in folders],
            "files": files,
        }
        record_path = self._record_path(key)
        record_path.parent.mkdir(parents=True, exist_ok=True)
        with self.lock(record_path):
            # Written in place and not renamed, because running servers hold their lock on this inode.
            record_path.write_text(json.dumps(record, indent=1), encoding="utf-8")

    def recorded_files(self, key: str) -> dict[Path, dict[str, Any]]:
        """Return the `size` and the `sha256` of each file that is recorded under `key`."""
        record = json.loads(self._record_path(key).read_bytes())
        return {self.root / name: details for name, details in record["files"].items()}

    def hold(self, key: str) -> Callable[[], None]:
        """Keep a model from being pruned until this process ends, or calls the function that is returned."""
        try:
            descriptor = os.open(self._record_path(key), os.O_RDONLY)
        except FileNotFoundError:
            return lambda: None
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return lambda: os.close(descriptor)

    def entries(self) -> list[Entry]:
        """List every download and conversion. An entry with no record is named by its folder."""
        last_uses = self._last_uses()
        entries = []
        for folder in sorted(self._entry_folders()):
            name = self._stored_name(folder)
            use = last_uses.get(name, _Use(folder.stat().st_mtime, name))
            kind = "converted" if name.startswith("converted/") else "download"
            size = sum(file.lstat().st_blocks * _STAT_BLOCK_BYTES for file in folder.rglob("*"))
            entries.append(Entry(use.model, kind, folder, size, use.time))
        return entries

    def prune(self, idle_seconds: float) -> None:
        """Remove the models and unfinished downloads that no process holds and none has used for `idle_seconds`."""
        cutoff = time.time() - idle_seconds
        needed_folders: set[str] = set()
        for record in self._records():
            was_removed = record.used_at <= cutoff and _remove_unless_held(record.path)
            if not was_removed:
                needed_folders.update(record.folders)
        for folder in self._entry_folders():
            name = self._stored_name(folder)
            with contextlib.suppress(BlockingIOError, FileNotFoundError), self.lock(folder, blocking=False):
                if name not in needed_folders and folder.stat().st_mtime <= cutoff:
                    log.info("Removing %s, which is no longer used", name)
                    shutil.rmtree(folder, ignore_errors=True)

    def remove(self, is_chosen: Callable[[str], bool]) -> list[str]:
        """Remove the models whose names in `entries` are chosen, but no folder that another model needs.

        Returns the names of those that a process holds, which stay.
        """
        chosen_folders = {entry.folder for entry in self.entries() if is_chosen(entry.model)}
        needed_folders: set[Path] = set()
        held = []
        for record in self._records():
            folders = {self.root / name for name in record.folders}
            if not is_chosen(record.model):
                needed_folders |= folders
            elif _remove_unless_held(record.path):
                chosen_folders |= folders
            else:
                needed_folders |= folders
                held.append(record.model)
        # A record may also name a folder of the user's own, which is no entry.
        for folder in (chosen_folders - needed_folders) & set(self._entry_folders()):
            try:
                with self.lock(folder, blocking=False):
                    shutil.rmtree(folder)
            except BlockingIOError:
                held.append(self._stored_name(folder))
        return held

    def _last_uses(self) -> dict[str, _Use]:
        """Map the name of each recorded folder to its most recent use."""
        last_uses: dict[str, _Use] = {}
        for record in self._records():
            use = _Use(record.used_at, record.model)
            for name in record.folders:
                if name not in last_uses or use > last_uses[name]:
                    last_uses[name] = use
        return last_uses

    def _entry_folders(self) -> Iterator[Path]:
        for pattern in _ENTRY_PATTERNS:
            yield from self.root.glob(pattern)

    def _stored_name(self, path: Path) -> str:
        """Return a path as records store it: relative to the root if it lies in the cache, and otherwise absolute."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _record_path(self, key: str) -> Path:
        return self.root / "records" / f"{key}.json"

    def _records(self) -> Iterator[_Record]:
        """Read every record, but for those that another process is writing or has just removed."""
        for path in self.root.glob("records/*.json"):
            try:
                stored = json.loads(path.read_bytes())
                used_at = path.stat().st_mtime
            except (FileNotFoundError, ValueError):
                continue
            yield _Record(path, stored.get("model") or stored["folders"][0], stored["folders"], used_at)


def _sizes_match(expected: Mapping[Path, dict[str, Any]]) -> bool:
    return all(file.stat().st_size == details["size"] for file, details in expected.items())


def _digests_match(expected: Mapping[Path, dict[str, Any]]) -> bool:
    hashings = run_in_daemons([partial(sha256_of, file) for file in expected], _HASHING_THREADS)
    digests = [hashing.result() for hashing in hashings]
    return digests == [details["sha256"] for details in expected.values()]


def _remove_unless_held(record_path: Path) -> bool:
    """Delete a record unless a process holds it. Returns whether it is gone."""
    try:
        with record_path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            record_path.unlink()
    except FileNotFoundError:  # Another process has deleted it.
        return True
    except (BlockingIOError, PermissionError):
        return False
    return True
