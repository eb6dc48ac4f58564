"""Loads the ModelServers that a command's argument names: a file, standard input, or a model reference."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from modelserver_cli import ollama_store
from modelserver_core import names
from modelserver_core.protocol.ollama import DEFAULT_TAG
from modelserver_core.spec.manifest import MAX_MANIFEST_BYTES, describe, parse_manifest, parse_manifests
from modelserver_core.spec.reference import (
    REFERENCE_FORMS,
    REFERENCE_PATTERN,
    HubReference,
    ImageReference,
    parse_reference,
)
from modelserver_core.spec.resource import ModelServer
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights.headers import is_gguf_file

_STANDARD_INPUT = Path("-")
_MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")
# With the prefix `model-`, this makes the 63 characters that a Service's name may have.
_MAX_DERIVED_NAME_LENGTH = 57


def read_manifest(file: Path) -> ModelServer:
    """Return the only ModelServer in `file`."""
    return parse_manifest(_read(file), _display_name(file))


def load_resources(
    source: str, name: str | None = None, spec_fields: Mapping[str, object] | None = None
) -> list[ModelServer]:
    """Return the ModelServers in a manifest, or a new one for a model reference.

    `name` and `spec_fields` come from options, which only a model reference may have. Fields that are None are unset.
    """
    set_fields = _without_unset(spec_fields)
    model = _as_model_reference(source)
    if model is not None:
        return [_new_resource(name or _derive_name(model), {"model": model, **set_fields})]

    if not _looks_like_a_file(source):
        raise ModelServerError(
            "InvalidSpec",
            f"{source} is neither a manifest nor a model. `run`, `pull` and `plan` take the name of a model that "
            f"Ollama has downloaded to this machine. Any other model {REFERENCE_FORMS}.",
        )
    if name or set_fields:
        setting = next(iter(set_fields), "the name")
        raise ModelServerError("InvalidSpec", f"{source} is a manifest, so set {setting} there.")
    file = Path(source)
    return parse_manifests(_read(file), _display_name(file))


def load_for_this_machine(source: str, spec_fields: Mapping[str, object] | None = None) -> list[ModelServer]:
    """Like `load_resources`, but it also finds Ollama's models, and paths beside the manifest."""
    if not _looks_like_a_file(source) and (spec := ollama_store.find_spec(source)):
        name = _as_name(source.removesuffix(DEFAULT_TAG).rpartition("/")[2])
        return [_new_resource(name, spec | _without_unset(spec_fields))]
    return [_with_found_paths(resource, Path(source).parent) for resource in load_resources(source, None, spec_fields)]


def is_manifest_file(source: str) -> bool:
    """Tell whether an argument names a file that can be read again, which a pipe cannot."""
    return os.path.isfile(source) and _as_model_reference(source) is None


def _with_found_paths(resource: ModelServer, manifest_folder: Path) -> ModelServer:
    """Look for a relative path in the working folder, and then in the manifest's.

    It becomes absolute, because the cache knows a model by this text, and other projects may have the same.
    """

    def found(model: str) -> str:
        path = model.strip()
        if not path.startswith(("./", "../")):
            return model
        return str((Path(path) if os.path.exists(path) else manifest_folder / path).absolute())

    manifest = resource.as_given()
    for part in (manifest["spec"], *manifest["spec"].get("adapters", ())):
        part["model"] = found(part["model"])
    return ModelServer.model_validate(manifest)


def _without_unset(spec_fields: Mapping[str, object] | None) -> dict[str, object]:
    return {field: value for field, value in (spec_fields or {}).items() if value is not None}


def _looks_like_a_file(source: str) -> bool:
    return Path(source) == _STANDARD_INPUT or os.path.exists(source) or source.lower().endswith(_MANIFEST_SUFFIXES)


def _new_resource(name: str, spec: dict[str, object]) -> ModelServer:
    manifest = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}, "spec": spec}
    try:
        return ModelServer.model_validate(manifest)
    except ValidationError as error:
        raise ModelServerError("InvalidSpec", describe(error)) from None


def _as_model_reference(source: str) -> str | None:
    """Return the value for `spec.model` if `source` names a model, and None if it names a manifest.

    `org/repo` could also be a path. It is taken as one if it exists on disk, or if it ends like a manifest's name.
    """
    path = Path(source)
    with contextlib.suppress(OSError):  # A URL may be too long for a path.
        if path.exists():
            holds_weights = path.is_dir() or path.suffix.lower() == ".gguf" or is_gguf_file(path)
            return str(path.absolute()) if holds_weights else None
    if "://" in source:
        return source
    if source.lower().endswith(_MANIFEST_SUFFIXES):
        return None
    return source if re.fullmatch(REFERENCE_PATTERN, source) else None


def _derive_name(model: str) -> str:
    """Derive a name from a model reference that is valid for a Service too."""
    return _as_name(_last_component(model).lower().removesuffix(".gguf"))


def _as_name(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", text.lower())[:_MAX_DERIVED_NAME_LENGTH].strip("-")
    if name[:1].isalpha():
        return name
    return f"model-{name}" if name else "model"


def _last_component(model: str) -> str:
    """Return the name of the repository, file or folder that a model reference points to."""
    try:
        reference = parse_reference(model)
        if isinstance(reference, HubReference):
            path = reference.repo
        elif isinstance(reference, ImageReference):
            path = reference.repository
        else:
            path = reference.path
    except ValueError:
        return ""  # Validating the spec will report this, with a better message.
    return PurePosixPath(path).name


def _read(file: Path) -> bytes:
    # One byte over the limit is enough for the parser to reject an oversized file.
    size = MAX_MANIFEST_BYTES + 1
    try:
        if file == _STANDARD_INPUT:
            return sys.stdin.buffer.read(size)
        with file.open("rb") as stream:
            return stream.read(size)
    except OSError as error:
        raise ModelServerError("InvalidSpec", f"Cannot read {file}: {error.strerror}.") from None


def _display_name(file: Path) -> str:
    return "standard input" if file == _STANDARD_INPUT else str(file)
