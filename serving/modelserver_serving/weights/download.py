"""Downloads one file: resumed where it broke off, verified, and only then renamed into place."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from modelserver_core.reference import UrlReference
from modelserver_core.status import Failure

log = logging.getLogger(__name__)

Progress = Callable[[str, int, int | None], None]
"""Takes a file's name, the bytes that have arrived and, if known, its size."""

STALL_SECONDS = 60
RETRY_DELAYS = (0.5, 2.0, 5.0)


@dataclass(frozen=True)
class RemoteFile:
    url: str = field(repr=False)
    size: int | None = None
    sha256: str | None = None
    git_sha1: str | None = None
    """The Hub's only digest for files that are not stored in LFS."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __str__(self) -> str:
        return str(UrlReference(self.url))


class _Interrupted(Exception):
    pass


def download(remote: RemoteFile, target: Path, progress: Progress) -> None:
    if target.exists() and remote.size in (None, target.stat().st_size) and matches(remote, target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(target.name + ".partial")
    partial.touch()
    delays, furthest = iter(RETRY_DELAYS), 0
    while True:
        try:
            _transfer(remote, partial, lambda done, size: progress(target.name, done, size))
            break
        except (httpx2.RequestError, _Interrupted) as error:
            if partial.stat().st_size > furthest:
                delays, furthest = iter(RETRY_DELAYS), partial.stat().st_size
            cause = str(error) or type(error).__name__
            delay = next(delays, None)
            if delay is None:
                raise Failure("Unreachable", f"Cannot download {remote}: {cause}.") from None
            log.warning("Download of %s broke off (%s); trying again", remote, cause)
            time.sleep(delay)
    if not matches(remote, partial):
        partial.unlink()
        raise Failure(
            "DigestMismatch",
            f"{remote} does not have the digest {remote.sha256 or remote.git_sha1}: "
            "the file has changed or was damaged on the way, or spec.download.sha256 is wrong.",
        )
    partial.replace(target)


def matches(remote: RemoteFile, path: Path) -> bool:
    with path.open("rb") as file:
        if remote.sha256:
            return hashlib.file_digest(file, "sha256").hexdigest() == remote.sha256.lower()
        if remote.git_sha1:
            blob = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
            return hashlib.file_digest(file, lambda: blob).hexdigest() == remote.git_sha1
    return True


def _transfer(remote: RemoteFile, partial: Path, progress: Callable[[int, int | None], None]) -> None:
    # Without a digest nothing would show that the two parts came from different files.
    done = partial.stat().st_size if remote.sha256 or remote.git_sha1 else 0
    headers = {
        **remote.headers,
        "Accept-Encoding": "identity",
        **({"Range": f"bytes={done}-"} if done else {}),
    }
    # httpx2 drops the Authorization header when a redirect leaves the origin.
    with httpx2.stream("GET", remote.url, headers=headers, follow_redirects=True, timeout=STALL_SECONDS) as reply:
        if reply.status_code == 416 and done:
            return
        _check_status(remote, reply.status_code)
        if reply.status_code != 206:
            done = 0
        length = reply.headers.get("Content-Length", "")
        size = remote.size or (done + int(length) if length.isdigit() else None)
        with partial.open("ab" if done else "wb") as file:
            for chunk in reply.iter_bytes():
                done += file.write(chunk)
                progress(done, size)
            file.flush()
            os.fsync(file.fileno())
    if remote.size is not None and done < remote.size:
        raise _Interrupted(f"it ended after {done} of {remote.size} bytes")


def _check_status(remote: RemoteFile, status: int) -> None:
    if status in (401, 403):
        raise Failure(
            "AccessDenied",
            f"{remote} answered {status}. For a gated repository, accept its licence, then put HF_TOKEN in the "
            "Secret named by spec.download.secretRef (for `run`, in the environment).",
        )
    if status in (408, 429) or status >= 500:
        raise _Interrupted(f"the server answered {status}")
    if status >= 300:
        raise Failure("ModelNotFound", f"{remote} answered {status}: check spec.model.")
