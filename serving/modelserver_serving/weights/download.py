"""Downloads files in parallel ranges, resumes interrupted downloads, and renames a file into place once verified."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.daemon_threads import run_in_daemons
from modelserver_serving.weights.errors import source_changed
from modelserver_serving.weights.hashing import key_of, sha256_of
from modelserver_serving.weights.progress import Progress
from modelserver_serving.weights.retry import TransientError, with_retries

CONNECTIONS = 4
RANGE_BYTES = 64 * 2**20
_JOURNAL_INTERVAL_SECONDS = 0.5
_HASH_INTERVAL_SECONDS = 0.02
_HASH_BLOCK_BYTES = 2**20
_UNBOUNDED = 2**62

_abandoned = threading.Event()


def abandon_downloads() -> None:
    """Make all downloads of this process raise CancelledError, also those that have not begun."""
    _abandoned.set()


@dataclass(frozen=True)
class RemoteFile:
    """A file to download, with what its source has said about it."""

    address: http.Address
    size: int | None = None
    sha256: str | None = None
    git_sha1: str | None = None
    """The Hub's only digest for files that are not stored in LFS."""
    precondition: tuple[str, str] | None = None
    """A request header, such as If-Match, that makes the server answer 412 once the file has changed."""
    supports_ranges: bool = True
    content: bytes | None = field(default=None, repr=False)
    """Set for a small file that has already been taken out of the archive at `address`."""

    @property
    def is_resumable(self) -> bool:
        """Whether the file may be assembled from several requests.

        That needs a digest or a precondition: nothing else would show that two ranges came from different versions.
        """
        detects_changes = self.sha256 or self.git_sha1 or self.precondition
        return bool(self.supports_ranges and self.size and detects_changes)


def download_all(title: str, files: Mapping[str, RemoteFile], folder: Path, progress: Progress) -> dict[str, str]:
    """Download files into `folder` one after another, reported as one download. Returns each file's SHA-256."""
    total_bytes = sum(file.size or 0 for file in files.values()) or None
    finished_bytes = 0

    def report(current_bytes: int) -> None:
        progress(title, finished_bytes + current_bytes, total_bytes)

    digests = {}
    for name, file in files.items():
        digests[name] = download(file, folder / name, report)
        finished_bytes += (folder / name).stat().st_size
    progress(title, finished_bytes, finished_bytes)
    return digests


def download(remote: RemoteFile, target: Path, progress: Callable[[int], None]) -> str:
    """Download a file unless `target` already holds it, and return its SHA-256. The caller must lock `target`."""
    digest_file = target.with_name(f".{target.name}.sha256")
    if target.exists() and digest_file.exists():
        digest = digest_file.read_text("ascii", "replace")
        if _has_expected_sha256(remote, digest) and digest == sha256_of(target):
            return digest

    target.unlink(missing_ok=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    if remote.content is not None:
        target.write_bytes(remote.content)
        return sha256_of(target)
    transfer = _Transfer(remote, target)
    try:
        digest = transfer.run(progress)
    except _RangeIgnoredError:
        return download(replace(remote, supports_ranges=False), target, progress)
    transfer.journal.unlink(missing_ok=True)

    if not (_has_expected_sha256(remote, digest) and _has_expected_git_sha1(remote, transfer.partial_file)):
        transfer.partial_file.unlink()
        if transfer.was_resumed:
            # The damage may have been in the bytes that an earlier attempt left on disk.
            return download(remote, target, progress)
        raise ModelServerError(
            "DigestMismatch",
            f"{remote.address} does not have the digest {remote.sha256 or remote.git_sha1}: "
            "the file has changed or was damaged on the way, or spec.download.sha256 is wrong.",
        )
    digest_file.write_text(digest, "ascii")
    transfer.partial_file.replace(target)
    return digest


def _has_expected_sha256(remote: RemoteFile, digest: str) -> bool:
    return not remote.sha256 or remote.sha256.lower() == digest


def _has_expected_git_sha1(remote: RemoteFile, path: Path) -> bool:
    if not remote.git_sha1:
        return True
    blob_hash = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: blob_hash).hexdigest() == remote.git_sha1


@dataclass
class _Range:
    """The bytes from `position` up to `end`, which are still to be downloaded."""

    position: int
    end: int
    write_lock: threading.Lock = field(default_factory=threading.Lock, compare=False)


class _RangeIgnoredError(Exception):
    """The server did not send the range that was requested."""


class _Transfer:
    """One download into a partial file. A journal lists the missing ranges, so that another process can resume it."""

    def __init__(self, remote: RemoteFile, target: Path) -> None:
        self.partial_file = target.with_name(f".{target.name}.partial")
        self.journal = target.with_name(f".{target.name}.journal")
        self._remote = remote
        self._remote_version = key_of(remote.size, remote.sha256, remote.git_sha1, remote.precondition)
        self._size = _UNBOUNDED if remote.size is None else remote.size
        self._stop = threading.Event()
        self._hash = hashlib.sha256()
        self._hashed_bytes = 0
        missing = self._read_journal()
        self.was_resumed = missing is not None
        self._ranges = self._split_into_ranges() if missing is None else missing

    def run(self, progress: Callable[[int], None]) -> str:
        """Download the missing ranges, and return the SHA-256 of the whole file."""
        mode = "r+b" if self.was_resumed else "w+b"
        with self.partial_file.open(mode, buffering=0) as file:
            self._descriptor = file.fileno()
            try:
                [hashing] = run_in_daemons([self._hash_while_downloading])
                calls = [partial(self._download_range, byte_range) for byte_range in self._ranges]
                self._wait_for(run_in_daemons(calls, CONNECTIONS), progress)
            finally:
                self._stop_writing()
            hashing.result()
            self._hash_up_to(self._descriptor, os.fstat(self._descriptor).st_size)
        return self._hash.hexdigest()

    def _stop_writing(self) -> None:
        """Wait for the writes that have begun, but not for the threads: one may be waiting for a silent server."""
        self._stop.set()
        for byte_range in self._ranges:
            with byte_range.write_lock:
                pass

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    def _wait_for(self, downloads: list[Future[None]], progress: Callable[[int], None]) -> None:
        """Report progress and update the journal until all ranges have arrived or one has failed."""
        while True:
            if _abandoned.is_set():
                raise CancelledError
            missing_bytes = sum(byte_range.end - byte_range.position for byte_range in self._ranges)
            progress(self._size - missing_bytes)
            finished, running = wait(downloads, _JOURNAL_INTERVAL_SECONDS, FIRST_EXCEPTION)
            self._write_journal()
            for future in finished:
                future.result()
            if not running:
                return

    def _split_into_ranges(self) -> list[_Range]:
        step = RANGE_BYTES if self._remote.is_resumable else _UNBOUNDED
        return [_Range(start, min(start + step, self._size)) for start in range(0, self._size, step)]

    def _missing_ranges(self) -> list[tuple[int, int]]:
        bounds = [(byte_range.position, byte_range.end) for byte_range in self._ranges]
        return [(position, end) for position, end in bounds if position < end]

    def _read_journal(self) -> list[_Range] | None:
        """Return the ranges that an earlier download of the same file left missing, or None to start afresh."""
        try:
            remote_version, missing = json.loads(self.journal.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if self._remote.is_resumable and remote_version == self._remote_version and self.partial_file.exists():
            return [_Range(position, end) for position, end in missing]
        return None

    def _write_journal(self) -> None:
        """Save the missing ranges. The data is synced first, so the journal never claims what a power cut lost."""
        missing = self._missing_ranges()
        os.fsync(self._descriptor)
        draft = self.journal.with_suffix(".draft")
        draft.write_text(json.dumps([self._remote_version, missing]), "ascii")
        draft.replace(self.journal)

    def _hash_while_downloading(self) -> None:
        """Hash up to the first gap as the file grows, while those bytes are still in the page cache."""
        if not self._remote.is_resumable:
            return  # A retry would start over and overwrite bytes that were already hashed.
        with self.partial_file.open("rb") as file:  # `run` may close its own while this thread reads.
            while not self._stop.wait(_HASH_INTERVAL_SECONDS):
                missing = self._missing_ranges()
                first_gap = missing[0][0] if missing else self._size
                self._hash_up_to(file.fileno(), first_gap)

    def _hash_up_to(self, descriptor: int, end: int) -> None:
        while self._hashed_bytes < end:
            data = os.pread(descriptor, min(_HASH_BLOCK_BYTES, end - self._hashed_bytes), self._hashed_bytes)
            if not data:
                return
            self._hash.update(data)
            self._hashed_bytes += len(data)

    def _download_range(self, byte_range: _Range) -> None:
        def attempt() -> None:
            try:
                self._request_range(byte_range)
            except TransientError:
                self._raise_if_stopped()  # So that the log announces no retry that will not come.
                raise

        with_retries(self._remote.address, attempt, position=lambda: byte_range.position, sleep=self._stop.wait)

    def _request_range(self, byte_range: _Range) -> None:
        """Request the rest of a range once, and write what arrives."""
        remote = self._remote
        self._raise_if_stopped()
        headers = dict([remote.precondition]) if remote.precondition else {}
        if not remote.is_resumable:
            self._start_over(byte_range)
        elif byte_range.position == byte_range.end:
            return
        elif byte_range != _Range(0, self._size):
            headers["Range"] = f"bytes={byte_range.position}-{byte_range.end - 1}"

        with http.get(remote.address, headers) as response:
            content_range = response.headers.get("Content-Range", "")
            if "Range" in headers and not content_range.startswith(f"bytes {byte_range.position}-"):
                raise _RangeIgnoredError
            for chunk in response.iter_bytes():
                if byte_range.position + len(chunk) > byte_range.end:
                    raise source_changed(remote.address)
                self._write(byte_range, chunk)
        if byte_range.position < byte_range.end < _UNBOUNDED:
            raise TransientError(f"it ended {byte_range.end - byte_range.position} bytes early")

    def _start_over(self, byte_range: _Range) -> None:
        with byte_range.write_lock:
            self._raise_if_stopped()
            byte_range.position = 0
            os.ftruncate(self._descriptor, 0)

    def _write(self, byte_range: _Range, chunk: bytes) -> None:
        unwritten = memoryview(chunk)
        with byte_range.write_lock:
            self._raise_if_stopped()
            while unwritten:
                count = os.pwrite(self._descriptor, unwritten, byte_range.position)
                byte_range.position += count
                unwritten = unwritten[count:]
