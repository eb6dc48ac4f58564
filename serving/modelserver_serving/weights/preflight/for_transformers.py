"""Finds what would keep the transformers backend from serving a repository."""

import functools
import importlib.metadata
import importlib.util

from modelserver_core.spec.resource import Task
from modelserver_serving.weights.preflight import obstacle, tokenizer_files
from modelserver_serving.weights.preflight.known import KNOWN
from modelserver_serving.weights.preflight.obstacle import USE_OTHER_WEIGHTS, Obstacle
from modelserver_serving.weights.preflight.repository import Repository

# The package that transformers needs for each quantization method. Our images have none of them.
PACKAGE_BY_METHOD = {
    "aqlm": "aqlm",
    "auto-round": "auto_round",
    "awq": "gptqmodel",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed_tensors",
    "gptq": "gptqmodel",
    "hqq": "hqq",
    "quanto": "optimum",
    "quark": "quark",
    "torchao": "torchao",
}


def find_obstacle(repository: Repository, task: Task) -> Obstacle | None:
    return (
        _quantization_obstacle(repository)
        or architecture_obstacle(repository)
        or task_obstacle(repository, task)
        or tokenizer_files.find_obstacle(repository)
    )


def architecture_obstacle(repository: Repository) -> Obstacle | None:
    model_type = repository.model_type
    if model_type is None or model_type in KNOWN["transformers_model_types"] or not _has_listed_version():
        return None
    why = "needs its repository's own code, which is never run" if "auto_map" in repository.config else "is unknown"
    return Obstacle("UnsupportedArchitecture", f"The model type {model_type} {why}")


def task_obstacle(repository: Repository, task: Task) -> Obstacle | None:
    model_type = repository.model_type
    if model_type is None or model_type not in KNOWN["transformers_model_types"]:
        return None
    if repository.own_task == "transcribe":
        return None if task == "transcribe" else obstacle.wrong_task(f"A Whisper model cannot serve the task {task}")
    if task == "transcribe":
        return obstacle.wrong_task(f"This {model_type} model cannot transcribe, as only Whisper models do")
    if repository.is_encoder_decoder:
        return obstacle.encoder_decoder(model_type)
    if task == "generate" and repository.is_bidirectional:
        return obstacle.encoder_cannot_generate(model_type)
    if task == "rerank" and repository.model_class.endswith("ForCausalLM"):
        return None if repository.has_rerank_prompt else obstacle.no_reranker(model_type)
    if task == "embed":
        for folder in repository.dense_folders:
            if f"{folder}/model.safetensors" not in repository.file_names:
                cause = f"The weights in {folder} are pickled, and pickles are never loaded"
                return Obstacle("NotAModel", cause, "name a copy of this model in safetensors in spec.model.")
    if not _has_listed_version():
        return None
    if model_type in KNOWN["types_without_text"]:
        return obstacle.wrong_task(f"{model_type} is a model for images, sound or other input than text")
    if model_type not in KNOWN[f"types_that_{task}"]:
        return obstacle.wrong_task(f"On transformers, a {model_type} model cannot serve the task {task}")
    return None


def _quantization_obstacle(repository: Repository) -> Obstacle | None:
    method = repository.quantization_method
    package = PACKAGE_BY_METHOD.get(method or "")
    if method == "mlx" or (package and importlib.util.find_spec(package) is None):
        cause = f"The transformers backend cannot load {method} weights"
        return Obstacle("UnsupportedQuantization", cause, USE_OTHER_WEIGHTS)
    return None


@functools.cache
def _has_listed_version() -> bool:
    """Whether the lists hold for the installed transformers. Another version may know more."""
    installed = importlib.metadata.distributions(name="transformers")
    return all(distribution.version == KNOWN["transformers_version"] for distribution in installed)
