"""Tells from a model's headers whether it has an image encoder that its backend can use, and how large that is."""

from modelserver_core.sizing.resolution import ImageEncoder
from modelserver_serving.weights.headers import Header
from modelserver_serving.weights.preflight.known import KNOWN
from modelserver_serving.weights.selection import Selection

# These cut an image into tiles of one size. The others encode it whole, at a size that follows the image's.
_TILING_MODEL_TYPES = ("gemma3", "idefics3", "internvl", "llava", "smolvlm")
_TILING_PROJECTOR_TYPES = ("gemma3", "idefics3", "internvl", "mlp")
_PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def find_in_repository(selection: Selection, config: Header) -> ImageEncoder | None:
    """Return the image encoder of a model in safetensors, if the backend that `selection` is for can use it."""
    if not any(selection.path_of(name) in selection.files for name in _PREPROCESSOR_FILES):
        return None
    if selection.action == "convert":
        is_usable = any(name in KNOWN["classes_with_projector"] for name in config.get("architectures") or ())
    else:
        is_usable = config.get("model_type") in KNOWN["types_that_read_images"]
    return from_config(config) if is_usable else None


def from_config(config: Header) -> ImageEncoder | None:
    """Read the image encoder's dimensions from a config.json."""
    vision = config.get("vision_config")
    if not isinstance(vision, dict):
        return None

    def get(*synonyms: str) -> int:
        return next((vision[name] for name in synonyms if isinstance(vision.get(name), int)), 0)

    return ImageEncoder(
        width=get("embed_dim", "hidden_size"),
        layers=get("num_hidden_layers", "depth") or 12,
        patch_size=get("patch_size"),
        tile_size=get("image_size") if config.get("model_type") in _TILING_MODEL_TYPES else 0,
    )


def from_gguf(header: Header, file_bytes: int) -> ImageEncoder | None:
    """Read the image encoder's dimensions from a projector's header. Some projectors are for audio alone."""
    if not header.get("clip.has_vision_encoder"):
        return None
    is_tiling = header.get("clip.projector_type") in _TILING_PROJECTOR_TYPES
    return ImageEncoder(
        width=header.get("clip.vision.embedding_length", 0),
        layers=header.get("clip.vision.block_count", 0),
        patch_size=header.get("clip.vision.patch_size", 0),
        tile_size=header.get("clip.vision.image_size", 0) if is_tiling else 0,
        file_bytes=file_bytes,
    )
