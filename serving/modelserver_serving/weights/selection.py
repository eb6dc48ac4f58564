"""Chooses which of a repository's files a spec needs."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from modelserver_core.names import TEMPLATE_SUFFIX
from modelserver_core.sizing.footprint import BITS_PER_WEIGHT
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError

# The numbering in the name of a split GGUF file's part.
_PART_NUMBER = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)")
# A GGUF file that holds an image encoder or an importance matrix. A model that was quantized with such a matrix may
# have "imatrix" in its name too, but then the name also gives the quantization.
_AUXILIARY_GGUF = re.compile(r"mmproj|^(?!.*q\d[-_]).*imatrix[.]")
# A draft head for speculative decoding. In capitals, the same words mark a whole model that includes its head.
_DRAFT_HEAD = re.compile(r"(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$")
# Further into a name, they may mean either.
_POSSIBLE_DRAFT_HEAD = re.compile(r"[-_.](mtp|eagle3|dflash|dspark)-[^/]*$")
# What llama.cpp takes from a repository when no quantization is named.
_DEFAULT_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
# The configs and tokenizer files that go with safetensors. They are data only: never Python and never a pickle.
# Numbered folders hold sentence-transformers modules.
_SUPPORT_FILE = re.compile(r"[^/]+\.(json|txt|model|jinja|tiktoken)|\d+_\w+/(config\.json|model\.safetensors)")

# The quantization at the end of a GGUF file's name.
_QUANTIZATION_SUFFIX = re.compile(r"([-_.](ud-)?([it]?q\d\w*|b?f16|f32|mxfp4\w*))?(-of-\d+)?\.gguf$")
PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"

_GgufModels = dict[str, list[str]]
"""The paths of each GGUF model's parts, by the model's name."""


@dataclass(frozen=True)
class Selection:
    """The files to fetch, and what to do with them."""

    action: Literal["serve-gguf", "serve-safetensors", "convert"]
    files: list[str]
    """For `serve-gguf`, the file to open comes first."""
    folder: str = ""
    """The folder that holds the safetensors, within the repository."""
    projector: str | None = None
    """The GGUF file with the model's image encoder."""
    template: str | None = None
    """A chat template that takes the place of the GGUF file's own."""

    @property
    def all_files(self) -> list[str]:
        return [*self.files, *filter(None, [self.projector, self.template])]

    @property
    def described_by(self) -> str:
        """The file whose header gives the model's architecture."""
        return self.files[0] if self.action == "serve-gguf" else self.path_of("config.json")

    def path_of(self, name: str) -> str:
        """Return the path of a file that lies beside the safetensors."""
        return posixpath.join(self.folder, name)


class AdapterSpec(Spec):
    """A spec whose `model` is a LoRA adapter, so that every source can open one as it does a model."""


def select(spec: Spec, paths: Iterable[str], within: str = "") -> Selection:
    """Choose the spec's files from `paths`. `within` is the file or folder among them that the reference names."""
    paths = sorted(paths)
    if within.lower().endswith(".gguf"):
        selection = _select_named_gguf(spec, paths, within)
    else:
        folder = within.rpartition("/")[0] if within in paths else within
        select_from = _select_adapter if isinstance(spec, AdapterSpec) else _select_from_folder
        selection = select_from(spec, paths, folder)
    if spec.download.sha256 and len(selection.files) > 1:
        raise ModelServerError(
            "InvalidSpec",
            f"spec.download.sha256 checks one GGUF file, and this model has {len(selection.files)} files: remove it.",
        )
    if selection.action == "serve-gguf" and (template := selection.files[0] + TEMPLATE_SUFFIX) in paths:
        selection = replace(selection, template=template)
    if selection.action == "serve-gguf" and spec.images.enabled:
        return replace(selection, projector=_find_projector(paths, selection.files[0]))
    return selection


def _select_adapter(spec: Spec, paths: list[str], folder: str) -> Selection:
    """Choose a folder's PEFT files or else its one GGUF file. A tag, as in `org/repo:F16`, asks for GGUF."""
    peft_files = [posixpath.join(folder, name) for name in (PEFT_CONFIG, PEFT_WEIGHTS)]
    if set(peft_files) <= set(paths) and not spec.wanted_quantization:
        return Selection("serve-safetensors", peft_files, folder)
    ggufs = _gguf_models([path for path in paths if posixpath.dirname(path) == folder])
    matching = _with_quantization(ggufs, spec.wanted_quantization) if spec.wanted_quantization else ggufs
    if len(matching) == 1:
        [parts] = matching.values()
        return Selection("serve-gguf", parts)
    if ggufs:
        message = f"{spec.reference} does not name one GGUF file: add a file's name.{_describe_choices(ggufs)}"
        raise ModelServerError("AmbiguousModel", message)
    if posixpath.join(folder, "adapter_model.bin") in paths:
        raise ModelServerError(
            "NotAnAdapter",
            f"{spec.reference} is pickled (adapter_model.bin), and loading that can run code: save it as safetensors.",
        )
    message = f"{spec.reference} has neither a GGUF file nor {PEFT_CONFIG} with {PEFT_WEIGHTS}."
    raise ModelServerError("NotAnAdapter", message)


def _find_projector(paths: list[str], model_path: str) -> str | None:
    """Return the GGUF file with this model's image encoder, from beside the model or from a folder above it."""
    candidates = []
    for path in paths:
        is_projector = path.lower().endswith(".gguf") and "mmproj" in posixpath.basename(path).lower()
        if is_projector and path != model_path and posixpath.dirname(path) in _folders_above(model_path):
            candidates.append(path)
    if len({_stem(name) for name in _gguf_models(paths)}) > 1:
        # Another model's projector could load, and give wrong answers.
        candidates = [
            path for path in candidates if _stem(path).replace("mmproj", "").strip("-_.") == _stem(model_path)
        ]
    # Our kernels make Q8_0 the fastest. An unquantized model was chosen for its precision.
    is_quantized = re.search(r"[-_.]i?q\d", model_path, re.IGNORECASE)
    for precision in ("Q8_0", "F16", "BF16") if is_quantized else ("F16", "BF16", "F32"):
        for path in candidates:
            if re.search(rf"[-_.]{precision}[-_.]", path, re.IGNORECASE):
                return path
    return candidates[0] if candidates else None


def _folders_above(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts))]


def _stem(path: str) -> str:
    """Return a GGUF file's name in lower case, without its quantization and its part's number."""
    return _QUANTIZATION_SUFFIX.sub("", posixpath.basename(_model_name(path)).lower())


def _select_named_gguf(spec: Spec, paths: list[str], named_path: str) -> Selection:
    parts = [path for path in paths if _model_name(path) == _model_name(named_path)]
    if not parts:
        choices = _describe_choices(_gguf_models(paths))
        raise ModelServerError("ModelNotFound", f"{spec.reference} does not exist.{choices}")
    return gguf_selection(spec, parts)


def _select_from_folder(spec: Spec, paths: list[str], folder: str) -> Selection:
    """Choose between serving a folder's safetensors, converting them, and serving one of its GGUF models."""
    prefix = f"{folder}/" if folder else ""
    paths = [path for path in paths if path.startswith(prefix)]
    names = [path.removeprefix(prefix) for path in paths]
    safetensors_files = [prefix + name for name in _safetensors_files(names)]
    if safetensors_files and spec.known_backend != "llama-cpp":
        return Selection("serve-safetensors", safetensors_files, folder)

    quantization = spec.wanted_quantization
    ggufs = _gguf_models(paths)
    if quantization:
        matching = _passing_over(_POSSIBLE_DRAFT_HEAD, _with_quantization(ggufs, quantization))
    else:
        matching = _with_default_quantization(_passing_over(_POSSIBLE_DRAFT_HEAD, ggufs))
    has_wanted_gguf = quantization and matching
    if safetensors_files and not has_wanted_gguf:
        if quantization and quantization not in BITS_PER_WEIGHT:
            raise ModelServerError(
                "UnknownQuantization", f"Cannot convert to {quantization}: choose one of {', '.join(BITS_PER_WEIGHT)}."
            )
        return Selection("convert", safetensors_files, folder)
    if len(matching) == 1:
        [parts] = matching.values()
        return gguf_selection(spec, parts)

    hint = "set spec.quantization, or add a file's name to spec.model."
    if matching:
        message = f"{spec.reference} has several GGUF files: {hint}{_describe_choices(matching)}"
        raise ModelServerError("AmbiguousModel", message)
    if ggufs:
        message = f"{spec.reference} has no {quantization} file: {hint}{_describe_choices(ggufs)}"
        raise ModelServerError("UnknownQuantization", message)
    raise ModelServerError(
        "NotAModel",
        f"{spec.reference} has neither a GGUF file nor safetensors with a config.json. "
        "Pickled weights (.bin, .pt) are never loaded, since loading them can run code.",
    )


def gguf_selection(spec: Spec, parts: list[str]) -> Selection:
    """Select a GGUF model, after checking that the backend can serve it and that no part is missing."""
    if spec.backend == "transformers":
        raise ModelServerError(
            "NotAModel", f"{spec.reference} is GGUF, which needs the llama-cpp backend: remove spec.backend."
        )
    if numbering := _PART_NUMBER.search(parts[0]):
        count = int(numbering["count"])
        if len(parts) != count:
            message = f"{spec.reference} has {len(parts)} of the {count} parts of {parts[0]}: add the others."
            raise ModelServerError("ModelNotFound", message)
    return Selection("serve-gguf", parts)


def _model_name(path: str) -> str:
    """Return the path without its part's number, so that all parts of a split file share one name."""
    return _PART_NUMBER.sub(r"-of-\g<count>", path)


def _gguf_models(paths: list[str]) -> _GgufModels:
    """Group GGUF files into models. Where a model exists both whole and split, only the whole file counts."""
    models: _GgufModels = {}
    known_paths = set(paths)
    for path in paths:
        file_name = path.rpartition("/")[2].lower()
        if not file_name.endswith(".gguf") or _AUXILIARY_GGUF.search(file_name):
            continue
        if _PART_NUMBER.search(path) and _PART_NUMBER.sub("", path) in known_paths:
            continue
        models.setdefault(_model_name(path), []).append(path)
    return _passing_over(_DRAFT_HEAD, models)


def _passing_over(pattern: re.Pattern[str], ggufs: _GgufModels) -> _GgufModels:
    """Leave out the models whose names match, unless they all do."""
    return {name: parts for name, parts in ggufs.items() if not pattern.search(name)} or ggufs


def _with_quantization(ggufs: _GgufModels, quantization: str) -> _GgufModels:
    """Return the models whose paths have this tag, leaving out near-namesakes if there is an exact match."""
    tag = re.escape(quantization)
    # Unsloth's UD-Q4_K_M is another quantization than Q4_K_M.
    exact = _matching(ggufs, rf"(^|[-_./])(?<!UD-){tag}(-of-\d+)?[.]gguf$")
    return exact or _matching(ggufs, rf"(^|[-_./]){tag}[-./]")


def _with_default_quantization(ggufs: _GgufModels) -> _GgufModels:
    for quantization in _DEFAULT_QUANTIZATIONS:
        if matching := _with_quantization(ggufs, quantization):
            return matching
    return ggufs


def _matching(ggufs: _GgufModels, pattern: str) -> _GgufModels:
    return {name: parts for name, parts in ggufs.items() if re.search(pattern, name, re.IGNORECASE)}


def _safetensors_files(names: list[str]) -> list[str]:
    """Return a folder's safetensors and their support files, or nothing if the folder holds no such model."""
    tensors = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if not tensors or "config.json" not in names:
        return []
    # Some repositories hold the same weights a second time, in their maker's own format.
    tensors = [name for name in tensors if name.startswith("model")] or tensors
    return [name for name in names if _SUPPORT_FILE.fullmatch(name)] + tensors


def _describe_choices(ggufs: _GgufModels) -> str:
    if not ggufs:
        return ""
    return " Its GGUF files: " + ", ".join(parts[0] for parts in ggufs.values())
