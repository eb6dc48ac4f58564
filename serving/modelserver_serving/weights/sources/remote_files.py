"""The usual kind of source, in which each file has a URL. The Hub, URLs, buckets and OCI artifacts all use it."""

import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.download import RemoteFile, download, download_all
from modelserver_serving.weights.errors import wrong_digest
from modelserver_serving.weights.headers import MAX_HEADER_BYTES, Header, read_header
from modelserver_serving.weights.progress import Progress
from modelserver_serving.weights.retry import with_retries
from modelserver_serving.weights.selection import Selection, select
from modelserver_serving.weights.sources.paths import download_folder, is_safe_path


class RemoteFiles:
    """A `Source` for those of `files` that the spec needs.

    `within` is the file or folder that the reference names, and `parent` is the cache folder to download under. If no
    `pin` is given, one is computed from the chosen files' metadata.
    """

    def __init__(
        self, spec: Spec, files: Mapping[str, RemoteFile], *, parent: str, within: str = "", pin: str | None = None
    ) -> None:
        self._title = str(spec.reference)
        self._selection = select(spec, files, within)
        self._files = {name: files[name] for name in self._selection.all_files}
        if not all(is_safe_path(name) for name in self._files):
            raise ModelServerError("NotAModel", f"{spec.reference} has a file whose name leads outside its folder.")
        wanted_digest = (spec.download.sha256 or "").lower()
        if wanted_digest:
            [name] = self._selection.files
            if self._files[name].sha256 not in (None, wanted_digest):
                raise wrong_digest(spec)
            self._files[name] = replace(self._files[name], sha256=wanted_digest)
        # Without a digest, the query in spec.model may be all that tells two models apart.
        # The projector is left out, so that `spec.images` changes neither the pin nor the folder.
        model_files = {name: self._files[name] for name in self._selection.files}
        self.pin: str | None = pin or _compute_pin(wanted_digest or spec.model.strip(), model_files)
        self.folder = download_folder(parent, self.pin, self._selection.files)

    def list_files(self) -> tuple[Selection, Mapping[str, int]]:
        return self._selection, {name: file.size or 0 for name, file in self._files.items()}

    def read_header(self, name: str) -> Header:
        file = self._files[name]
        if file.content is not None:
            return read_header(name, io.BytesIO(file.content))
        # The Hub refuses to send a file of several hundred gigabytes other than in ranges.
        length = MAX_HEADER_BYTES if (file.size or 0) > MAX_HEADER_BYTES else None

        def attempt() -> Header:
            with http.open_stream(file.address, length) as stream:
                return read_header(name, stream)

        return with_retries(file.address, attempt)

    def download_bytes(self) -> int:
        return sum(file.size or 0 for file in self._files.values())

    def fetch(self, folder: Path, progress: Progress) -> tuple[Selection, dict[str, str]]:
        return self._selection, download_all(self._title, self._files, folder, progress)

    def fetch_support_files(self, folder: Path) -> list[str]:
        """Download all but the safetensors, and return their names. `fetch` will find them there."""
        names = [name for name in self._files if not name.endswith(".safetensors")]
        for name in names:
            download(self._files[name], folder / name, progress=lambda _: None)
        return names


def _compute_pin(model_id: str, files: Mapping[str, RemoteFile]) -> str:
    """Return a digest that changes whenever the source reports a change to one of the files."""
    versions = [(name, file.size, file.sha256 or file.precondition) for name, file in files.items()]
    return "sha256:" + hashlib.sha256(json.dumps([model_id, versions]).encode()).hexdigest()
