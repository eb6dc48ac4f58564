"""The replies of Ollama's API that describe models. Both pods and the gateway write them."""

import hashlib
from datetime import UTC, datetime
from typing import NotRequired

from typing_extensions import TypedDict

from modelserver_core.protocol.description import Description

DEFAULT_TAG = ":latest"
"""Ollama's clients add this to a name that has no tag."""
API_VERSION = "0.12.11"
"""Clients decide by this number which features to use, so it is that of the Ollama whose API is served, not ours."""
# Clients find the context length under a key that begins with the architecture's name, whatever that is.
_ARCHITECTURE = "modelserver"
_FORMAT_BY_BACKEND = {"llama-cpp": "gguf", "transformers": "safetensors"}
_NEVER = "9999-01-01T00:00:00Z"


class OllamaVersion(TypedDict):
    version: str


class OllamaModelDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class OllamaModel(TypedDict):
    name: str
    model: str
    modified_at: str
    size: int
    digest: str
    details: OllamaModelDetails
    expires_at: NotRequired[str]
    size_vram: NotRequired[int]
    context_length: NotRequired[int]


class OllamaModelList(TypedDict):
    models: list[OllamaModel]


class OllamaModelInfo(TypedDict):
    modified_at: str
    details: OllamaModelDetails
    capabilities: list[str]
    model_info: dict[str, str | int]
    template: str
    parameters: str
    modelfile: str


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def listed_model(name: str, created: int, description: Description | None) -> OllamaModel:
    """Return an entry of /api/tags."""
    tagged_name = name if ":" in name else name + DEFAULT_TAG
    return {
        "name": tagged_name,
        "model": tagged_name,
        "modified_at": timestamp(created),
        "size": 0,
        "digest": hashlib.sha256(tagged_name.encode()).hexdigest(),
        "details": _details(description),
    }


def loaded_model(name: str, created: int, description: Description | None, sleeps_at: float | None) -> OllamaModel:
    """Return an entry of /api/ps."""
    entry = listed_model(name, created, description)
    entry["expires_at"] = timestamp(sleeps_at) if sleeps_at else _NEVER
    entry["size_vram"] = 0
    entry["context_length"] = description.context_length if description else 0
    return entry


def model_info(created: int, description: Description) -> OllamaModelInfo:
    """Return the reply of /api/show."""
    info: dict[str, str | int] = {"general.architecture": _ARCHITECTURE}
    if description.context_length:
        info[f"{_ARCHITECTURE}.context_length"] = description.context_length
    generates = description.task == "generate"
    capabilities = {
        "completion": generates,
        "tools": generates,
        "vision": description.reads_images,
        "thinking": description.reasons,
        "insert": description.fills_in_the_middle,
        "embedding": description.task == "embed",
    }
    return {
        "modified_at": timestamp(created),
        "details": _details(description),
        "capabilities": [name for name, is_present in capabilities.items() if is_present],
        "model_info": info,
        # Older clients learn of tools by looking for this word in the template.
        "template": "{{ .Tools }}{{ .Prompt }}" if generates else "{{ .Prompt }}",
        "parameters": "",
        "modelfile": "",
    }


def _details(description: Description | None) -> OllamaModelDetails:
    return {
        "parent_model": "",
        "format": _FORMAT_BY_BACKEND.get(description.backend, "") if description else "",
        "family": _ARCHITECTURE,
        "families": [_ARCHITECTURE],
        "parameter_size": "",
        "quantization_level": "",
    }
