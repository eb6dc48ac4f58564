"""Extracts from a model's metadata the dimensions that decide how much memory it needs."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from modelserver_core.sizing.kv_cache import DEFAULT_CONTEXT_CAP
from modelserver_core.sizing.resolution import Architecture, task_of_class
from modelserver_core.sizing.windowed_cache import FULL_LAYER_PERIODS
from modelserver_serving.weights.headers import Header

# A header is untrusted, and may claim any number of layers.
_MAX_LAYERS = 4096
# llama.cpp caches these models' keys and values at full width, although they use latent attention.
_TYPES_WITHOUT_LATENT_CACHE = ("minicpm3", "plm")
# Of the architectures with a windowed cache, those whose model type has another name.
_GGUF_ARCHITECTURE_BY_MODEL_TYPE = {"gpt_oss": "gpt-oss", "olmo3": "olmo2"}


class _CachedLayer(NamedTuple):
    """A layer that has a KV cache of its own."""

    token_values: int
    is_sliding: bool


def from_gguf(header: Header) -> Architecture:
    """Read the architecture from a GGUF file's metadata."""
    name = header["general.architecture"]

    def get(key: str, default: Any = 0) -> Any:
        return header.get(f"{name}.{key}", default)

    # The layers that predict further tokens are not loaded.
    layers = get("block_count") - get("nextn_predict_layers")
    width = get("embedding_length")
    heads = max(_per_layer(get("attention.head_count"), layers), default=0)

    head_width = width // heads if heads else 0
    key_width = get("attention.key_length", head_width)
    # With latent attention (MLA), the values are a part of the keys.
    value_width = 0 if get("attention.key_length_mla") else get("attention.value_length", head_width)
    sliding_width = get("attention.key_length_swa", key_width) + get("attention.value_length_swa", value_width)

    sliding_layers = _sliding_layers(get("attention.sliding_window_pattern", FULL_LAYER_PERIODS.get(name, 1)), layers)
    kv_heads_by_layer = _per_layer(get("attention.head_count_kv", heads), layers)
    # The last layers may read the KV cache of earlier ones, and have none of their own.
    layers_with_cache = layers - int(get("attention.shared_kv_layers"))
    cached = []
    for layer, kv_heads in enumerate(kv_heads_by_layer[:layers_with_cache]):
        is_recurrent = not kv_heads or (layer + 1) % get("full_attention_interval", 1) != 0
        if not is_recurrent:
            values = kv_heads * (sliding_width if layer in sliding_layers else key_width + value_width)
            # Sparse attention caches one more key, by which it picks the tokens to attend to.
            values += get("attention.indexer.key_length")
            cached.append(_CachedLayer(values, layer in sliding_layers))

    state_per_layer = get("ssm.inner_size") * (get("ssm.state_size") + get("ssm.conv_kernel"))
    state_per_layer += width * (get("shortconv.l_cache") + get("wkv.head_size"))
    # If all layers have attention, a state is in all of them too.
    recurrent_layers = layers - len(cached) or layers

    return Architecture(
        generates=not get("pooling_type") and get("attention.causal", True),
        trained_context=get("context_length"),
        vocabulary_size=len(header.get("tokenizer.ggml.tokens", ())),
        layers=layers,
        width=width,
        feed_forward_width=_largest(get("expert_feed_forward_length") or get("feed_forward_length")),
        heads=heads,
        has_window=bool(get("attention.sliding_window")),
        token_values=sum(layer.token_values for layer in cached),
        window_tokens=get("attention.sliding_window") if name in FULL_LAYER_PERIODS else 0,
        window_values=sum(layer.token_values for layer in cached if layer.is_sliding),
        state_values=recurrent_layers * state_per_layer,
    )


def _per_layer(value: Any, layers: int) -> list[int]:
    """Return a value for each layer. GGUF stores a single value where all layers agree."""
    if isinstance(value, list):
        return value
    return [value] * min(layers, _MAX_LAYERS)


def _sliding_layers(pattern: Any, layers: int) -> set[int]:
    """Return the layers with a sliding window. `pattern` has a flag for each layer, or is the period of the others."""
    if isinstance(pattern, list):
        return {layer for layer, is_sliding in enumerate(pattern) if is_sliding}
    return {layer for layer in range(min(layers, _MAX_LAYERS)) if not pattern or (layer + 1) % pattern}


def from_config(config: Header, sentence_config: Header | None, for_llama_cpp: bool) -> Architecture:
    """Read the architecture from a config.json. Only a sentence-transformers repository has a `sentence_config`."""
    if config.get("model_type") == "whisper":
        return _from_whisper_config(config)
    text_config = config.get("text_config") or config

    def get(*synonyms: str) -> Any:
        return _first_set(text_config, *synonyms)

    layers = get("num_hidden_layers", "n_layer", "n_layers")
    width = get("hidden_size", "n_embd", "d_model", "dim")
    heads = get("num_attention_heads", "n_head", "n_heads")
    model_type = str(get("model_type")).removesuffix("_text")
    gguf_name = _GGUF_ARCHITECTURE_BY_MODEL_TYPE.get(model_type, model_type)

    layer_types = _layer_types(text_config, layers, FULL_LAYER_PERIODS.get(gguf_name, 1)) if heads else []
    attention_layers = [layer for layer, kind in enumerate(layer_types) if "attention" in kind and "linear" not in kind]
    overrides_by_layer = {int(key): value for key, value in (get("per_layer_config") or {}).items()}
    cached = []
    for layer in attention_layers:
        if layer < layers - get("num_kv_shared_layers"):
            settings = _layer_settings(text_config, layer_types[layer], overrides_by_layer.get(layer, {}))
            values = _token_values(settings, width, heads, for_llama_cpp)
            cached.append(_CachedLayer(values, is_sliding=layer_types[layer] == "sliding_attention"))

    has_state = bool(layer_types or get("state_size"))
    state_per_layer = _state_values(text_config, width) if has_state else 0

    # A nested text_config omits values that equal its class's defaults, so a missing context length is unknown.
    # In a flat config, a missing one means that the model has no limit.
    fallback_context = DEFAULT_CONTEXT_CAP if text_config is config else 0
    model_classes = config.get("architectures") or [""]
    return Architecture(
        generates=task_of_class(model_classes[0]) == "generate" and sentence_config is None,
        trained_context=get("max_position_embeddings", "n_positions", "max_seq_len") or fallback_context,
        usual_context=(sentence_config or {}).get("max_seq_length") or 0,
        vocabulary_size=get("vocab_size"),
        layers=layers,
        width=width,
        feed_forward_width=_largest(get("moe_intermediate_size", "intermediate_size")),
        heads=heads,
        has_window=bool(get("sliding_window")) and text_config.get("use_sliding_window") is not False,
        token_values=sum(layer.token_values for layer in cached),
        window_tokens=get("sliding_window") if gguf_name in FULL_LAYER_PERIODS else 0,
        window_values=sum(layer.token_values for layer in cached if layer.is_sliding),
        state_values=max(0, layers - len(attention_layers)) * state_per_layer,
    )


def _from_whisper_config(config: Header) -> Architecture:
    return Architecture(
        generates=False,
        transcribes=True,
        trained_context=_first_set(config, "max_target_positions"),
        vocabulary_size=_first_set(config, "vocab_size"),
        layers=_first_set(config, "decoder_layers"),
        width=_first_set(config, "d_model"),
        heads=_first_set(config, "encoder_attention_heads"),
    )


def _first_set(settings: Header, *synonyms: str) -> Any:
    for name in synonyms:
        if settings.get(name):
            return settings[name]
    return 0


def _largest(size: int | list[int]) -> int:
    """Return a size that some headers give for each layer."""
    return max(size, default=0) if isinstance(size, list) else size


def _layer_types(config: Header, layers: int, default_period: int) -> list[str]:
    """Return the kind of each layer, as transformers names it. Older configs do not list them."""
    if listed := _first_set(config, "layer_types", "layers_block_type"):
        return list(listed[:_MAX_LAYERS])
    indexes = range(min(layers, _MAX_LAYERS))
    if attention_layers := config.get("full_attn_idxs"):
        return ["full_attention" if layer in attention_layers[:_MAX_LAYERS] else "conv" for layer in indexes]
    if interval := config.get("full_attention_interval"):
        return ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in indexes]
    period = config.get("sliding_window_pattern")
    sliding_layers = _sliding_layers(period if isinstance(period, int) else default_period, layers)
    return ["sliding_attention" if layer in sliding_layers else "full_attention" for layer in indexes]


def _layer_settings(config: Header, kind: str, overrides: Header) -> Mapping[str, Any]:
    """Return the config as it applies to one layer. Gemma 4's full-attention layers have other heads than the rest."""
    if kind == "full_attention" and "global_head_dim" in config and not overrides:
        kv_heads = _first_set(config, "num_global_key_value_heads", "num_key_value_heads")
        overrides = {"head_dim": config["global_head_dim"], "num_key_value_heads": kv_heads}
    return ChainMap(overrides, config)


def _state_values(config: Header, width: int) -> int:
    """Return how many numbers one recurrent layer's state holds."""

    def get(*synonyms: str) -> int:
        return int(_first_set(config, *synonyms))

    if get("conv_L_cache"):
        return width * get("conv_L_cache")
    # A state-space layer is twice as wide inside. Like linear attention, it starts with a convolution over 4 tokens.
    state_space_values = 2 * width * (get("state_size", "mamba_d_state") + 4)
    linear_attention_values = get("linear_num_value_heads") * get("linear_key_head_dim") * get("linear_value_head_dim")
    return state_space_values + linear_attention_values


def _token_values(settings: Mapping[str, Any], width: int, heads: int, for_llama_cpp: bool) -> int:
    """Return how many numbers one layer's KV cache holds for one token."""

    def get(name: str) -> Any:
        return settings.get(name) or 0

    if for_llama_cpp and get("kv_lora_rank") and get("model_type") not in _TYPES_WITHOUT_LATENT_CACHE:
        return int(get("kv_lora_rank") + get("qk_rope_head_dim") + get("index_head_dim"))
    head_width = get("head_dim") or width // heads
    latent_attention_width = get("qk_nope_head_dim") + get("qk_rope_head_dim") + get("v_head_dim")
    key_value_width = latent_attention_width or 2 * head_width
    kv_heads = get("num_key_value_heads") or heads
    return int(kv_heads * key_value_width)
