"""API keys, read from a mounted Secret or a file and read again when they may have changed."""

import hashlib
import hmac
import logging
import time
from collections.abc import Iterable
from pathlib import Path

log = logging.getLogger(__name__)

RELOAD_SECONDS = 1.0


class Keys:
    def __init__(self, path: Path) -> None:
        """`path` is a file with a key on each line, or a folder of such files."""
        self._path = path
        self._read_at = time.monotonic()
        self._digests = self._read()
        if not self._digests:
            log.warning("There is no API key in %s, so nobody is admitted until one is added", path)

    def admit(self, offered: Iterable[str]) -> bool:
        if time.monotonic() - self._read_at >= RELOAD_SECONDS:
            self._read_at, self._digests = time.monotonic(), self._read()
        # Digests have one length, and every pair is compared, so the time taken tells nothing.
        digests = [hashlib.sha256(key.encode("latin-1", "replace")).digest() for key in offered]
        return sum(hmac.compare_digest(ours, theirs) for ours in self._digests for theirs in digests) > 0

    def _read(self) -> list[bytes]:
        try:
            # A mounted Secret also holds Kubernetes' own ..data folders.
            files = [file for file in self._path.iterdir() if file.is_file()] if self._path.is_dir() else [self._path]
            lines = [line for file in files for line in file.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()]
        except OSError:
            return []
        return [hashlib.sha256(key).digest() for line in lines if (key := line.strip())]
