"""Fetches a model from wherever its reference points."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from modelserver_core.reference import HubReference, PathReference, UrlReference
from modelserver_core.resource import Spec
from modelserver_core.status import Failure
from modelserver_serving.weights.cache import Cache, Weights, key_of
from modelserver_serving.weights.convert import convert
from modelserver_serving.weights.converter import RELEASE, converter_folder
from modelserver_serving.weights.download import Progress, RemoteFile, download, matches
from modelserver_serving.weights.selection import Selection, select

log = logging.getLogger(__name__)


def fetch(spec: Spec, cache: Cache, key: str, progress: Progress) -> Weights:
    """Download and convert as needed, and record the result in the cache under `key`."""
    reference, commit = spec.reference, None
    if isinstance(reference, PathReference):
        # Not recorded: the user may change these files at any time.
        return _prepare(spec, *_local(spec, reference), cache, progress)
    if isinstance(reference, HubReference):
        from modelserver_serving.weights.hub import list_repository

        endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        commit, remotes = list_repository(reference, endpoint)
        folder, selection = (
            cache.root / "hub" / reference.repo / commit,
            select(spec, remotes, reference.path),
        )
    else:
        folder, remotes = (
            cache.root / "url" / key_of(reference.url),
            {"model.gguf": RemoteFile(reference.url)},
        )
        selection = select(spec, remotes, "model.gguf")

    if digest := _wanted_digest(spec, selection):
        remotes[selection.files[0]] = replace(remotes[selection.files[0]], sha256=digest)
    for name in selection.files:
        with cache.lock(folder / name):
            download(remotes[name], folder / name, progress)
    weights = replace(_prepare(spec, folder, selection, cache, progress), commit=commit)
    cache.remember(key, weights, [weights.path] if weights.source else [folder / name for name in selection.files])
    return weights


def _local(spec: Spec, reference: PathReference) -> tuple[Path, Selection]:
    path = Path(reference.path).expanduser().absolute()
    if not path.exists():
        raise Failure("ModelNotFound", f"{path} does not exist. In a pod, a path must lie in spec.pod.volumeMounts.")
    if path.is_dir():
        folder, within, files = path, "", [*path.glob("*"), *path.glob("*/*")]
    else:
        folder, within, files = path.parent, path.name, [*path.parent.glob("*")]
    selection = select(spec, (str(file.relative_to(folder)) for file in files if file.is_file()), within)
    digest = _wanted_digest(spec, selection)
    if digest and not matches(RemoteFile("", sha256=digest), folder / selection.files[0]):
        raise Failure("DigestMismatch", f"{path} does not have the digest in spec.download.sha256.")
    return folder, selection


def _wanted_digest(spec: Spec, selection: Selection) -> str | None:
    if spec.download.sha256 and len(selection.files) > 1:
        raise Failure(
            "InvalidSpec",
            f"spec.download.sha256 checks one GGUF file, and this model has {len(selection.files)} files: "
            "remove it, and pin a commit with hf://org/repo@commit.",
        )
    return spec.download.sha256


def _prepare(spec: Spec, folder: Path, selection: Selection, cache: Cache, progress: Progress) -> Weights:
    if selection.action == "serve-gguf":
        return Weights("llama-cpp", _checked_gguf(spec, folder / selection.files[0]))
    source = folder / selection.folder
    if selection.action == "serve-safetensors":
        return Weights("transformers", source)

    files = [folder / name for name in selection.files]
    state = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    target = cache.root / "converted" / key_of(state, spec.wanted_quantization, RELEASE) / "model.gguf"
    if not _is_whole(target):
        with cache.lock(target):
            if not _is_whole(target):
                converter = converter_folder(cache, progress)
                log.info("Converting to GGUF (%s)", spec.wanted_quantization or "full precision")
                names = [str(file.relative_to(source)) for file in files]
                convert(source, names, spec.wanted_quantization, converter, target)
                target.with_name("size").write_text(str(target.stat().st_size), encoding="ascii")
    return Weights("llama-cpp", target, source)


def _is_whole(converted: Path) -> bool:
    size = converted.with_name("size")
    return converted.exists() and size.exists() and size.read_text("ascii") == str(converted.stat().st_size)


def _checked_gguf(spec: Spec, path: Path) -> Path:
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return path
    if isinstance(spec.reference, UrlReference):
        path.unlink()  # Probably a sign-in or error page, and the next try may get the real file.
    raise Failure(
        "NotAModel", f"{spec.reference} is not a GGUF file: spec.model must name the file itself, not a page."
    )
