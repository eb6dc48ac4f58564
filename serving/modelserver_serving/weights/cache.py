"""The weights cache on disk. Its layout outlives releases: see docs/models.md before changing it."""

import hashlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from modelserver_core.resource import Backend

_FORMAT = "v1"


@dataclass(frozen=True)
class Weights:
    backend: Backend
    path: Path
    """A GGUF file for llama-cpp, a folder for transformers."""
    source: Path | None = None
    """The folder that a GGUF file was converted from."""
    commit: str | None = None


def default_cache_folder() -> Path:
    if chosen := os.environ.get("MODELSERVER_CACHE"):
        return Path(chosen).expanduser().absolute()
    usual = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(usual).expanduser() / "modelserver"


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path) -> None:
        self.root = folder / _FORMAT

    def lock(self, target: Path) -> FileLock:
        """Excludes other processes that would write `target`. The system frees it if the holder dies."""
        folder = self.root / "locks"
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / key_of(str(target.relative_to(self.root))))

    def recall(self, key: str) -> Weights | None:
        """What an earlier start obtained, if every file is still there at its full size."""
        try:
            record = json.loads(self._record(key).read_bytes())
            if any((self.root / name).stat().st_size != size for name, size in record["sizes"].items()):
                return None
        except (FileNotFoundError, ValueError):
            return None
        source = self.root / record["source"] if record["source"] else None
        return Weights(record["backend"], self.root / record["path"], source, record["commit"])

    def remember(self, key: str, weights: Weights, files: list[Path]) -> None:
        record = {
            "backend": weights.backend,
            "path": str(weights.path.relative_to(self.root)),
            "source": str(weights.source.relative_to(self.root)) if weights.source else None,
            "commit": weights.commit,
            "sizes": {str(file.relative_to(self.root)): file.stat().st_size for file in files},
        }
        target = self._record(key)
        target.parent.mkdir(parents=True, exist_ok=True)
        with self.lock(target):
            partial = target.with_suffix(".partial")
            partial.write_text(json.dumps(record, indent=1), encoding="utf-8")
            partial.replace(target)

    def _record(self, key: str) -> Path:
        return self.root / "records" / f"{key}.json"
