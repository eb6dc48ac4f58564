"""Reads a LoRA adapter from PEFT's files or from GGUF, one matrix at a time. It refuses all but plain LoRA."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from modelserver_serving.runners.interface import Floats, InvalidInputError
from modelserver_serving.weights.selection import PEFT_CONFIG, PEFT_WEIGHTS

# With one of these, the adapter computes something else than B * A, or computes it for only some tokens.
_UNSUPPORTED_SETTINGS = (
    "alora_invocation_tokens",
    "arrow_config",
    "layer_replication",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
)
# These ways to start training change the base model's weights too.
_BASE_CHANGING_STARTS = ("corda", "loftq", "lora_ga", "olora", "pissa")
_PEFT_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_SAFETENSORS_TYPES = {
    "F32": gguf.GGMLQuantizationType.F32,
    "F16": gguf.GGMLQuantizationType.F16,
    "BF16": gguf.GGMLQuantizationType.BF16,
}
_MERGE_IT = "merge it into its base model, and serve that"


class LowRank(NamedTuple):
    """What an adapter adds to one of the model's matrices: `scale * b @ a`."""

    name: str
    """The module's path in PEFT, or the model's tensor in GGUF."""
    a: Floats
    b: Floats
    scale: float


def not_an_adapter(cause: str) -> InvalidInputError:
    return InvalidInputError(f"This is not a usable LoRA adapter: {cause}.", "NotAnAdapter")


def unsupported_adapter(cause: str, remedy: str = _MERGE_IT) -> InvalidInputError:
    return InvalidInputError(f"{cause}: {remedy}.", "UnsupportedAdapter")


def wrong_base(cause: str) -> InvalidInputError:
    return InvalidInputError(f"The adapter was made for another base model: {cause}.", "WrongBaseModel")


def read_peft(folder: Path) -> Iterator[LowRank]:
    """Yield the matrices of an adapter in PEFT's format."""
    config = json.loads((folder / PEFT_CONFIG).read_bytes())
    _check_settings(config)
    content = np.memmap(folder / PEFT_WEIGHTS, np.uint8, "r")
    data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    if data_start > content.size:
        raise not_an_adapter(f"{PEFT_WEIGHTS} is not a safetensors file")
    header = json.loads(content[8:data_start].tobytes())
    header.pop("__metadata__", None)

    def read(tensor: dict[str, Any]) -> Floats:
        start, end = tensor["data_offsets"]
        values = gguf.dequantize(
            np.array(content[data_start + start : data_start + end]), _SAFETENSORS_TYPES[tensor["dtype"]]
        )
        return values.reshape(tensor["shape"])

    sides_by_module: dict[str, dict[str, Any]] = {}
    for name, tensor in header.items():
        match = _PEFT_TENSOR.fullmatch(name)
        if match is None:
            raise unsupported_adapter(f"The adapter also changes {name}, and only its layers' matrices can be swapped")
        sides_by_module.setdefault(match["module"], {})[match["side"]] = tensor
    if not sides_by_module:
        raise not_an_adapter("it has no weights")
    for module, sides in sides_by_module.items():
        a, b = read(sides["A"]), read(sides["B"])
        yield _checked(LowRank(module, a, b, _peft_scale(config, module, rank=len(a))))


def _check_settings(config: dict[str, Any]) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise unsupported_adapter(f"The adapter is of the type {config['peft_type']}, and not LoRA")
    for setting in _UNSUPPORTED_SETTINGS:
        if config.get(setting):
            raise unsupported_adapter(f"The adapter uses {setting}")
    start = str(config.get("init_lora_weights")).lower()
    if start.startswith(_BASE_CHANGING_STARTS):
        remedy = "save it with PEFT's path_initial_model_for_weight_conversion"
        raise unsupported_adapter(f"The adapter was started with {start}, which changes the base model", remedy)


def _peft_scale(config: dict[str, Any], module: str, rank: int) -> float:
    alpha = config.get("lora_alpha", 8)
    for pattern, own_alpha in (config.get("alpha_pattern") or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", module):
            alpha = own_alpha
            break
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


class GgufAdapter:
    """An adapter in llama.cpp's format."""

    def __init__(self, path: Path | str) -> None:
        self._reader = gguf.GGUFReader(path)
        if self._value("general.type") != "adapter" or self._value("adapter.type") != "lora":
            raise not_an_adapter("the GGUF file is a model, or some other kind of file")
        if self._value("adapter.alora.invocation_tokens"):
            raise unsupported_adapter("The adapter is an activated LoRA")
        self.architecture = str(self._value("general.architecture"))

    def matrices(self) -> Iterator[LowRank]:
        alpha = self._value("adapter.lora.alpha")
        tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        if not tensors:
            raise not_an_adapter("it has no weights")
        for name, tensor in tensors.items():
            weight, _, side = name.rpartition(".")
            if side == "lora_a":
                partner = tensors[f"{weight}.lora_b"]
                a, b = (np.array(gguf.dequantize(part.data, part.tensor_type)) for part in (tensor, partner))
                yield _finite(LowRank(weight, a, b, alpha / b.shape[-1] if alpha else 1.0))
            elif side != "lora_b":
                raise unsupported_adapter(f"The adapter also changes {name}, which llama.cpp would ignore")

    def _value(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return field.contents() if field else None


def write_gguf(path: str, architecture: str, matrices: Iterator[LowRank]) -> None:
    """Write an adapter in llama.cpp's format, with each scale multiplied in. That has one alpha for all matrices."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for matrix in matrices:
        a, b = balanced_halves(matrix)
        writer.add_tensor(f"{matrix.name}.lora_a", a)
        writer.add_tensor(f"{matrix.name}.lora_b", b)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def balanced_halves(matrix: LowRank) -> tuple[Any, Any]:
    """Return the scaled factors in float16. They get equal magnitudes, since B's values are often too small for it."""
    largest_a, largest_b = np.abs(matrix.a).max(), np.abs(matrix.b).max() * abs(matrix.scale)
    factor = 2.0 ** round(math.log2(largest_b / largest_a) / 2) if largest_a and largest_b else 1.0
    return (matrix.a * factor).astype(np.float16), (matrix.b * (matrix.scale / factor)).astype(np.float16)


def _checked(matrix: LowRank) -> LowRank:
    if matrix.a.ndim != 2 or matrix.b.ndim != 2 or len(matrix.a) != matrix.b.shape[1]:
        raise not_an_adapter(f"the two factors of {matrix.name} do not fit together")
    return _finite(matrix)


def _finite(matrix: LowRank) -> LowRank:
    if not (np.isfinite(matrix.a).all() and np.isfinite(matrix.b).all() and math.isfinite(matrix.scale)):
        raise not_an_adapter(f"{matrix.name} has values that are not finite")
    return matrix
