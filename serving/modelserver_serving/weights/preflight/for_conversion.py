"""Finds what would keep llama.cpp from converting a repository, or from serving the result."""

import importlib.util

from modelserver_core.sizing.footprint import WRITTEN_DIRECTLY
from modelserver_core.spec.resource import Task
from modelserver_serving.weights.headers import Header
from modelserver_serving.weights.preflight import obstacle, tokenizer_files
from modelserver_serving.weights.preflight.for_transformers import PACKAGE_BY_METHOD
from modelserver_serving.weights.preflight.known import KNOWN
from modelserver_serving.weights.preflight.obstacle import USE_OTHER_WEIGHTS, Obstacle
from modelserver_serving.weights.preflight.repository import Repository

_METHODS_THAT_THE_CONVERTER_LACKS = {"mlx", *PACKAGE_BY_METHOD} - {"compressed-tensors", "gptq"}
# The converter brings its own vocabulary for classes with these words in their names.
_CLASSES_WITH_BUILT_IN_VOCABULARY = ("Mamba", "OpenELM")
_TYPES_CONVERTED_AS_BERT = ("bert", "roberta", "xlm-roberta")


def converter_knows(config: Header) -> bool:
    """Return whether the converter knows the model's class, or that of a part of it, such as its text model."""
    if any(name in KNOWN["convertible_classes"] for name in config.get("architectures") or ()):
        return True
    return any(converter_knows(part) for part in config.values() if isinstance(part, dict))


def find_obstacle(repository: Repository, quantization: str | None, task: Task) -> Obstacle | None:
    return converter_obstacle(repository, quantization) or _task_obstacle(repository, task)


def converter_obstacle(repository: Repository, quantization: str | None) -> Obstacle | None:
    """Return why no GGUF file would come out, whichever engine is to serve it."""
    method = repository.quantization_method
    if method in _METHODS_THAT_THE_CONVERTER_LACKS:
        return Obstacle("UnsupportedQuantization", f"llama.cpp cannot convert {method} weights", USE_OTHER_WEIGHTS)
    if method == "mxfp4" and quantization not in (None, *WRITTEN_DIRECTLY):
        cause = f"MXFP4 weights cannot be quantized again to {quantization}"
        return Obstacle("UnsupportedQuantization", cause, "set spec.quantization to Q8_0.")
    if repository.model_class and not converter_knows(repository.config):
        return Obstacle("UnsupportedArchitecture", f"llama.cpp cannot convert a {repository.model_class}")
    return _tokenizer_obstacle(repository)


def _tokenizer_obstacle(repository: Repository) -> Obstacle | None:
    if any(word in repository.model_class for word in _CLASSES_WITH_BUILT_IN_VOCABULARY):
        return None
    files = repository.vocabulary_files or []
    # Our images lack mistral-common: it needs an older numpy, and would take over transformers' tokenizers.
    if "tekken.json" in files and "tokenizer.json" not in files and importlib.util.find_spec("mistral_common") is None:
        cause = "The model's tokenizer is a tekken.json, which llama.cpp converts only with the mistral-common package"
        return Obstacle("UnsupportedTokenizer", cause, tokenizer_files.USE_A_TOKENIZER_JSON)
    return tokenizer_files.find_obstacle(repository)


def _task_obstacle(repository: Repository, task: Task) -> Obstacle | None:
    name = repository.model_type or repository.model_class
    if "transcribe" in (task, repository.own_task):
        return obstacle.NO_SPEECH_ON_LLAMA_CPP
    if repository.is_encoder_decoder and repository.model_class != "T5EncoderModel":
        return obstacle.encoder_decoder(name)
    if task == "generate":
        return obstacle.encoder_cannot_generate(name) if repository.is_bidirectional else None
    if repository.dense_folders:
        return obstacle.wrong_task("llama.cpp would leave out this model's dense layers after pooling")
    if task == "embed":
        return None
    if repository.model_class.endswith("ForCausalLM") and not repository.has_rerank_prompt:
        return obstacle.no_reranker(name)
    token_types = repository.config.get("type_vocab_size", 2)
    if repository.model_type in _TYPES_CONVERTED_AS_BERT and token_types > 1:
        return obstacle.BERT_RERANKER_ON_LLAMA_CPP
    return None
