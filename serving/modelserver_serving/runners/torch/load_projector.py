"""Opens the processor of a model that reads images, and tests that our way of encoding them suits the model."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from modelserver_serving.runners.interface import InvalidInputError
from modelserver_serving.runners.torch.projector import TransformersProjector

log = logging.getLogger(__name__)

# These read images through cross-attention, or with all of the prompt attending both ways.
_UNSUPPORTED_MODEL_TYPES = ("idefics", "mllama", "paligemma")


def can_read_images(config: Any) -> bool:
    """Whether the model has an image encoder whose embeddings take the place of tokens."""
    has_class = type(config) in transformers.AutoModelForImageTextToText._model_mapping
    has_encoder = getattr(config, "vision_config", None) is not None and hasattr(config, "image_token_id")
    # LongRoPE computes a sequence again when it grows long, and the embeddings are gone by then.
    has_long_rope = "'longrope'" in str(getattr(config.get_text_config(), "rope_parameters", ""))
    return has_class and has_encoder and not has_long_rope and config.model_type not in _UNSUPPORTED_MODEL_TYPES


def load_projector(model: Any, tokenizer: Any, path: Path, loading: dict[str, Any]) -> TransformersProjector | None:
    """Return the image encoder, or None if its processor does not work here. `tokenizer` may get its chat template."""
    try:
        processor = for_images_only(PROCESSOR_MAPPING[type(model.config)]).from_pretrained(path, **loading)
        projector = TransformersProjector(model, processor)
        projector.prepare(np.zeros((64, 64, 3), np.uint8))
    except (ImportError, OSError, LookupError, AttributeError, TypeError, ValueError, InvalidInputError) as error:
        log.warning("The model reads only text, since its image processor does not load: %s", error)
        return None
    tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
    return projector


def for_images_only(processor_class: Any) -> Any:
    """Return a subclass without the part for videos, which needs torchvision."""
    attributes = [name for name in processor_class.get_attributes() if name != "video_processor"]

    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(lambda _: attributes)})
