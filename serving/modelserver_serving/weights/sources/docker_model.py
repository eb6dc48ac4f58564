"""Names the files in a model of Docker Model Runner, whose first format tells its layers apart only by media type."""

import hashlib
import io
import posixpath
import tarfile
from collections.abc import Sequence

from modelserver_core.names import TEMPLATE_SUFFIX
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights import http
from modelserver_serving.weights.download import RemoteFile
from modelserver_serving.weights.retry import with_retries

MEDIA_TYPE_PREFIX = "application/vnd.docker.ai."
_ARCHIVES = ("vllm.config.tar", "dir.tar")
_MAX_ARCHIVE_BYTES = 96 * 2**20

Layer = tuple[str, str | None, RemoteFile]
"""A media type, the name that an annotation gives, and the blob."""


def name_layers(layers: Sequence[Layer]) -> dict[str, RemoteFile]:
    """Return the model's files by name. Layers of other kinds, such as the licence, keep a name if they have one."""

    def of_kind(kind: str) -> list[tuple[str | None, RemoteFile]]:
        return [(name, blob) for media_type, name, blob in layers if media_type == MEDIA_TYPE_PREFIX + kind]

    files = {name: blob for media_type, name, blob in layers if name and not media_type.endswith(_ARCHIVES)}
    for kind, suffix in (("gguf.v3", "gguf"), ("safetensors", "safetensors")):
        parts = [blob for name, blob in of_kind(kind) if not name]
        for number, blob in enumerate(parts, start=1):
            numbering = f"-{number:05}-of-{len(parts):05}" if len(parts) > 1 else ""
            files[f"model{numbering}.{suffix}"] = blob
    models = sorted(name for name in files if name.endswith(".gguf") and "mmproj" not in name.lower())
    for name, blob in of_kind("mmproj"):
        if not name:
            files["mmproj.gguf"] = blob
    for kind in _ARCHIVES:
        for _, blob in of_kind(kind):
            files |= _unpack(blob)
    for _, blob in of_kind("chat.template.jinja"):
        files[models[0] + TEMPLATE_SUFFIX if models else "chat_template.jinja"] = blob
    return files


def _unpack(archive: RemoteFile) -> dict[str, RemoteFile]:
    """Read an archive of configs and tokenizer files into memory."""
    if (archive.size or 0) > _MAX_ARCHIVE_BYTES:
        raise ModelServerError("NotAModel", f"{archive.address} is too large for an archive of configs.")

    def attempt() -> bytes:
        with http.open_stream(archive.address) as stream:
            return stream.read(archive.size or 0)

    packed = with_retries(archive.address, attempt)
    if hashlib.sha256(packed).hexdigest() != archive.sha256:
        raise ModelServerError(
            "DigestMismatch", f"{archive.address} does not have its digest: the registry is damaged."
        )
    files = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as tar:
            for member in tar:
                if member.isfile() and not member.issparse():
                    content = packed[member.offset_data : member.offset_data + member.size]
                    files[posixpath.normpath(member.name)] = RemoteFile(archive.address, len(content), content=content)
    except tarfile.TarError:
        raise ModelServerError("NotAModel", f"{archive.address} is not the tar that its media type says.") from None
    return files
