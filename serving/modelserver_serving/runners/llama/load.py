"""Opens a GGUF model and sets it up for its task."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import llama_cpp

from modelserver_core.names import TEMPLATE_SUFFIX
from modelserver_core.sizing import images, kv_cache, windowed_cache
from modelserver_core.sizing.kv_cache import MemoryNeeds, ResourceBudget
from modelserver_core.sizing.windowed_cache import SlidingWindow
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_kernels import Kernels
from modelserver_serving.runners.interface import Generator, Model
from modelserver_serving.runners.llama import library, load_errors, plugin, shards
from modelserver_serving.runners.llama.library import Context, Handle
from modelserver_serving.runners.llama.load_encoder import build_encoder_model, detect_task, is_bidirectional
from modelserver_serving.runners.llama.runner import LlamaRunner
from modelserver_serving.runners.llama.tokenizer import LlamaTokenizer
from modelserver_serving.runners.recommended_sampling import RecommendedSampling, recommended_sampling
from modelserver_serving.runners.shard_layout import ShardLayout

if TYPE_CHECKING:  # Only a model with images loads libmtmd.
    from modelserver_serving.runners.llama.projector import LlamaProjector

log = logging.getLogger(__name__)

# ggml's numbers for its types.
_KV_CACHE_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8, "bf16": 30}
# The keys under `general.sampling` in a GGUF header, by their names in generation_config.json.
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_USABLE_GPU_SHARE = 0.9
# llama.cpp's own limit.
_MAX_LAYERS = 512


def load(
    spec: Spec,
    path: Path,
    source: Path | None,
    budget: ResourceBudget,
    kernels: Kernels | None = None,
    projector_path: Path | None = None,
) -> Model:
    """Load the GGUF file at `path`. `source` is the repository that it was converted from, if any."""
    params = llama_cpp.llama_model_default_params()
    # A sharded model's workers compute, and each has its own kernels.
    local_kernels = None if budget.workers else kernels
    with plugin.plugged_in(local_kernels, params, path, budget) as plugged_kernels:
        gpu = _choose_gpu(spec, budget)
        model = _open_model(spec, path, budget, params, on_gpu=gpu is not None)
        device = gpu.name if gpu else "cpu"
        task = detect_task(model, spec.model, source) if spec.task == "auto" else spec.task
        if task == "transcribe":
            raise ModelServerError("UnsupportedTask", "Only the transformers backend transcribes.")
        if task != "generate":
            context_params = _context_params(spec, budget)
            return build_encoder_model(spec, model, source, context_params, device, is_reranker=task == "rerank")
        if llama_cpp.llama_model_has_encoder(model) or is_bidirectional(model):
            raise ModelServerError(
                "UnsupportedArchitecture", "This is not a causal language model, so it cannot generate."
            )
        template_file = Path(f"{path}{TEMPLATE_SUFFIX}")
        return _build_generator(
            spec, model, budget, kernels if budget.workers else plugged_kernels, gpu, projector_path, template_file
        )


def _choose_gpu(spec: Spec, budget: ResourceBudget) -> library.Gpu | None:
    """Return the first GPU, or None to compute on the CPU. Raises if the spec asks for a GPU and there is none."""
    gpus = library.gpus()
    if not gpus and not budget.workers and (spec.resources.wants_gpu or spec.engine.gpu_layers):
        raise ModelServerError(
            "GpuUnavailable",
            "A GPU was asked for, but llama.cpp finds none: use the serving-cuda image, "
            "on a node with NVIDIA's driver 580 or later.",
        )
    if not gpus or spec.engine.gpu_layers == 0:
        return None
    return gpus[0]


def _open_model(spec: Spec, path: Path, budget: ResourceBudget, params: Handle, on_gpu: bool) -> Handle:
    params.n_gpu_layers = 0
    if on_gpu:
        params.n_gpu_layers = spec.engine.gpu_layers or -1  # -1 stands for all of them.
    if on_gpu and spec.engine.cpu_expert_layers:
        library.keep_on_cpu(params, _experts_pattern(spec.engine.cpu_expert_layers))
    if budget.workers:
        shards.place_on_workers(params, budget.workers)
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    if not model:
        cause = library.last_errors()
        if on_gpu and not budget.workers and "unable to allocate" in cause:
            raise ModelServerError(
                "InsufficientMemory",
                f"The weights do not fit on the GPU ({cause}): keep experts on the CPU with "
                "spec.engine.cpuExpertLayers or whole layers with spec.engine.gpuLayers, ask for more GPUs, or choose "
                "a smaller quantization.",
            )
        raise ModelServerError(load_errors.reason_for(cause), f"llama.cpp cannot load the model: {cause}")
    return model


def _experts_pattern(layer_count: int) -> str:
    """Return a regular expression for the names of the experts' tensors in the first `layer_count` layers."""
    layers = "|".join(str(layer) for layer in range(min(layer_count, _MAX_LAYERS)))
    return rf"^blk\.({layers})\.ffn_\w+exps"


def _context_params(spec: Spec, budget: ResourceBudget) -> llama_cpp.llama_context_params:
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_threads = params.n_threads_batch = budget.threads
    params.type_k = params.type_v = _KV_CACHE_TYPES[spec.engine.kv_cache_type or "f16"]
    if spec.engine.flash_attention is not None:
        params.flash_attn_type = int(spec.engine.flash_attention)
    # Prefixes can be shared only in one KV cache for all sequences.
    params.kv_unified = True
    params.no_perf = True
    return params


def _build_generator(
    spec: Spec,
    model: Handle,
    budget: ResourceBudget,
    kernels: Kernels | None,
    gpu: library.Gpu | None,
    projector_path: Path | None,
    template_file: Path,
) -> Generator:
    """Size the KV cache to the memory that the weights leave, and allocate it."""
    tokenizer = LlamaTokenizer(model, template_file)
    # A GPU that was not asked for, such as a Mac's, is shared with other programs and often with the system's memory.
    owns_gpu = gpu is not None and spec.resources.wants_gpu
    has_sliding_window = llama_cpp.llama_model_n_swa(model) > 0
    mask_bytes = kv_cache.mask_bytes(spec, llama_cpp.llama_model_n_head(model), has_sliding_window, owns_gpu)
    attentions_before = kernels.usage().attentions if kernels else 0
    needs, window = _measure_memory_needs(model, _context_params(spec, budget), tokenizer.size, mask_bytes)

    projector, image_bytes = _load_projector(spec, projector_path, model, tokenizer, budget, on_gpu=gpu is not None)
    params = _context_params(spec, budget)

    if budget.workers:
        shape, layout = shards.fit_to_workers(spec, model, needs, mask_bytes, budget.workers)
        runner = LlamaRunner(model, params, shape, _workers_use_ggml_cpu(spec, kernels), projector=projector)
        device = "workers"
    else:
        # Measuring ran two steps, which shows whether our attention kernel covers this model.
        has_our_attention = kernels is not None and kernels.usage().attentions > attentions_before
        budget = replace(budget, memory=max(0, budget.memory - image_bytes))
        room = _kv_cache_room(spec, model, budget, on_gpu=gpu is not None, owns_gpu=owns_gpu)
        runner = LlamaRunner(
            model,
            params,
            windowed_cache.fit(spec, needs, window, room, owns_gpu),
            on_ggml_cpu=gpu is None and not has_our_attention,
            reads_other_cells=gpu is not None or not has_our_attention,
            kernels=kernels,
            projector=projector,
        )
        layout = ShardLayout()
        device = gpu.name if gpu else "cpu"
    return Generator(
        runner,
        tokenizer,
        device,
        layout=layout,
        sampling=_read_sampling(model),
        projector=projector,
        load_adapter=runner.adapters.load,
    )


def _load_projector(
    spec: Spec, path: Path | None, model: Handle, tokenizer: LlamaTokenizer, budget: ResourceBudget, on_gpu: bool
) -> tuple["LlamaProjector | None", int]:
    """Return the image encoder, if the model has one that works, and the main memory to keep free for it."""
    if path is None or not spec.images.enabled:
        return None, 0
    from modelserver_serving.runners.llama.projector import LlamaProjector, ProjectorError
    from modelserver_serving.weights import headers, image_encoder

    try:
        projector = LlamaProjector(path, model, tokenizer, budget.threads, on_gpu)
    except ProjectorError as error:
        log.warning("The model reads only text, since %s is not its image encoder: %s", path.name, error)
        return None, 0
    with path.open("rb") as file:
        encoder = image_encoder.from_gguf(headers.read_header("projector.gguf", file), path.stat().st_size)
    assert encoder is not None
    return projector, images.buffer_bytes(spec, "llama-cpp", encoder, on_gpu) + (0 if on_gpu else encoder.file_bytes)


def _read_sampling(model: Handle) -> RecommendedSampling:
    settings = {}
    for name, key in _SAMPLING_KEYS.items():
        with contextlib.suppress(ValueError):
            settings[name] = float(library.metadata(model, f"general.sampling.{key}") or "")
    return recommended_sampling(settings)


def _workers_use_ggml_cpu(spec: Spec, kernels: Kernels | None) -> bool:
    """Whether llama.cpp's own CPU kernel computes the attention on the workers."""
    if spec.sharding and spec.sharding.resources.wants_gpu:
        return False
    # The workers run the same image, so they have the kernels if this process has.
    has_our_attention = kernels is not None and spec.engine.kv_cache_type in (None, "f16", "q8_0")
    return not has_our_attention


def _kv_cache_room(spec: Spec, model: Handle, budget: ResourceBudget, on_gpu: bool, owns_gpu: bool) -> int:
    """Return the bytes that the whole KV cache may take, as limited by the GPUs or the host, whichever is tighter."""
    step_bytes = kv_cache.step_bytes(spec, "llama-cpp", llama_cpp.llama_model_n_embd(model), owns_gpu)
    host_share = 1.0  # Of the layers, and so of both the weights and the KV cache.
    if owns_gpu:
        layers = llama_cpp.llama_model_n_layer(model)
        gpu_layers = spec.engine.gpu_layers or layers
        host_share = max(0, 1 - gpu_layers / layers)

    limits = []
    if on_gpu:
        free_gpu_bytes = sum(gpu.free_bytes for gpu in library.gpus())
        limits.append(int(free_gpu_bytes * _USABLE_GPU_SHARE) - step_bytes)
    if host_share:
        weight_bytes = int(llama_cpp.llama_model_size(model) * host_share)
        host_room = kv_cache.host_room(budget, weight_bytes + step_bytes + kv_cache.PROCESS_BYTES["llama-cpp"])
        limits.append(int(host_room / host_share))
    return min(limits)


def _measure_memory_needs(
    model: Handle, params: llama_cpp.llama_context_params, vocabulary_size: int, mask_bytes: int
) -> tuple[MemoryNeeds, SlidingWindow]:
    """Measure the KV cache of a tiny context after one token and after two. No formula fits every architecture."""
    params.n_ctx = 256
    params.n_batch = params.n_ubatch = 16
    context = Context(model, params)
    sizes = []
    window_sizes = []
    for position in range(2):
        context.compute([(0, position, [0], 1)])
        sizes.append(context.cached_bytes(0))
        window_sizes.append(context.window_bytes(0))
    context.close()
    is_recurrent = llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
    needs = MemoryNeeds(
        llama_cpp.llama_model_n_ctx_train(model),
        vocabulary_size,
        token_bytes=sizes[1] - sizes[0] + mask_bytes,
        state_bytes=sizes[0] if is_recurrent else 0,
        can_truncate=not is_recurrent,
    )
    if library.metadata(model, "general.architecture") not in windowed_cache.FULL_LAYER_PERIODS:
        return needs, SlidingWindow(0, 0)
    return needs, SlidingWindow(llama_cpp.llama_model_n_swa(model), window_sizes[1] - window_sizes[0])
