"""Estimates a model's memory, disk and cores from its headers. `make bench` compares the estimates with real peaks."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from modelserver_core.sizing import images, kv_cache, parking, request_budget, speech, windowed_cache
from modelserver_core.sizing.kv_cache import FLOAT16_BYTES, FLOAT32_BYTES, MIB, MemoryNeeds, ResourceBudget
from modelserver_core.sizing.resolution import Architecture, Resolution
from modelserver_core.sizing.windowed_cache import SlidingWindow
from modelserver_core.spec.quantity import parse_quantity
from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_core.spec.workload import Resources

# Bits per weight of each format that we convert to. These are the formats that need no importance matrix.
BITS_PER_WEIGHT = {
    "F32": 32.0,
    "F16": 16.0,
    "BF16": 16.0,
    "Q8_0": 8.5,
    "Q6_K": 6.6,
    "Q5_K_M": 5.8,
    "Q5_K_S": 5.6,
    "Q5_1": 6.0,
    "Q5_0": 5.5,
    "Q4_K_M": 4.9,
    "Q4_K_S": 4.7,
    "Q4_1": 5.0,
    "Q4_0": 4.6,
    "IQ4_NL": 4.6,
    "IQ4_XS": 4.4,
    "Q3_K_L": 4.3,
    "Q3_K_M": 4.0,
    "Q3_K_S": 3.6,
    "Q2_K": 3.2,
}
# The converter writes these formats itself. The others are quantized from an intermediate copy at full precision.
WRITTEN_DIRECTLY = ("F32", "F16", "BF16", "Q8_0")
# K-quants and IQ4_XS need rows in blocks of this many weights. For other rows llama.cpp uses a larger format.
_SUPER_BLOCK_WEIGHTS = 256
_FALLBACK_FORMAT_EXTRA_BITS = 2

DOWNLOAD_MEMORY = 192 * MIB
_CONVERTER_PROCESS_BYTES = 400 * MIB
# The converter works on one tensor at a time, so the largest tensor sets its peak.
_CONVERTER_BYTES_PER_WEIGHT = 11
_CUDA_RUNTIME_BYTES = 2048 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 400
_ENCODER_ACTIVATIONS_PER_CHANNEL = 32
_ENCODER_ATTENTION_MATRICES = 2

# The head pod's buffers are sized for this many rows of logits, and for a KV cache of at least this many tokens.
_HEAD_LOGIT_ROWS = 64
_HEAD_MIN_CACHE_TOKENS = 2**16
# A share below 1 marks a worker in `estimate_engine`. A lone worker has all the layers, but is still sized as one.
_MAX_WORKER_SHARE = 0.999

# Upcasting takes four times the weights' size. Above this size, only the user's own memory limit makes room for it.
_MAX_DEFAULT_UPCAST_BYTES = 1536 * MIB
_MXFP4_BITS_PER_WEIGHT = 4.25

_SPARE_DISK = 128 * MIB
_GIB = 2**30
_GPU_CORES = 2
_MAX_CORES = 8
_NO_LIMIT = 2**60
# The server's process when it only forwards requests to an upstream.
_PROXY_PROCESS_BYTES = 128 * MIB


@dataclass(frozen=True)
class Footprint:
    """The resources that one pod needs. Memory and disk are in bytes."""

    memory: int
    sets_memory_limit: bool
    """Whether `memory` is known well enough to be set as a limit, and not only as a request."""
    fetch_memory: int
    """The memory for downloading and converting the weights."""
    disk: int
    cores: int
    context_length: int | None
    """The context length that `memory` gives. None where only the engine can tell."""
    request_memory: int = 0
    """The most that open requests may hold. Zero for a pod that serves no API."""
    wanted_cores: int = 0
    """What `cores` would be on a large node."""
    parking_disk: int = 0
    """The ephemeral storage for parked conversations, beside `disk`."""
    scratch_disk: int = 0
    """The ephemeral storage for audio files, beside `disk`."""


class _ServingMemory(NamedTuple):
    """The memory that the engine needs once the weights are on disk."""

    required: int
    """A memory limit below this is an error. Zero if the engine adapts to the limit."""
    recommended: int
    """Enough for the engine's defaults."""
    context_length: int | None
    cache_bytes: int | None = None


def estimate(spec: Spec, model: Resolution) -> Footprint:
    """Estimate the footprint of a pod that holds the whole model and serves its API.

    Raises ModelServerError if the model cannot work within the spec's own limits.
    """
    engine = estimate_engine(spec, model)
    # With incomplete headers, the engine may take all of a limit but its headroom.
    is_known = engine.sets_memory_limit or spec.resources.wants_gpu
    return _with_requests(engine, spec, engine.memory if is_known else _NO_LIMIT, spec.resources.wants_gpu)


def proxy(spec: Spec) -> Footprint:
    """Return the footprint of a server that only forwards requests to an upstream."""
    memory = _PROXY_PROCESS_BYTES + spec.responses.extra_memory_bytes
    process = Footprint(memory, True, fetch_memory=0, disk=0, cores=0, context_length=None)
    return _with_requests(process, spec, process.memory, gpu=False)


def sidecar_engine(spec: Spec, model: Resolution) -> Footprint:
    """Estimate the footprint of the user's own engine. How it uses memory is unknown, so it gets no limit."""
    assert spec.sidecar is not None
    given = spec.sidecar.resources
    # The engine may well fit into a limit that ours would not.
    limits = {name: amount for name, amount in given.limits.items() if name != "memory"}
    like_ours = spec.model_copy(update={"resources": given.model_copy(update={"limits": limits})})
    return replace(estimate_engine(like_ours, model), sets_memory_limit=False)


def _with_requests(footprint: Footprint, spec: Spec, other_bytes: int, gpu: bool) -> Footprint:
    """Add the memory for stored responses and open requests. Under the user's limit, requests get what is left."""
    stored = spec.responses.memory_bytes - spec.responses.extra_memory_bytes  # The footprint has the rest.
    default = request_budget.default_budget(gpu)
    limit = _memory_limit(spec)
    budget = default if limit == _NO_LIMIT else request_budget.budget_within(limit, other_bytes + stored)
    return replace(footprint, memory=min(footprint.memory + stored + default, limit), request_memory=budget)


def _memory_limit(spec: Spec) -> int:
    given_limit = spec.resources.limits.get("memory")
    return _NO_LIMIT if given_limit is None else int(parse_quantity(given_limit))


def estimate_engine(spec: Spec, model: Resolution, share: float = 1) -> Footprint:
    """Estimate a model's footprint without any open request. For a worker, `share` is its fraction of the layers.

    Raises ModelServerError if the model cannot work within the spec's own limits.
    """
    given_limit = spec.resources.limits.get("memory")
    limit = _memory_limit(spec)
    architecture = model.architecture
    gpu = spec.resources.wants_gpu
    generates = model.generates(spec.task)
    headers_suffice = _headers_suffice(architecture, generates)

    dtype_bytes = _dtype_bytes(spec, model, limit)
    weight_bytes = _loaded_weight_bytes(spec, model, dtype_bytes, limit)
    base_bytes = weight_bytes + kv_cache.PROCESS_BYTES[model.resolved.backend]
    if share < 1:
        base_bytes = kv_cache.worker_bytes(weight_bytes, share, architecture.vocabulary_size, architecture.width)
        weight_bytes = math.ceil(weight_bytes * share)
        model = _worker_part(model, share)
    if generates and share == 1 and not spec.sidecar:
        base_bytes += _image_bytes(spec, model)
    parks = generates and not spec.sidecar
    if parks:
        base_bytes += parking.memory_bytes(spec)
    if share == 1 and not spec.sidecar:
        base_bytes += spec.responses.extra_memory_bytes

    # On a GPU, or with incomplete headers, the engine adapts to the memory that it finds, so no minimum is known.
    if gpu:
        host_bytes = base_bytes if share < 1 else base_bytes - _only_on_gpu_bytes(spec, model, weight_bytes)
        serving = _ServingMemory(required=0, recommended=host_bytes + _CUDA_RUNTIME_BYTES, context_length=None)
    elif not headers_suffice:
        serving = _ServingMemory(required=0, recommended=base_bytes + weight_bytes // 4, context_length=None)
    elif generates:
        serving = _generator_memory(spec, model, base_bytes, dtype_bytes, limit)
    elif architecture.transcribes:
        serving = _ServingMemory(base_bytes, base_bytes + speech.buffer_bytes(architecture), context_length=None)
    else:
        serving = _encoder_memory(spec, architecture, base_bytes)
    memory = serving.recommended
    if dtype_bytes == FLOAT32_BYTES and _may_upcast(spec, model):
        memory = max(memory, kv_cache.float32_memory(model.file_bytes))

    fetch_memory = _fetch_memory(model)
    required = max(serving.required, fetch_memory)
    if required > limit:
        conversion_is_the_cause = model.converts and fetch_memory > serving.required
        subject = "Converting this model" if conversion_is_the_cause else "This model"
        raise ModelServerError(
            "InsufficientMemory",
            f"{subject} needs a memory limit of {mebibytes(required)} at least, and has {given_limit}: raise or remove "
            "spec.resources.limits.memory, lower spec.contextLength, or choose a smaller GGUF file.",
        )
    wanted_cores = _GPU_CORES if gpu else min(1 + math.ceil(weight_bytes / _GIB), _MAX_CORES)
    return Footprint(
        memory=min(memory, limit),
        sets_memory_limit=headers_suffice and not gpu,
        fetch_memory=fetch_memory,
        disk=_disk_bytes(spec, model, weight_bytes),
        cores=cores_on_node(wanted_cores, model.node_cores),
        context_length=serving.context_length,
        wanted_cores=wanted_cores,
        parking_disk=parking.budget(spec, serving.cache_bytes) if parks and spec.engine.parking.medium == "disk" else 0,
        scratch_disk=speech.SCRATCH_BYTES if architecture.transcribes else 0,
    )


def sharded(spec: Spec, model: Resolution) -> tuple[Footprint, Footprint]:
    """Estimate the footprints of a sharded model: first the head's, then each worker's."""
    assert spec.sharding is not None
    share = min(kv_cache.worker_share(model.architecture.layers, spec.sharding.workers), _MAX_WORKER_SHARE)
    worker_spec = spec.model_copy(update={"resources": spec.sharding.resources})
    try:
        worker = estimate_engine(worker_spec, model, share)
    except ModelServerError as error:
        message = str(error).replace("This model", "Each worker").replace("spec.resources", "spec.sharding.resources")
        raise ModelServerError(error.problem.reason, message) from None
    weight_bytes = _loaded_weight_bytes(spec, model, FLOAT32_BYTES, _NO_LIMIT)
    # A worker caches its tensors on disk. It gets room for twice its share, up to the whole model.
    worker_disk = math.ceil(weight_bytes * min(1, 2 * share)) + _SPARE_DISK

    # The head downloads and converts the whole model, so it needs the disk and the fetch memory of an unsharded pod.
    unsharded = estimate_engine(spec.model_copy(update={"resources": Resources()}), model)
    head_memory = _head_memory(spec, model.architecture, weight_bytes) + spec.responses.extra_memory_bytes
    head_memory += _image_bytes(spec, model)
    head = replace(unsharded, memory=head_memory, cores=1, wanted_cores=1, context_length=worker.context_length)
    return _with_requests(head, spec, head_memory, gpu=False), replace(worker, disk=worker_disk)


def cores_on_node(wanted_cores: int, node_cores: int) -> int:
    """Return at most half of a node's cores, so that both a pod and its replacement in a rollout fit on it."""
    return max(1, min(wanted_cores, node_cores // 2))


def mebibytes(size: int) -> str:
    """Format `size` bytes as a Kubernetes quantity, rounded up to whole MiB."""
    return f"{math.ceil(size / MIB)}Mi"


def _headers_suffice(architecture: Architecture, generates: bool) -> bool:
    """Return whether the model's headers say enough to compute its memory."""
    if not architecture.width or not architecture.trained_context:
        return False
    if not generates:
        return True
    return architecture.token_values > 0 or architecture.state_values > 0


def _image_bytes(spec: Spec, model: Resolution) -> int:
    """Return the memory that reading images adds. On transformers, the encoder's weights are among the model's."""
    if model.image_encoder is None or not spec.images.enabled:
        return 0
    backend = model.resolved.backend
    buffers = images.buffer_bytes(spec, backend, model.image_encoder, spec.resources.wants_gpu)
    return buffers + (images.projector_bytes(model.image_encoder) if backend == "llama-cpp" else 0)


def _worker_part(model: Resolution, share: float) -> Resolution:
    """Return the model as one worker sees it: with its share of the KV cache, and with nothing to convert."""
    whole = model.architecture
    part = whole.model_copy(
        update={
            "token_values": math.ceil(whole.token_values * share),
            "state_values": math.ceil(whole.state_values * share),
        }
    )
    return model.model_copy(update={"architecture": part, "converts": False})


def _only_on_gpu_bytes(spec: Spec, model: Resolution, weight_bytes: int) -> int:
    """Return how much of the weights needs no main memory, since llama.cpp copies it from the file to the GPU."""
    architecture = model.architecture
    if spec.sidecar or model.resolved.backend != "llama-cpp" or not architecture.layers:
        return 0
    gpu_layers = architecture.layers if spec.engine.gpu_layers is None else spec.engine.gpu_layers
    # The GPU gets the last layers, and the first keep their experts on the CPU. Experts are most of a layer.
    cpu_layers = max(architecture.layers - gpu_layers, spec.engine.cpu_expert_layers or 0)
    gpu_share = max(0, 1 - cpu_layers / architecture.layers)
    table_bytes = kv_cache.embedding_table_bytes(weight_bytes, architecture.vocabulary_size, architecture.width)
    return int((weight_bytes - table_bytes) * gpu_share)


def cache_needs(spec: Spec, model: Resolution, dtype_bytes: int = FLOAT16_BYTES) -> tuple[MemoryNeeds, SlidingWindow]:
    """Return what the engine will measure of a text generator on a CPU."""
    architecture = model.architecture
    if model.resolved.backend == "llama-cpp":
        value_bytes = BITS_PER_WEIGHT[(spec.engine.kv_cache_type or "f16").upper()] / 8
        mask_bytes = kv_cache.mask_bytes(spec, architecture.heads, architecture.has_window, gpu=False)
        token_bytes = architecture.token_values * value_bytes + mask_bytes
        window = SlidingWindow(architecture.window_tokens, int(architecture.window_values * value_bytes))
    else:
        token_bytes = architecture.token_values * dtype_bytes * kv_cache.GATHER_FACTOR
        window = SlidingWindow(0, 0)
    needs = MemoryNeeds(
        trained_context=architecture.trained_context,
        vocabulary_size=architecture.vocabulary_size,
        token_bytes=math.ceil(token_bytes),
        state_bytes=architecture.state_values * FLOAT32_BYTES,
    )
    return needs, window


def _generator_memory(spec: Spec, model: Resolution, base_bytes: int, dtype_bytes: int, limit: int) -> _ServingMemory:
    """Estimate the memory of a text generator on a CPU. `base_bytes` covers the weights and the processes."""
    needs, window = cache_needs(spec, model, dtype_bytes)
    used_bytes = base_bytes + kv_cache.step_bytes(spec, model.resolved.backend, model.architecture.width, gpu=False)
    room_within_limit = kv_cache.host_room(ResourceBudget(threads=1, memory=limit, memory_is_limit=True), used_bytes)
    try:
        size_within_limit = windowed_cache.fit(spec, needs, window, room_within_limit, gpu=False)
    except kv_cache.InsufficientMemoryError as error:
        required = limit + _with_headroom(error.missing_bytes)
        return _ServingMemory(required=required, recommended=limit, context_length=None)

    default_size = windowed_cache.fit(spec, needs, window, _NO_LIMIT, gpu=False)
    recommended = _with_headroom(used_bytes + windowed_cache.room_for(spec, default_size, needs, window, gpu=False))
    cache_bytes = size_within_limit.cache_tokens * needs.token_bytes + size_within_limit.sequences * needs.state_bytes
    return _ServingMemory(0, recommended, size_within_limit.context_length, cache_bytes)


def _with_headroom(usable_bytes: int) -> int:
    """Return the memory limit that leaves `usable_bytes` to the engine. One more byte makes up for rounding."""
    return math.ceil(usable_bytes / kv_cache.USABLE_SHARE) + 1


def _encoder_memory(spec: Spec, architecture: Architecture, base_bytes: int) -> _ServingMemory:
    """Estimate the memory of an embedding or reranking model on a CPU. It has no KV cache."""
    context_length = kv_cache.encoder_context(spec, architecture.trained_context, architecture.usual_context)
    batch_tokens = max(context_length, kv_cache.PASSAGE_TOKENS)
    activations = batch_tokens * architecture.width * _ENCODER_ACTIVATIONS_PER_CHANNEL
    attention_scores = batch_tokens * batch_tokens * _ENCODER_ATTENTION_MATRICES
    buffer_bytes = (activations + attention_scores) * FLOAT32_BYTES
    tokenizer_bytes = architecture.vocabulary_size * _TOKENIZER_BYTES_PER_TOKEN
    recommended = base_bytes + tokenizer_bytes + buffer_bytes
    return _ServingMemory(required=base_bytes, recommended=recommended, context_length=context_length)


def _head_memory(spec: Spec, architecture: Architecture, weight_bytes: int) -> int:
    """Estimate the memory of a sharded model's head, which holds no layers and no KV cache."""
    # The head keeps the token embeddings, and sends the output layer to a worker in one piece.
    table_bytes = 2 * kv_cache.embedding_table_bytes(weight_bytes, architecture.vocabulary_size, architecture.width)
    step_bytes = kv_cache.step_bytes(spec, "llama-cpp", architecture.width, gpu=False)
    logits_bytes = kv_cache.logits_bytes(_HEAD_LOGIT_ROWS, architecture.vocabulary_size)
    cache_tokens = max(spec.context_length or 0, _HEAD_MIN_CACHE_TOKENS)
    mask_bytes = cache_tokens * kv_cache.mask_bytes(spec, heads=0, has_window=architecture.has_window, gpu=False)
    return kv_cache.PROCESS_BYTES["llama-cpp"] + table_bytes + step_bytes + logits_bytes + mask_bytes


def _fetch_memory(model: Resolution) -> int:
    if model.converts:
        return _CONVERTER_PROCESS_BYTES + model.largest_tensor * _CONVERTER_BYTES_PER_WEIGHT
    return DOWNLOAD_MEMORY


def _disk_bytes(spec: Spec, model: Resolution, weight_bytes: int) -> int:
    """Return the disk for the download and, after a conversion, for its result and any intermediate copy."""
    disk = model.download_bytes + _SPARE_DISK
    if model.converts:
        disk += weight_bytes + (images.projector_bytes(model.image_encoder) if model.image_encoder else 0)
        quantization = spec.wanted_quantization
        if quantization is not None and quantization not in WRITTEN_DIRECTLY:
            disk += model.file_bytes
    return disk


def _is_full_precision(model: Resolution) -> bool:
    """Return whether the files are nearer to four bytes a parameter than to two."""
    return model.file_bytes >= 3 * model.parameters


def _is_half_precision(model: Resolution) -> bool:
    return not _is_full_precision(model) and not model.is_quantized


def _may_upcast(spec: Spec, model: Resolution) -> bool:
    """Return whether the engine is free to upcast half-precision weights to float32."""
    if spec.sidecar or model.resolved.backend != "transformers":
        return False
    return spec.engine.dtype == "auto" and _is_half_precision(model)


def _upcast_fits(model: Resolution, limit: int) -> bool:
    return kv_cache.float32_memory(model.file_bytes) <= limit


def _has_room_to_upcast(spec: Spec, model: Resolution, limit: int) -> bool:
    """Return whether the pod's memory limit will be one under which the engine upcasts."""
    if limit != _NO_LIMIT:
        return _upcast_fits(model, limit)
    if model.file_bytes <= _MAX_DEFAULT_UPCAST_BYTES:
        return True
    # A very large KV cache makes that room by itself.
    in_half_precision = spec.model_copy(update={"engine": spec.engine.model_copy(update={"dtype": "bfloat16"})})
    return _upcast_fits(model, estimate(in_half_precision, model).memory)


def _dtype_bytes(spec: Spec, model: Resolution, limit: int) -> int:
    """Return the size of one number in the dtype that the transformers backend will choose."""
    if _may_upcast(spec, model):
        half_precision_is_slow = not model.node_has_bfloat16 and not spec.resources.wants_gpu
        uses_float32 = half_precision_is_slow and _has_room_to_upcast(spec, model, limit)
    elif spec.engine.dtype == "auto":
        uses_float32 = _is_full_precision(model)
    else:
        uses_float32 = spec.engine.dtype == "float32"
    return FLOAT32_BYTES if uses_float32 else FLOAT16_BYTES


def _loaded_weight_bytes(spec: Spec, model: Resolution, dtype_bytes: int, limit: int) -> int:
    """Return the size of the weights as the engine holds them."""
    if model.resolved.backend == "transformers":
        weight_bytes = model.parameters * dtype_bytes
        if dtype_bytes == FLOAT32_BYTES and _is_half_precision(model) and _upcast_fits(model, limit):
            # The half-precision weights are kept beside the upcast ones, for decode.
            weight_bytes += model.file_bytes
        return weight_bytes
    if model.converts:
        return _converted_bytes(model, spec.wanted_quantization or "F16")
    return model.file_bytes


def _converted_bytes(model: Resolution, quantization: str) -> int:
    """Estimate the size of the GGUF file that converting to `quantization` gives."""
    bits = BITS_PER_WEIGHT[quantization]
    uses_super_blocks = "_K" in quantization or "_XS" in quantization
    if uses_super_blocks and model.architecture.width % _SUPER_BLOCK_WEIGHTS:
        bits = min(BITS_PER_WEIGHT["Q8_0"], bits + _FALLBACK_FORMAT_EXTRA_BITS)
    elif uses_super_blocks and model.architecture.feed_forward_width % _SUPER_BLOCK_WEIGHTS:
        # Only one of a feed-forward block's three matrices has rows of that width.
        bits += _FALLBACK_FORMAT_EXTRA_BITS / 3
    # The token embeddings, taken to be the largest tensor, keep more bits than the rest.
    embedding_extra_bits = model.largest_tensor * max(0, BITS_PER_WEIGHT["Q8_0"] - bits)
    # The converter copies MXFP4 weights as they are.
    converted_bits = max(0, model.parameters - model.mxfp4_parameters) * bits
    mxfp4_bits = model.mxfp4_parameters * _MXFP4_BITS_PER_WEIGHT
    return math.ceil((converted_bits + mxfp4_bits + embedding_extra_bits) / 8)
