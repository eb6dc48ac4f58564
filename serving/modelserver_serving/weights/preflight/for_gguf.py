"""Finds what would keep llama.cpp from serving a GGUF file."""

from typing import Any

from modelserver_core.spec.resource import Task
from modelserver_core.task import is_causal_reranker
from modelserver_serving.weights.headers import Header
from modelserver_serving.weights.preflight import obstacle
from modelserver_serving.weights.preflight.known import KNOWN
from modelserver_serving.weights.preflight.obstacle import USE_A_SIDECAR, Obstacle

_PART_BY_ARCHITECTURE = {
    "clip": "an image projector",
    "dflash": "a draft head",
    "eagle3": "a draft head",
    "gemma4-assistant": "a draft head",
}
# llama.cpp ignores the pre-tokenizer of all other kinds.
_TOKENIZERS_WITH_A_PRE_TOKENIZER = ("gpt2", "hybriddna", "whitespace")
_NO_TOKENIZER = ("no_vocab", "none")
_RANK_POOLING = 4
_USE_SAFETENSORS = "name this model's safetensors in spec.model, to serve them with the transformers backend."


def own_task(reference: str, header: Header) -> Task:
    """Return the task that `task: auto` stands for."""
    pooling = _get(header, "pooling_type")
    if pooling == _RANK_POOLING or _get(header, "classifier.output_labels"):
        return "rerank"
    if pooling or _is_bidirectional(header):
        return "embed"
    return "rerank" if is_causal_reranker(reference, header["general.architecture"], ()) else "generate"


def find_obstacle(header: Header, task: Task) -> Obstacle | None:
    architecture = header["general.architecture"]
    if part := _PART_BY_ARCHITECTURE.get(architecture):
        return Obstacle("NotAModel", f"This GGUF file is {part}", "name the model's own file.")
    if architecture not in KNOWN["gguf_architectures"]:
        cause = f"llama.cpp does not know the architecture {architecture}"
        return Obstacle("UnsupportedArchitecture", cause, USE_A_SIDECAR)
    return _tokenizer_obstacle(header) or _task_obstacle(header, task)


def _tokenizer_obstacle(header: Header) -> Obstacle | None:
    kind = header.get("tokenizer.ggml.model")
    pre_tokenizer = header.get("tokenizer.ggml.pre")
    if kind in _NO_TOKENIZER:
        cause = "This GGUF file has no tokenizer"
    elif kind is not None and kind not in KNOWN["gguf_tokenizers"]:
        cause = f"llama.cpp does not know the tokenizer {kind}"
    elif kind in _TOKENIZERS_WITH_A_PRE_TOKENIZER and pre_tokenizer and pre_tokenizer not in KNOWN["pre_tokenizers"]:
        cause = f"llama.cpp does not know the pre-tokenizer {pre_tokenizer}"
    else:
        return None
    return Obstacle("UnsupportedTokenizer", cause, _USE_SAFETENSORS)


def _task_obstacle(header: Header, task: Task) -> Obstacle | None:
    architecture = header["general.architecture"]
    if task == "transcribe":
        return obstacle.NO_SPEECH_ON_LLAMA_CPP
    if architecture == "t5":
        return obstacle.encoder_decoder(architecture)
    if task == "generate" and _is_bidirectional(header):
        return obstacle.encoder_cannot_generate(architecture)
    if task != "rerank":
        return None
    if architecture == "bert" and header.get("tokenizer.ggml.token_type_count", 1) > 1:
        return obstacle.BERT_RERANKER_ON_LLAMA_CPP._replace(remedy=_USE_SAFETENSORS)
    if not _is_bidirectional(header) and architecture != "qwen3":
        cause = f"A GGUF file does not say how a {architecture} model judges documents"
        return obstacle.wrong_task(cause, "name a reranker's safetensors in spec.model.")
    return None


def _is_bidirectional(header: Header) -> bool:
    return not _get(header, "attention.causal", True) or header["general.architecture"] == "t5encoder"


def _get(header: Header, name: str, default: Any = None) -> Any:
    return header.get(f"{header['general.architecture']}.{name}", default)
