"""Fits the context length, the concurrency and the cache to the memory that the weights leave."""

from dataclasses import dataclass

from modelserver_core.resource import Spec
from modelserver_core.status import Failure
from modelserver_serving.runners.interface import Shape
from modelserver_serving.runners.machine import Allowance

MIB = 2**20
# The cache is allocated whole, so a model's million-token window is had only by asking for it.
DEFAULT_CONTEXT_CAP = 32768
_ENCODER_CONTEXT_CAP = 8192
_LEAST_CONTEXT = 256
_TOKENS_PER_REQUEST = 1024
_TOKENS_PER_GPU_REQUEST = 4096
# llama.cpp's own bound on sequence ids.
_MAX_SEQUENCES = 256


@dataclass(frozen=True)
class Needs:
    trained_context: int
    vocabulary_size: int
    token_bytes: int
    """Cache for each token."""
    state_bytes: int = 0
    """Cache for each sequence, whatever its length."""
    rewinds: bool = True
    shares_cells: bool = True


def batch_tokens(spec: Spec, gpu: bool) -> int:
    return spec.engine.batch_tokens or (2048 if gpu else 512)


def host_room(allowance: Allowance, taken: int) -> int:
    """Bytes for the cache and a step's buffers, once `taken` is spent on weights and libraries."""
    if allowance.memory_is_limit:
        return int(allowance.memory * 0.95) - taken
    # Mapped weights can be paged out, so a crowded laptop still gets a small cache.
    return max((allowance.memory - taken) // 2, min(512 * MIB, allowance.memory // 2))


def fit(spec: Spec, needs: Needs, room: int, gpu: bool) -> Shape:
    _check_context(spec, needs.trained_context)
    concurrency = spec.max_concurrency or (64 if gpu else 16)
    if needs.state_bytes and not spec.max_concurrency:
        concurrency = max(1, min(concurrency, room // (4 * needs.state_bytes)))
    # Idle sequences hold finished conversations. With a recurrent state each one costs memory.
    sequences = min(_MAX_SEQUENCES, 2 * concurrency if needs.state_bytes else max(64, 4 * concurrency))
    outputs = max(32, 2 * concurrency)

    # Logits exist twice, in the step's buffer and in the output, with room for a row per sequence.
    fixed = sequences * needs.state_bytes + 2 * 4 * max(outputs, sequences) * needs.vocabulary_size
    token_bytes = max(1, needs.token_bytes)
    # Whole multiples of 256, to which llama.cpp would round up.
    fitting = (room - fixed) // token_bytes // 256 * 256
    least = spec.context_length or min(_LEAST_CONTEXT, needs.trained_context)
    if fitting < least:
        missing = -(-(fixed + (least + 255) * token_bytes - room) // MIB)
        way_out = "use a larger GPU" if gpu else "raise the memory limit"
        raise Failure(
            "InsufficientMemory",
            f"A context of {least} tokens needs about {missing} MiB more {'GPU ' * gpu}memory than there is: "
            f"{way_out}, lower spec.contextLength, or choose a smaller quantization.",
        )

    context = spec.context_length or min(needs.trained_context, DEFAULT_CONTEXT_CAP, fitting)
    wanted = concurrency * min(context, _TOKENS_PER_GPU_REQUEST if gpu else _TOKENS_PER_REQUEST)
    cache_tokens = min(fitting, max(context, wanted))
    if not spec.max_concurrency:
        concurrency = max(1, min(concurrency, cache_tokens // min(context, _LEAST_CONTEXT)))
    step_tokens = max(batch_tokens(spec, gpu), 2 * concurrency)
    return Shape(context, concurrency, cache_tokens, sequences, step_tokens, outputs, needs.rewinds, needs.shares_cells)


def encoder_context(spec: Spec, trained_context: int, recommended: int | None) -> int:
    _check_context(spec, trained_context)
    return spec.context_length or min(trained_context, recommended or trained_context, _ENCODER_CONTEXT_CAP)


def _check_context(spec: Spec, trained_context: int) -> None:
    if spec.context_length and spec.context_length > trained_context:
        raise Failure(
            "ContextTooLong",
            f"spec.contextLength is {spec.context_length}, but this model takes {trained_context} tokens at most.",
        )
