"""Opens a safetensors model and sets it up for its task. A repository's own code is never run."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from modelserver_core.sizing import images, kv_cache
from modelserver_core.sizing.kv_cache import ResourceBudget
from modelserver_core.spec.resource import Spec, Task
from modelserver_core.spec.status import ModelServerError
from modelserver_core.task import detect_task
from modelserver_serving.runners.causal_reranker import CausalReranker
from modelserver_serving.runners.interface import Encoder, EncoderModel, Generator, Model, SpeechModel
from modelserver_serving.runners.recommended_sampling import recommended_sampling
from modelserver_serving.runners.rerank_prompt import find_rerank_prompt
from modelserver_serving.runners.sentence_model import list_file_names, read_json, read_sentence_model
from modelserver_serving.runners.torch import gpus
from modelserver_serving.runners.torch.adapters import load_adapter
from modelserver_serving.runners.torch.answer_logits import answer_logits
from modelserver_serving.runners.torch.encoder import TransformersEncoder
from modelserver_serving.runners.torch.load_projector import can_read_images, load_projector
from modelserver_serving.runners.torch.select_runner import select_runner, trained_context
from modelserver_serving.runners.torch.small_batch_linear import speed_up_linear_layers
from modelserver_serving.runners.torch.tokenizer import TransformersTokenizer
from modelserver_serving.weights import image_encoder

log = logging.getLogger(__name__)

_AUTO_CLASS_BY_TASK = {
    "generate": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "rerank": "AutoModelForSequenceClassification",
    "transcribe": "AutoModelForSpeechSeq2Seq",
}
_SAFE_LOADING: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_TRIAL_TEXT = "The quick brown fox jumps over the lazy dog, twice."
# Widened weights are kept twice: in float32, and packed in float16.
_WIDENED_WEIGHTS_FACTOR = 1.5


def load(
    spec: Spec,
    path: Path,
    source: Path | None,
    budget: ResourceBudget,
    kernels: object = None,
    projector_path: Path | None = None,
) -> Model:
    """Load the model in the folder `path`. Only llama.cpp needs `source`, `kernels` and `projector_path`."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(budget.threads)
    on_gpu = torch.cuda.is_available()
    if spec.resources.wants_gpu and not on_gpu:
        raise ModelServerError(
            "GpuUnavailable",
            "A GPU was asked for, but torch finds none: use the serving-cuda image, "
            "on a node with NVIDIA's driver 580 or later.",
        )
    config = _load_config(path)
    model_class = (config.architectures or [""])[0]
    task = spec.task
    if task == "auto":
        task = detect_task(spec.model, model_class, config.model_type, list_file_names(path))
    is_causal_reranker = task == "rerank" and model_class.endswith("ForCausalLM")
    reads_images = task == "generate" and spec.images.enabled and can_read_images(config)
    auto_class = _find_auto_class(config, "generate" if is_causal_reranker else task, reads_images)
    inner_tokenizer = _load_tokenizer(path)
    load_model = partial(_load_model, auto_class, path, config, task)
    if on_gpu:
        dtypes: list[str] = [spec.engine.dtype]
        if spec.engine.dtype == "auto":
            dtypes = gpus.dtypes_to_try(path, is_quantized=bool(_quantization(config)))
        load_onto_gpus = partial(gpus.load_onto_gpus, load_model)
        model = gpus.load_in_working_dtype(load_onto_gpus, dtypes, inner_tokenizer.encode(_TRIAL_TEXT))
    else:
        model = load_model(_choose_cpu_dtype(spec, config, path, budget))
    tokenizer = TransformersTokenizer(inner_tokenizer, model)
    device = torch.cuda.get_device_name() if on_gpu else "cpu"
    log.info("Computing in %s", str(model.dtype).removeprefix("torch."))

    if task == "generate":
        return _build_generator(spec, path, budget, config, model, tokenizer, device, reads_images)
    if task == "transcribe":
        from modelserver_serving.runners.torch.whisper import WhisperTranscriber  # Only it loads FFmpeg.

        extractor = transformers.WhisperFeatureExtractor.from_pretrained(path, **_SAFE_LOADING)
        return SpeechModel(WhisperTranscriber(model, tokenizer, extractor), tokenizer, device)
    sentence_model = read_sentence_model(path, spec)
    trained_length = min(trained_context(config), tokenizer.inner.model_max_length)
    max_length = max(trained_length, sentence_model.max_length or 0)
    context_length = kv_cache.encoder_context(spec, max_length, sentence_model.max_length)
    encoder: Encoder
    if is_causal_reranker:
        prompt = find_rerank_prompt(path, config.model_type, tokenizer)
        compute = partial(answer_logits, model, prompt.answer_tokens)
        encoder = CausalReranker(prompt, tokenizer, tokenizer.encode_plain, compute, context_length)
    else:
        pooling = (sentence_model.pooling or "mean") if task == "embed" else None
        encoder = TransformersEncoder(model, tokenizer, context_length, pooling, sentence_model.projections)
    return EncoderModel(encoder, tokenizer, device, task, sentence_model.normalizes)


def _build_generator(
    spec: Spec,
    path: Path,
    budget: ResourceBudget,
    config: Any,
    model: Any,
    tokenizer: TransformersTokenizer,
    device: str,
    reads_images: bool,
) -> Generator:
    """Size the KV cache to the memory that the weights leave, and pick a runner."""
    on_gpu = device != "cpu"
    hidden_size = model.get_input_embeddings().weight.shape[1]
    step_bytes = kv_cache.step_bytes(spec, "transformers", hidden_size, on_gpu)
    projector = load_projector(model, tokenizer.inner, path, _SAFE_LOADING) if reads_images else None
    encoder = image_encoder.from_config(read_json(path / "config.json")) if projector else None
    if on_gpu:
        encoding_bytes = images.encoding_bytes(spec, "transformers", encoder) if encoder else 0
        room = gpus.kv_cache_room(model, step_bytes + encoding_bytes)
    else:
        step_bytes += images.buffer_bytes(spec, "transformers", encoder, gpu=False) if encoder else 0
        is_widened = model.dtype == torch.float32 and _can_widen(config, path, budget)
        speed_up_linear_layers(model, is_widened)
        weight_bytes = model.get_memory_footprint()
        if is_widened:
            weight_bytes = int(weight_bytes * _WIDENED_WEIGHTS_FACTOR)
        room = kv_cache.host_room(budget, weight_bytes + step_bytes + kv_cache.PROCESS_BYTES["transformers"])
    trial_tokens = tokenizer.encode(_TRIAL_TEXT, True)
    runner = select_runner(model, trial_tokens, lambda needs: kv_cache.fit(spec, needs, room, on_gpu), projector)
    sampling = recommended_sampling(model.generation_config.to_dict())
    return Generator(
        runner, tokenizer, device, sampling=sampling, projector=projector, load_adapter=partial(load_adapter, model)
    )


def _load_config(path: Path) -> Any:
    """Read the model's config, and refuse a model that would run foreign code or open a pickle."""
    settings = read_json(path / "config.json")
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        why = "needs its repository's own code, which is never run" if "auto_map" in settings else "is unknown"
        raise ModelServerError("UnsupportedArchitecture", f"The model type {settings.get('model_type')} {why}.")
    config = transformers.AutoConfig.from_pretrained(path, **_SAFE_LOADING)
    _drop_unsafe_settings(config)
    if quantization := _quantization(config):
        # On a GPU, computing on the packed weights would take kernels from the Hub.
        quantization["dequantize"] = True
    for index in path.glob("*.safetensors.index.json"):
        if not all(str(name).endswith(".safetensors") for name in read_json(index)["weight_map"].values()):
            raise ModelServerError(
                "NotAModel", f"{index.name} lists files that are not safetensors, which are never opened."
            )
    return config


def _drop_unsafe_settings(config: Any) -> None:
    """Remove the settings by which a repository could name a kernel to fetch, or a pickle to open."""
    config._attn_implementation = config._experts_implementation = None
    vars(config).pop("transformers_weights", None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _drop_unsafe_settings(part)


def _load_tokenizer(path: Path) -> Any:
    try:
        # With mistral-common installed, transformers would return a tokenizer of another kind.
        return transformers.AutoTokenizer.from_pretrained(path, mistral_format=False, **_SAFE_LOADING)
    except (ImportError, ValueError) as error:
        raise ModelServerError(
            "UnsupportedTokenizer",
            "transformers cannot read the model's tokenizer, so name a repository that has a tokenizer.json, "
            f"or a GGUF file: {error}",
        ) from None


def _find_auto_class(config: Any, task: Task, reads_images: bool) -> Any:
    auto_class = getattr(transformers, _AUTO_CLASS_BY_TASK[task])
    if reads_images or (task == "generate" and type(config) not in auto_class._model_mapping):
        # Some models, such as Mistral 3, have only a class that also takes images.
        auto_class = transformers.AutoModelForImageTextToText
    suits_task = config.model_type == "whisper" if task == "transcribe" else not config.is_encoder_decoder
    if type(config) not in auto_class._model_mapping or not suits_task:
        raise ModelServerError("UnsupportedTask", f"A {config.model_type} model cannot serve the task {task}.")
    return auto_class


def _load_model(auto_class: Any, path: Path, config: Any, task: Task, dtype: torch.dtype, **placement: Any) -> Any:
    options = _SAFE_LOADING | placement
    try:
        model, report = auto_class.from_pretrained(
            path, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    except ImportError as error:
        reason = "UnsupportedQuantization" if _quantization(config) else "UnsupportedArchitecture"
        raise ModelServerError(reason, f"This model needs a package that is not installed: {error}") from None
    # transformers would fill these with random numbers. An embedding model's pooler is never used.
    missing = sorted(key for key in report["missing_keys"] if task != "embed" or "pooler" not in key)
    if missing:
        raise ModelServerError(
            "NotAModel", f"The model lacks weights that the task {task} needs, such as {missing[0]}."
        )
    return model.eval()


def _choose_cpu_dtype(spec: Spec, config: Any, path: Path, budget: ResourceBudget) -> torch.dtype:
    if spec.engine.dtype != "auto":
        chosen: torch.dtype = getattr(torch, spec.engine.dtype)
        return chosen
    # Models trained in full precision, embedding models above all, lose accuracy in half.
    if not _has_half_weights(config) and not _quantization(config):
        return torch.float32
    capabilities = torch.cpu.get_capabilities()
    has_fast_bfloat16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    # Without those instructions, float32 prefills several times faster.
    if not has_fast_bfloat16 and _can_widen(config, path, budget):
        return torch.float32
    return torch.bfloat16


def _quantization(config: Any) -> Any:
    """Return the settings with which the weights were quantized, or None if they were not."""
    text_config = config.get_text_config()
    return getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)


def _has_half_weights(config: Any) -> bool:
    if _quantization(config):
        return False
    return (config.dtype or config.get_text_config().dtype) in (torch.bfloat16, torch.float16)


def _can_widen(config: Any, path: Path, budget: ResourceBudget) -> bool:
    """Whether the weights are stored in 16 bits, and there is the memory to compute with them in float32."""
    size = sum(file.stat().st_size for file in path.glob("model*.safetensors"))
    return _has_half_weights(config) and kv_cache.float32_memory(size) <= budget.memory
