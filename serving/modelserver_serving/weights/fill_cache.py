"""Handles a cache miss: downloads and converts what a spec needs, once for all who share the cache."""

import logging
import shutil
from functools import partial
from pathlib import Path

from modelserver_core.sizing.footprint import mebibytes
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights.cache import Cache, Weights, suffices
from modelserver_serving.weights.convert.child import PROJECTOR_PREFIX
from modelserver_serving.weights.convert.run import check_tokenizer, convert
from modelserver_serving.weights.convert.tool import RELEASE, converter_folder
from modelserver_serving.weights.errors import disk_full, reject_malformed
from modelserver_serving.weights.hashing import key_of, sha256_of
from modelserver_serving.weights.headers import Header, is_gguf_file, read_header
from modelserver_serving.weights.image_encoder import find_in_repository
from modelserver_serving.weights.preflight.repository import read_repository
from modelserver_serving.weights.preflight.verdict import examine, with_working_backend
from modelserver_serving.weights.progress import Progress
from modelserver_serving.weights.selection import Selection
from modelserver_serving.weights.sources import open_source
from modelserver_serving.weights.sources.remote_files import RemoteFiles
from modelserver_serving.weights.sources.source import Source
from modelserver_serving.weights.sources.tar_layers import TarLayers

log = logging.getLogger(__name__)

# How long a model must have been idle to be pruned when space is short. It is long enough for a pod's server to start
# and hold what its init container fetched.
_MIN_IDLE_SECONDS = 900
_STAT_BLOCK_BYTES = 512
# The check starts the converter once more, which takes about as long as a download of this size.
_MIN_BYTES_TO_CHECK_TOKENIZER = 2**30


def fill_cache(
    spec: Spec, cache: Cache, key: str, pin: str | None, progress: Progress, may_prune: bool, preflight: bool
) -> Weights:
    """Download the model, convert it if the spec needs that, and record the result under `key`."""
    source = open_source(spec, pin)
    folder = cache.root / source.folder
    with cache.lock(folder):
        if folder.is_relative_to(cache.root):
            # Another process may have filled the cache while this one waited for the lock.
            weights = cache.lookup(key)
            if weights and suffices(weights, spec):
                return weights

        make_room(cache, folder, source.download_bytes(), may_prune)
        # An image's layers have no index, so listing them would download them a second time.
        if preflight and not isinstance(source, TarLayers):
            _check_loadable(spec, source)
        if isinstance(source, RemoteFiles) and source.download_bytes() >= _MIN_BYTES_TO_CHECK_TOKENIZER:
            _check_tokenizer_converts(source, folder, cache, progress)
        selection, digests = source.fetch(folder, progress)
        if selection.action == "serve-safetensors":
            selection = _with_working_backend(spec, selection, folder)
        served = {folder / name: digest for name, digest in digests.items()}
        used_folders = [folder]

        if selection.action == "serve-gguf":
            gguf = folder / selection.files[0]
            _check_is_gguf(spec, gguf, cache)
            projector = folder / selection.projector if selection.projector else None
            weights = Weights("llama-cpp", gguf, None, projector, spec.images.enabled)
        elif selection.action == "serve-safetensors":
            weights = Weights("transformers", folder / selection.folder)
        else:
            convert_to = partial(_convert_once, folder, selection, digests, cache, progress, may_prune)
            served = {file: digest for file, digest in served.items() if file.suffix != ".safetensors"}
            gguf, served[gguf] = convert_to(spec.wanted_quantization)
            used_folders.append(gguf.parent)
            projector = None
            if spec.images.enabled and _can_convert_projector(folder, selection):
                try:
                    projector, served[projector] = convert_to(_projector_mode(spec))
                    used_folders.append(projector.parent)
                except ModelServerError as error:
                    if error.problem.reason == "DiskFull":
                        raise
                    log.warning("The model will read only text, since its image encoder did not convert: %s", error)
            weights = Weights("llama-cpp", gguf, folder / selection.folder, projector, spec.images.enabled)
        cache.write_record(key, weights, served, used_folders, model_name(spec))
    return weights


def model_name(spec: Spec) -> str:
    """Return what listings of the cache call the model."""
    return f"{spec.reference} {spec.wanted_quantization or ''}".rstrip()


def _check_loadable(spec: Spec, source: Source) -> None:
    with reject_malformed(spec.reference):
        selection, _ = source.list_files()
        verdict = examine(spec, source, selection, for_sidecar=spec.sidecar is not None)
    if problem := verdict.refused_tasks.get(spec.task):
        raise ModelServerError(problem.reason, problem.message)


def _check_tokenizer_converts(source: RemoteFiles, folder: Path, cache: Cache, progress: Progress) -> None:
    """Try the converter on the tokenizer before the weights are downloaded.

    It recognizes a tokenizer by what that makes of a sample text, which no header shows.
    """
    selection, _ = source.list_files()
    if selection.action != "convert":
        return
    log.info("Checking that llama.cpp can convert the tokenizer")
    names = [name.removeprefix(selection.path_of("")) for name in source.fetch_support_files(folder)]
    check_tokenizer(folder / selection.folder, names, converter_folder(cache, progress), folder / ".check")


def _with_working_backend(spec: Spec, selection: Selection, folder: Path) -> Selection:
    """Choose the backend from the downloaded files, as the resolve Job did from their source."""

    def read_file(name: str) -> Header:
        with (folder / name).open("rb") as file:
            return read_header(name, file)

    with reject_malformed(spec.reference):
        repository = read_repository(spec, selection, read_file, lists_all_files=True)
        return with_working_backend(spec, selection, repository, for_sidecar=spec.sidecar is not None)


def make_room(cache: Cache, folder: Path, download_bytes: int, may_prune: bool) -> None:
    """Make sure that the download fits, by pruning if that is allowed. Raises DiskFull otherwise."""

    def shortfall() -> int:
        already_downloaded = sum(file.stat().st_blocks * _STAT_BLOCK_BYTES for file in folder.rglob("*"))
        return download_bytes - already_downloaded - shutil.disk_usage(cache.root).free

    if not download_bytes:
        return
    if may_prune and shortfall() > 0:
        cache.prune(_MIN_IDLE_SECONDS)
    if shortfall() > 0:
        raise disk_full(f"The model's files need {mebibytes(shortfall())} more space than {cache.root.parent} has")


def _can_convert_projector(folder: Path, selection: Selection) -> bool:
    with (folder / selection.described_by).open("rb") as file:
        config = read_header(selection.described_by, file)
    return find_in_repository(selection, config) is not None


def _projector_mode(spec: Spec) -> str:
    """Our kernels make Q8_0 the fastest. An unquantized model was chosen for its precision."""
    is_quantized = spec.wanted_quantization not in (None, "F32", "F16", "BF16")
    return PROJECTOR_PREFIX + ("Q8_0" if is_quantized else "F16")


def _convert_once(
    folder: Path,
    selection: Selection,
    digests: dict[str, str],
    cache: Cache,
    progress: Progress,
    may_prune: bool,
    mode: str | None,
) -> tuple[Path, str]:
    """Convert the selected files to GGUF unless the cache has that conversion. Returns the file and its SHA-256.

    `mode` is the quantization, behind PROJECTOR_PREFIX if it is the image encoder that is wanted.
    """
    model_folder = folder / selection.folder
    files = [folder / name for name in selection.files]
    # Local files have no digests, so their sizes and modification times identify them.
    inputs = digests or [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    target = cache.root / "converted" / key_of(inputs, mode, RELEASE) / "model.gguf"
    digest_file = target.with_name("sha256")

    with cache.lock(target.parent):
        if target.exists() and digest_file.exists():
            digest = digest_file.read_text("ascii", "replace")
            if digest == sha256_of(target):
                return target, digest

        if may_prune:
            input_bytes = sum(file.stat().st_size for file in files)
            if shutil.disk_usage(cache.root).free < 2 * input_bytes:
                cache.prune(_MIN_IDLE_SECONDS)
        converter = converter_folder(cache, progress)
        names = [str(file.relative_to(model_folder)) for file in files]
        convert(model_folder, names, mode, converter, target, progress)
        digest = sha256_of(target)
        digest_file.write_text(digest, "ascii")
        return target, digest


def _check_is_gguf(spec: Spec, path: Path, cache: Cache) -> None:
    """Raise NotAModel, and delete the file if it was downloaded, unless it starts like a GGUF file."""
    if is_gguf_file(path):
        return
    if path.is_relative_to(cache.root):
        path.unlink()  # It is probably a sign-in or error page, and the next try may get the real file.
    raise ModelServerError(
        "NotAModel", f"{spec.reference} is not a GGUF file: spec.model must name the file itself, not a page."
    )
