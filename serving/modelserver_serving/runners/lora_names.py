"""Translates an adapter's matrices between PEFT's names and layout and llama.cpp's."""

import re
from typing import NamedTuple

from modelserver_serving.runners.interface import Floats
from modelserver_serving.runners.lora_files import LowRank, unsupported_adapter, wrong_base

_LAYER_PATH = re.compile(r"(?:.*\.)?(?:layers|h|blocks)\.(?P<layer>\d+)\.(?P<module>.+)")
_OTHER_ENCODER = re.compile(r"vision|visual|audio|connector|projector")
_GGUF_WEIGHT = re.compile(r"blk\.(?P<layer>\d+)\.(?P<tensor>\w+)\.weight")

_GGUF_TENSOR_BY_MODULE = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.out_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}
# For these architectures, llama.cpp's converter reorders the rows of each query and key head.
_ARCHITECTURES_WITH_REORDERED_HEADS = ("granite", "llama", "mistral3", "smollm3")
# For these, it copies the matrices above as they are.
_ARCHITECTURES_WITH_PLAIN_MATRICES = (
    *("gemma", "gemma2", "gemma3", "gemma4", "glm4moe", "gpt-oss", "lfm2", "olmo2", "phi3"),
    *("qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3vl", "qwen3vlmoe"),
)
_CONVERT_IT = "convert the adapter with llama.cpp's convert_lora_to_gguf.py, or use the transformers backend"
_USE_PEFT = "name the adapter's safetensors, or use the llama-cpp backend"


class Heads(NamedTuple):
    """A model's numbers of attention heads."""

    query: int
    key: int


def split_module_path(path: str) -> tuple[int, str] | None:
    """Return the text layer that a module is in, and its path within that. Prefixes differ between model classes."""
    match = _LAYER_PATH.fullmatch(path)
    if match is None or _OTHER_ENCODER.search(path):
        return None
    return int(match["layer"]), match["module"]


def locate(matrix: LowRank) -> tuple[int, str]:
    """Return the layer and the module of a matrix from PEFT. Raises InvalidInputError if it is in no text layer."""
    place = split_module_path(matrix.name)
    if place is None:
        raise unsupported_adapter(f"The adapter changes {matrix.name}, which is not in one of the text model's layers")
    return place


def to_gguf(matrix: LowRank, architecture: str, heads: Heads) -> LowRank:
    """Return a matrix from PEFT as llama.cpp needs it."""
    layer, module = locate(matrix)
    if not _is_known(architecture) or module not in _GGUF_TENSOR_BY_MODULE:
        raise unsupported_adapter(f"{module} of a {architecture} model cannot be converted here", _CONVERT_IT)
    tensor = _GGUF_TENSOR_BY_MODULE[module]
    b = _reorder_heads(matrix.b, tensor, architecture, heads, to_pairs=True)
    return matrix._replace(name=f"blk.{layer}.{tensor}.weight", b=b)


def from_gguf(matrix: LowRank, architecture: str, heads: Heads, modules: set[str]) -> LowRank:
    """Return a matrix from GGUF as PEFT has it. `modules` are the paths that the model's layers have."""
    match = _GGUF_WEIGHT.fullmatch(matrix.name)
    if match is None or match["tensor"] not in _GGUF_TENSOR_BY_MODULE.values() or not _is_known(architecture):
        raise unsupported_adapter(f"{matrix.name} of a {architecture} model cannot be converted back", _USE_PEFT)
    for module, tensor in _GGUF_TENSOR_BY_MODULE.items():
        if tensor == match["tensor"] and module in modules:
            b = _reorder_heads(matrix.b, tensor, architecture, heads, to_pairs=False)
            return matrix._replace(name=f"layers.{match['layer']}.{module}", b=b)
    raise wrong_base(f"this one has nothing like {matrix.name}")


def _is_known(architecture: str) -> bool:
    return architecture in (*_ARCHITECTURES_WITH_REORDERED_HEADS, *_ARCHITECTURES_WITH_PLAIN_MATRICES)


def _reorder_heads(b: Floats, tensor: str, architecture: str, heads: Heads, to_pairs: bool) -> Floats:
    """RoPE rotates each row of a head's first half with one of its second. llama.cpp keeps the two side by side."""
    count = {"attn_q": heads.query, "attn_k": heads.key}.get(tensor)
    if count is None or architecture not in _ARCHITECTURES_WITH_REORDERED_HEADS:
        return b
    if len(b) % (2 * count):
        raise wrong_base(f"its {tensor} does not have this one's {count} heads")
    shape = (count, 2, -1, b.shape[1]) if to_pairs else (count, -1, 2, b.shape[1])
    return b.reshape(shape).swapaxes(1, 2).reshape(b.shape)
