"""Real models from the Hub, and tiny random ones of other architectures. All are cached between runs."""

import functools
import importlib
import shutil
import struct
import sys

import pytest
from filelock import FileLock

from modelserver_core.spec.resource import Spec
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.weights.cache import Cache
from modelserver_serving.weights.convert import tool as converter
from modelserver_serving.weights.hashing import key_of
from modelserver_serving.weights.obtain import obtain
from tests.support.machine import DEV_CACHE, MODEL_CACHE
from tests.support.manifests import SMOLLM2

# A real header, with no tensors and one key, before a megabyte of filler.
GGUF = b"GGUF" + struct.pack("<IQQQ20sIQ5s", 3, 0, 1, 20, b"general.architecture", 8, 5, b"llama")
GGUF += bytes(range(251)) * 4000
_SMALL = {"vocab_size": 49152, "hidden_size": 64, "num_hidden_layers": 4, "initializer_range": 0.2}
_ATTENTION = _SMALL | {"intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
_ATTENTION |= {"max_position_embeddings": 512}
TINY = {
    "full": ("llama", _ATTENTION),
    "sliding": ("olmo3", _ATTENTION | {"sliding_window": 16}),
    "softcap": ("gemma2", _ATTENTION | {"sliding_window": 16, "head_dim": 32}),
    "learned-positions": (
        "gpt2",
        {"vocab_size": 49152, "n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    ),
    "alibi": ("bloom", {"vocab_size": 49152, "hidden_size": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}),
    "hybrid": ("lfm2", _ATTENTION | {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}),
    "recurrent": ("mamba", _SMALL | {"state_size": 16}),
}
# These are left out of the tests that run on every kind in TINY.
_LATENT = {"kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32}
_SPECIAL = {
    "latent": ("deepseek_v3", _ATTENTION | _LATENT | _ROUTED | {"num_key_value_heads": 2}),
    "experts": ("gpt_oss", _ATTENTION | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}),
}
_ALL_TINY = TINY | _SPECIAL


def no_progress(*_):
    pass


def spec_of(model=SMOLLM2, **fields):
    return Spec.model_validate({"model": str(model), **fields})


def failure(function, *arguments, **fields):
    with pytest.raises(ModelServerError) as caught:
        function(*arguments, **fields)
    return caught.value.problem


def weights(model=SMOLLM2, **fields):
    return obtain(spec_of(model, **fields), MODEL_CACHE, no_progress)


@functools.cache
def llama_cpp_source(*prefixes):
    """A folder with the files of llama.cpp's tree whose paths start with one of `prefixes`."""
    folder = DEV_CACHE / f"{converter.RELEASE}-{key_of(*prefixes)[:8]}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            converter.unpack(converter.source_package(Cache(MODEL_CACHE), no_progress), prefixes, folder)
    return folder


def llama_cpp_models():
    """llama.cpp's folder of real chat templates and vocabularies."""
    return llama_cpp_source("models/") / "models"


def converter_module(name):
    """Import one of the packages that come with llama.cpp's converter."""
    folder = converter.converter_folder(Cache(MODEL_CACHE), no_progress)
    if str(folder) not in sys.path:
        sys.path[:0] = [str(folder / "gguf-py")]
        sys.path.append(str(folder))
        # The converter needs its own `gguf`, which is newer than the installed one.
        for installed in [module for module in sys.modules if module.partition(".")[0] == "gguf"]:
            del sys.modules[installed]
    return importlib.import_module(name)


def real_template(name):
    return (llama_cpp_models() / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def tiny(kind, **larger):
    """A folder with seeded random weights and SmolLM2's tokenizer."""
    folder = DEV_CACHE / "tiny" / f"{kind}-{key_of(_ALL_TINY[kind], larger)[:8]}"
    with FileLock(f"{folder}.lock"):
        if not (folder / "tokenizer.json").exists():
            _write_tiny(folder, kind, larger)
    return folder


def _write_tiny(folder, kind, larger):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = _ALL_TINY[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, bos_token_id=1, eos_token_id=2, pad_token_id=2, **settings | larger)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer_config.json", "tokenizer.json"):
        shutil.copy(weights().path / name, folder)
