"""Opens files that are served in place: a local path, or a volume claim that the pod has mounted."""

import os
from collections.abc import Mapping
from pathlib import Path

from modelserver_core.names import CLAIM_FOLDER, MANIFEST_FILE
from modelserver_core.spec.reference import ClaimReference, PathReference
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights.errors import wrong_digest
from modelserver_serving.weights.hashing import sha256_of
from modelserver_serving.weights.headers import Header, is_gguf_file, read_header
from modelserver_serving.weights.progress import Progress
from modelserver_serving.weights.selection import Selection, gguf_selection, select


class LocalFiles:
    """A `Source` for an existing file or folder. Nothing is copied into the cache."""

    def __init__(self, spec: Spec, path: Path) -> None:
        is_folder = path.is_dir()
        self.pin: str | None = None
        self.folder = path if is_folder else path.parent
        self._spec = spec
        if path.suffix.lower() != ".gguf" and is_gguf_file(path):
            self._selection = gguf_selection(spec, [path.name])
            return
        # listdir raises for an unreadable folder, where glob would silently find nothing.
        files = [self.folder / name for name in os.listdir(self.folder)]
        if is_folder:
            files += path.glob("*/*")
        names = [str(file.relative_to(self.folder)) for file in files if file.is_file()]
        self._selection = select(spec, names, within="" if is_folder else path.name)

    def list_files(self) -> tuple[Selection, Mapping[str, int]]:
        return self._selection, {name: (self.folder / name).stat().st_size for name in self._selection.all_files}

    def read_header(self, name: str) -> Header:
        with (self.folder / name).open("rb") as stream:
            return read_header(name, stream, is_gguf=self._selection.action == "serve-gguf")

    def download_bytes(self) -> int:
        return 0

    def fetch(self, folder: Path, progress: Progress) -> tuple[Selection, dict[str, str]]:
        wanted_digest = self._spec.download.sha256
        if wanted_digest and wanted_digest.lower() != sha256_of(folder / self._selection.files[0]):
            raise wrong_digest(self._spec)
        return self._selection, {}


def open_source(spec: Spec, reference: PathReference | ClaimReference, pin: str | None) -> LocalFiles:
    """Find the path that the reference names."""
    if isinstance(reference, PathReference):
        path = Path(reference.path).expanduser().absolute()
        hint = "Check spec.model"
        if Path(MANIFEST_FILE).exists():
            hint = "In a pod, a path must lie in spec.pod.volumeMounts"
    elif Path(CLAIM_FOLDER).exists():
        path = Path(CLAIM_FOLDER, reference.path)
        hint = "The path starts at the volume's root"
    else:
        raise ModelServerError(
            "InvalidSpec", f"{reference} needs a cluster. For `run`, give the files' path in spec.model."
        )
    if not path.exists():
        raise ModelServerError("ModelNotFound", f"{reference} does not exist. {hint}.")
    return LocalFiles(spec, path)
