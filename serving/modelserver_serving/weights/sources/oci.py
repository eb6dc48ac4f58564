"""Opens a model in an OCI registry: an artifact whose layers are the files, or a container image that holds them."""

import re
from typing import Any

from modelserver_core.spec.reference import ImageReference
from modelserver_core.spec.resource import Spec
from modelserver_serving.weights.download import RemoteFile
from modelserver_serving.weights.sources import docker_model
from modelserver_serving.weights.sources.oci_registry import Registry
from modelserver_serving.weights.sources.remote_files import RemoteFiles
from modelserver_serving.weights.sources.source import Source
from modelserver_serving.weights.sources.tar_layers import WEIGHT_SUFFIXES, TarLayers, find_model_folder

_OLLAMA_MODEL = "application/vnd.ollama.image.model"


def open_source(spec: Spec, reference: ImageReference, pin: str | None) -> Source:
    """Read the manifest. If weights are layers of their own, they are used; otherwise the tar layers are searched."""
    registry = Registry(reference)
    digest, manifest = registry.get_manifest(pin or reference.version)
    if "manifests" in manifest:
        # This is an index. Weights are the same on every platform, and attestations are listed under "unknown".
        images = [item for item in manifest["manifests"] if item.get("platform", {}).get("os") != "unknown"]
        _, manifest = registry.get_manifest(f"sha256:{_hex_digest(images[0])}")

    layers = []
    for layer in manifest["layers"]:
        blob = RemoteFile(registry.blob_address(layer["digest"]), int(layer["size"]), _hex_digest(layer))
        layers.append((layer["mediaType"], _file_name(layer), blob))
    files = {name: blob for _, name, blob in layers if name}
    if any(media_type.startswith(docker_model.MEDIA_TYPE_PREFIX) for media_type, _, _ in layers):
        files = docker_model.name_layers(layers)
    if any(name.lower().endswith(WEIGHT_SUFFIXES) for name in files):
        return RemoteFiles(spec, files, parent="oci", within=find_model_folder(files), pin=digest)
    return TarLayers(spec, [blob for _, name, blob in layers if not name], digest)


def _hex_digest(descriptor: dict[str, Any]) -> str:
    """Return a descriptor's digest as bare hex. Raises ValueError if it is not a SHA-256."""
    match = re.fullmatch(r"sha256:([0-9a-f]{64})", descriptor["digest"])
    if not match:
        raise ValueError("not a digest")
    return match[1]


def _file_name(layer: dict[str, Any]) -> str | None:
    """Return the name of the file that a layer is, or None if the layer is an archive or has no name."""
    annotations = layer.get("annotations", {})
    media_type = layer["mediaType"]
    # ORAS gives plain files a tar media type too, and marks real archives with this annotation.
    if "io.deis.oras.content.unpack" in annotations:
        return None
    if "cncf.model" in media_type and ".tar" in media_type:
        return None
    name: str | None = annotations.get("org.opencontainers.image.title") or annotations.get("org.cncf.model.filepath")
    if name:
        return name
    return "model.gguf" if media_type == _OLLAMA_MODEL else None
