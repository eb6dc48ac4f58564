"""Models that read images, pictures for them, and transformers' own way of running them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from modelserver_serving.weights.hashing import key_of
from tests.support.machine import DEV_CACHE
from tests.support.models import llama_cpp_source, weights

SMOLVLM = "hf://HuggingFaceTB/SmolVLM-256M-Instruct"

_TEXT = {"vocab_size": 49152 + 16, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1}
_TEXT |= {"max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_VISION = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
_QWEN_TOKENS = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
_QWEN_TOKENS |= {"video": "<|video_pad|>"}
_GEMMA_TOKENS = {"boi": "<start_of_image>", "image": "<image_soft_token>", "eoi": "<end_of_image>"}
_MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [6, 5, 5]}
_QWEN_PIXELS = {"size": {"shortest_edge": 64 * 64, "longest_edge": 1024 * 1024}}
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
# For each: its control tokens, its text and vision settings, and its image processor's.
TINY_VISION = {
    "gemma3": (
        _GEMMA_TOKENS,
        {"sliding_window": 32, "query_pre_attn_scalar": 32},
        {
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 224,
            "patch_size": 14,
            "vision_use_head": False,
            # llama.cpp takes square feed-forward matrices for those of an old file, and swaps them.
            "intermediate_size": 128,
        },
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 224, "width": 224}, **_HALF},
    ),
    "qwen2_vl": (
        _QWEN_TOKENS,
        {"rope_parameters": _MROPE},
        {"depth": 3, "num_heads": 2, "embed_dim": 64},
        {"image_processor_type": "Qwen2VLImageProcessor", **_QWEN_PIXELS, **_HALF},
    ),
    "qwen3_vl": (
        _QWEN_TOKENS,
        {"rope_parameters": _MROPE | {"mrope_interleaved": True}},
        {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0, 1]},
        {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, **_QWEN_PIXELS, **_HALF},
    ),
}
_TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{%- if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def tiny_vision(model_type):
    """Return a folder with a seeded random model of this type, and SmolLM2's tokenizer."""
    folder = DEV_CACHE / "tiny" / f"{model_type}-{key_of(Path(__file__).read_text())[:8]}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "preprocessor_config.json").exists():
            _write_tiny_vision(model_type, folder)
    return folder


def _write_tiny_vision(model_type, folder):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    tokens, text, vision, preprocessing = TINY_VISION[model_type]
    names = {f"{name}_token": token for name, token in tokens.items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights().path, extra_special_tokens=names)
    placeholder = tokens["boi"] if model_type == "gemma3" else "<|vision_start|><|image_pad|><|vision_end|>"
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.save_pretrained(folder)
    settings = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    if model_type == "gemma3":
        settings = {name.replace("_id", "_index"): token for name, token in settings.items()}
        settings["mm_tokens_per_image"] = 16
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 16}))
    config = transformers.AutoConfig.for_model(
        model_type, text_config=_TEXT | text, vision_config=_VISION | vision, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if model_type == "gemma3":  # It starts at zero.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    # Gemma's published files have this longer prefix, which is the one that the converter knows.
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): value for name, value in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))


def reference(folder):
    """Return transformers' own processor and model."""
    import torch
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    from modelserver_serving.runners.torch.load_projector import for_images_only

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    return for_images_only(PROCESSOR_MAPPING[type(model.config)]).from_pretrained(folder), model


def noise(width, height, seed=0):
    """Return a picture of coloured blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (-(-height // 8), -(-width // 8), 3), np.uint8)
    return Image.fromarray(blocks.repeat(8, 0).repeat(8, 1)[:height, :width])


def media_file(name):
    """Return one of the sample files in llama.cpp's source package: a newspaper's front page, and its text read out."""
    return llama_cpp_source("tools/mtmd/test-") / "tools/mtmd" / name


def headline():
    """Return a strip of that front page. SmolVLM cuts so narrow a picture into few tiles."""
    return Image.open(media_file("test-1.jpeg")).convert("RGB").crop((0, 110, 640, 270))


def encoded(picture, file_format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return file.getvalue()


def in_base64(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else encoded(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{in_base64(picture)}"


def image_part(picture):
    """Return a part of a chat message, for a picture, a file's bytes or an address."""
    return {"type": "image_url", "image_url": {"url": picture if isinstance(picture, str) else data_url(picture)}}
