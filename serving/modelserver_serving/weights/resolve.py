"""Pins a model's revision and measures the model, from its file listing and headers alone."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

import psutil

from modelserver_core.sizing.resolution import Architecture, ImageEncoder, Resolution
from modelserver_core.spec.resource import Backend, Spec
from modelserver_core.spec.status import ModelServerError, Resolved
from modelserver_serving.weights import architecture, image_encoder
from modelserver_serving.weights.errors import explaining_storage, reject_malformed
from modelserver_serving.weights.headers import Header
from modelserver_serving.weights.preflight.verdict import examine
from modelserver_serving.weights.selection import Selection
from modelserver_serving.weights.sources import open_source
from modelserver_serving.weights.sources.source import Source

log = logging.getLogger(__name__)

# Resolving writes nothing, so no storage error can be blamed on a cache folder.
_NO_CACHE_FOLDER = Path(os.devnull)


def resolve(spec: Spec, for_sidecar: bool = False) -> Resolution:
    """Find the model's revision, backend and dimensions without downloading its weights, and describe this node.

    Raises ModelServerError if the headers show that the model can serve no task.
    """
    with explaining_storage(_NO_CACHE_FOLDER), reject_malformed(spec.reference):
        source = open_source(spec, None)
        selection, sizes = source.list_files()
        verdict = examine(spec, source, selection, for_sidecar)
        selection = verdict.selection
        is_gguf = selection.action == "serve-gguf"
        weight_files = [name for name in selection.files if is_gguf or name.lower().endswith(".safetensors")]
        tensor_headers = [] if is_gguf else [source.read_header(name) for name in weight_files]
        largest_tensor = max((tensors["largest"] for tensors in tensor_headers), default=0)
        if selection.action == "convert":
            largest_tensor = max(largest_tensor, _stacked_expert_weights(verdict.header))
        dimensions = _read_architecture(source, selection, verdict.header)
        if verdict.own_task != "generate":
            dimensions = dimensions.model_copy(update={"generates": False})
        encoder = _read_image_encoder(source, selection, verdict.header, sizes)
        return Resolution(
            resolved=_resolved_status(selection, source.pin, reads_images=encoder is not None),
            architecture=dimensions,
            image_encoder=encoder,
            download_bytes=source.download_bytes(),
            file_bytes=sum(sizes[name] for name in weight_files),
            parameters=sum(tensors["parameters"] for tensors in tensor_headers),
            mxfp4_parameters=sum(tensors["mxfp4"] for tensors in tensor_headers),
            is_quantized=verdict.is_quantized,
            largest_tensor=largest_tensor,
            converts=selection.action == "convert",
            parts=len(weight_files) if is_gguf else 1,
            node_cores=psutil.cpu_count(logical=False) or 1,
            node_has_bfloat16=_cpu_has_bfloat16(),
            own_task=verdict.own_task,
            refused_tasks=verdict.refused_tasks,
        )


def _resolved_status(selection: Selection, pin: str | None, reads_images: bool) -> Resolved:
    backend: Backend = "transformers" if selection.action == "serve-safetensors" else "llama-cpp"
    if pin and ":" not in pin:  # A digest starts with "sha256:".
        return Resolved(backend=backend, commit=pin, reads_images=reads_images or None)
    return Resolved(backend=backend, digest=pin, reads_images=reads_images or None)


def _read_image_encoder(
    source: Source, selection: Selection, header: Header, sizes: Mapping[str, int]
) -> ImageEncoder | None:
    if selection.action != "serve-gguf":
        return image_encoder.find_in_repository(selection, header)
    if selection.projector is None:
        return None
    try:
        return image_encoder.from_gguf(source.read_header(selection.projector), sizes[selection.projector])
    except KeyError:  # A container image keeps no header that it could not read.
        cause = "it is not a GGUF file"
    except ModelServerError as error:
        if error.problem.reason != "NotAModel":
            raise
        cause = str(error)
    log.warning("The model will read only text, since %s is no image encoder: %s", selection.projector, cause)
    return None


def _read_architecture(source: Source, selection: Selection, header: Header) -> Architecture:
    if selection.action == "serve-gguf":
        return architecture.from_gguf(header)

    # The engine, too, knows a sentence-transformers model by its modules.json. The settings file is optional.
    sentence_config: Header | None = None
    if selection.path_of("modules.json") in selection.files:
        settings_file = selection.path_of("sentence_bert_config.json")
        sentence_config = source.read_header(settings_file) if settings_file in selection.files else {}
    return architecture.from_config(header, sentence_config, for_llama_cpp=selection.action == "convert")


def _stacked_expert_weights(config: Header) -> int:
    """Return the size of the tensors that the converter makes of a layer's experts, which are often stored apart."""
    text_config = config.get("text_config") or config

    def get(*synonyms: str) -> int:
        values = [text_config.get(name) for name in synonyms]
        return next((value for value in values if value and isinstance(value, int)), 0)

    experts = get("num_local_experts", "num_experts", "n_routed_experts")
    return experts * get("moe_intermediate_size", "intermediate_size") * get("hidden_size")


def _cpu_has_bfloat16() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and re.search(r"\b(avx512_|amx_)?bf16\b", cpuinfo.read_text("utf-8")) is not None
