"""The names that a model has on the Hugging Face Hub, by which clients often ask for it."""

from collections.abc import Mapping
from typing import Any

from modelserver_core.protocol.ollama import DEFAULT_TAG
from modelserver_core.spec.reference import HubReference, parse_reference

_PREFIXES = ("hf://", "hf.co/", "huggingface.co/")


def hub_names(spec: Mapping[str, Any]) -> list[str]:
    """Return the model's repository, without and with its quantization, as `normalize_hub_name` spells them."""
    try:
        reference = parse_reference(spec.get("model", ""))
    except ValueError:  # A provider's name.
        return []
    if not isinstance(reference, HubReference):
        return []
    names = [reference.repo]
    if quantization := spec.get("quantization") or reference.quantization:
        names.append(f"{reference.repo}:{quantization}")
    return [name.lower() for name in names]


def normalize_hub_name(name: str) -> str:
    name = name.lower().removesuffix(DEFAULT_TAG)
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    return name
