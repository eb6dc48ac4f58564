"""Finds and extracts a model's files from the tar layers of a container image."""

import contextlib
import functools
import posixpath
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.download import RemoteFile, download_all
from modelserver_serving.weights.errors import wrong_digest
from modelserver_serving.weights.hashing import sha256_of
from modelserver_serving.weights.headers import Header, read_header
from modelserver_serving.weights.progress import Progress
from modelserver_serving.weights.retry import with_retries
from modelserver_serving.weights.selection import Selection, select
from modelserver_serving.weights.sources.paths import download_folder, is_safe_path

if sys.version_info >= (3, 14):
    import tarfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, tarfile

WEIGHT_SUFFIXES = (".gguf", ".safetensors")
_DATA_SUFFIXES = (*WEIGHT_SUFFIXES, ".json", ".txt", ".model", ".jinja", ".tiktoken")
# A whiteout is an entry that deletes a path from the layers below. An opaque one empties its folder.
_WHITEOUT_PREFIX = ".wh."
_OPAQUE_WHITEOUT = ".wh..wh..opq"
# A file that is larger than this share of its layer is taken for the layer's only content.
_WHOLE_LAYER_SHARE = 0.95
# Unless the rest has room for an image encoder.
_SMALLEST_ENCODER_BYTES = 64 * 2**20


def find_model_folder(names: Iterable[str]) -> str:
    """Return the folder with the shortest path that holds weights."""
    folders = [posixpath.dirname(name) for name in names if name.lower().endswith(WEIGHT_SUFFIXES)]
    return min(folders, key=len, default="")


class TarLayers:
    """A `Source` for the file system that results from applying the layers in order."""

    def __init__(self, spec: Spec, layers: list[RemoteFile], digest: str) -> None:
        self.pin: str | None = digest
        self.folder = download_folder("oci", digest, [spec.known_backend, spec.wanted_quantization])
        self._spec = spec
        self._layers = layers
        self._sizes: dict[str, int] = {}
        """The data files in the layers that have been read so far."""
        self._headers: dict[str, Header] = {}

    def list_files(self) -> tuple[Selection, Mapping[str, int]]:
        for layer in self._layers:
            with_retries(layer.address, functools.partial(self._scan, layer))
        return self._select(), self._sizes

    def read_header(self, name: str) -> Header:
        return self._headers[name]

    def download_bytes(self) -> int:
        """Return the space for the archives plus their extracted files, which are at least as large."""
        packed = sum(layer.size or 0 for layer in self._layers)
        unpacked = max(packed, sum(self._sizes.values()))
        return packed + unpacked

    def fetch(self, folder: Path, progress: Progress) -> tuple[Selection, dict[str, str]]:
        archives = folder / ".layers"
        unpacked = folder / ".unpacked"
        layers_by_name = {str(layer.sha256): layer for layer in self._layers}
        download_all(str(self._spec.reference), layers_by_name, archives, progress)
        for layer in self._layers:
            self._extract(archives / str(layer.sha256), unpacked)

        selection = self._select()
        for name in selection.all_files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (unpacked / name).replace(folder / name)
        shutil.rmtree(unpacked)
        shutil.rmtree(archives)

        digests = {name: sha256_of(folder / name) for name in selection.all_files}
        wanted_digest = self._spec.download.sha256
        if wanted_digest and digests[selection.files[0]] != wanted_digest.lower():
            raise wrong_digest(self._spec)
        return selection, digests

    def _select(self) -> Selection:
        return select(self._spec, self._sizes, find_model_folder(self._sizes))

    def _extract(self, archive: Path, folder: Path) -> None:
        with archive.open("rb") as stream:
            for name, content in self._read_layer(stream):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
                    shutil.copyfileobj(content, file, 2**20)

    def _scan(self, layer: RemoteFile) -> None:
        """Stream a layer to learn its files' sizes and headers.

        A tar has no index, so it is read to the end, unless one file is plainly all that it holds.
        """
        with http.open_stream(layer.address) as stream:
            for name, content in self._read_layer(stream):
                if name.lower().endswith((*WEIGHT_SUFFIXES, "config.json")):
                    with contextlib.suppress(ModelServerError):  # The file may not belong to the model.
                        self._headers[name] = read_header(name, content)
                layer_size = layer.size or 0
                fills_layer = self._sizes[name] > max(
                    _WHOLE_LAYER_SHARE * layer_size, layer_size - _SMALLEST_ENCODER_BYTES
                )
                if fills_layer and self._completes_model(name):
                    return

    def _completes_model(self, name: str) -> bool:
        """Return whether this file is an unsplit GGUF, or unsplit safetensors whose config has been seen."""
        if "-of-" in name:
            return False
        folder, file_name = posixpath.split(name)
        if file_name == "model.safetensors":
            return posixpath.join(folder, "config.json") in self._sizes
        return name.endswith(".gguf") and "mmproj" not in file_name.lower()

    def _read_layer(self, stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
        """Yield the name and content of each data file in a layer, and apply the layer's changes to `_sizes`."""
        lower_files = set(self._sizes)
        try:
            with tarfile.open(fileobj=stream, mode="r|*", bufsize=2**16) as archive:
                for member in archive:
                    name = posixpath.normpath(member.name).lstrip("/")
                    if posixpath.basename(name).startswith(_WHITEOUT_PREFIX):
                        self._apply_whiteout(name, lower_files)
                    elif member.isfile() and is_safe_path(name) and name.lower().endswith(_DATA_SUFFIXES):
                        lower_files.discard(name)
                        self._sizes[name] = member.size
                        content = archive.extractfile(member)
                        assert content is not None
                        yield name, content
        except (tarfile.TarError, ZstdError):
            message = f"{self._spec.reference} has a layer that is no tar, neither plain nor packed by gzip or zstd."
            raise ModelServerError("NotAModel", message) from None

    def _apply_whiteout(self, whiteout: str, lower_files: Iterable[str]) -> None:
        """Forget the files of lower layers that a whiteout deletes."""
        folder, file_name = posixpath.split(whiteout)
        if file_name == _OPAQUE_WHITEOUT:
            deleted = folder
        else:
            deleted = posixpath.join(folder, file_name.removeprefix(_WHITEOUT_PREFIX))
        prefix = f"{deleted}/".lstrip("/")
        for name in lower_files:
            if f"{name}/".startswith(prefix):
                self._sizes.pop(name, None)
