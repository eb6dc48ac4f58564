"""Finds a model that Ollama has downloaded, so that its file can be served where it is."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from modelserver_core.protocol.ollama import DEFAULT_TAG
from modelserver_core.spec.status import ModelServerError

_PART = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
_NAME = re.compile(rf"(?P<path>(?:{_PART}/){{0,2}}{_PART})(?::(?P<tag>{_PART}))?")
_DEFAULT_PATH = ["registry.ollama.ai", "library"]
# The second is that of Ollama's service on Linux.
_USUAL_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_LAYER_PREFIX = "application/vnd.ollama.image."
_DEFAULTS_BY_PARAMETER = {"temperature": "temperature", "top_k": "topK", "top_p": "topP", "min_p": "minP"}


def find_spec(name: str) -> dict[str, object] | None:
    """Return a spec for the model that `ollama list` shows under `name`, or None if there is none."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    given = match["path"].split("/")
    path = _DEFAULT_PATH[: 3 - len(given)] + given
    configured = os.environ.get("OLLAMA_MODELS")
    for folder in [configured] if configured else _USUAL_FOLDERS:
        store = Path(folder).expanduser().absolute()
        manifest = store.joinpath("manifests", *path, match["tag"] or "latest")
        if os.path.isfile(manifest):
            try:
                return _to_spec(name, _layer_files(manifest, store))
            except (OSError, ValueError, LookupError, TypeError) as error:
                message = f"Ollama's files for {name} cannot be read ({error!r}): give the GGUF file's path instead."
                raise ModelServerError("NotAModel", message) from None
    return None


def _layer_files(manifest: Path, store: Path) -> dict[str, Path]:
    """Return the file of each kind of layer, such as `model` or `system`."""
    layers = json.loads(manifest.read_bytes())["layers"]
    return {
        layer["mediaType"].removeprefix(_LAYER_PREFIX): store / "blobs" / layer["digest"].replace(":", "-")
        for layer in layers
    }


def _to_spec(name: str, files: dict[str, Path]) -> dict[str, object]:
    if "adapter" in files:
        message = f"{name} has an adapter: write a manifest with the model {files['model']}, and {files['adapter']}"
        raise ModelServerError("InvalidSpec", f"{message} under `adapters`.")
    if "projector" in files:
        print(f"warning: {name} will read only text. For images, take the model from Hugging Face.", file=sys.stderr)
    parameters: dict[str, Any] = json.loads(files["params"].read_bytes()) if "params" in files else {}
    defaults = {field: parameters[key] for key, field in _DEFAULTS_BY_PARAMETER.items() if key in parameters}
    if "system" in files:
        defaults["system"] = files["system"].read_text(encoding="utf-8")
    served_name = name.removesuffix(DEFAULT_TAG)
    spec: dict[str, object] = {"model": str(files["model"]), "servedName": served_name, "defaults": defaults}
    if "num_ctx" in parameters:
        spec["contextLength"] = parameters["num_ctx"]
    return spec
