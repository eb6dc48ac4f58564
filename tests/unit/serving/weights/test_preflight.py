"""Models that cannot be loaded are refused from their headers."""

import importlib.util
import json
import struct

import pytest

from modelserver_serving.weights.obtain import obtain
from modelserver_serving.weights.resolve import resolve
from tests.support.models import GGUF, failure, no_progress, spec_of
from tests.support.repositories import NEEDED_FILES, SAFETENSORS

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
MADE_UP = {"model_type": "made-up", "architectures": ["MadeUpForCausalLM"]}
ONLY_CONVERTIBLE = LLAMA | {"model_type": "own", "auto_map": {}}
BERT = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
BERT_RERANKER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "type_vocab_size": 2}
ROBERTA_RERANKER = {
    "model_type": "xlm-roberta",
    "architectures": ["XLMRobertaForSequenceClassification"],
    "type_vocab_size": 1,
}
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
SPEECH_TO_TEXT = {"model_type": "speech_to_text", "architectures": ["Speech2TextForConditionalGeneration"]}
SPEECH_TO_TEXT |= {"is_encoder_decoder": True}
WHISPER = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], "is_encoder_decoder": True}
CLIP = {"model_type": "clip", "architectures": ["CLIPModel"]}
VOXTRAL = {"model_type": "voxtral", "architectures": ["VoxtralForConditionalGeneration"]}
PICKLED_DENSE = {"modules.json": b"[]", "2_Dense/config.json": b"{}"}
DENSE = PICKLED_DENSE | {"2_Dense/model.safetensors": SAFETENSORS}
NO_TOKENIZER = {"tokenizer.json": None, "tokenizer_config.json": b"{}"}
Q4 = {"quantization": "Q4_K_M"}


def quantized(method):
    return LLAMA | {"quantization_config": {"quant_method": method}}


def add_model(hub, config, files=None, name="org/model"):
    """Add a repository. In `files`, None takes a file away."""
    files = NEEDED_FILES | {"config.json": json.dumps(config).encode()} | (files or {})
    hub.add(name, {name: content for name, content in files.items() if content is not None})


def add_gguf(hub, architecture, values):
    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    values = {"general.architecture": architecture} | values
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, len(values))
    for key, value in values.items():
        header += string(key)
        if isinstance(value, str):
            header += struct.pack("<I", 8) + string(value)
        elif isinstance(value, bool):
            header += struct.pack("<I?", 7, value)
        else:
            header += struct.pack("<II", 4, value)
    hub.add("org/model", {"model.gguf": header})


def plan(spec):
    """Do as the operator does: resolve without knowing the task, and then check it."""
    resolution = resolve(spec.model_copy(update={"task": "auto"}))
    resolution.check_task(spec.task)
    return resolution


@pytest.fixture
def as_in_the_image(monkeypatch):
    """Hides the optional packages that a developer may have."""
    find_spec = importlib.util.find_spec
    hidden = ("tiktoken", "mistral_common")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name in hidden else find_spec(name, *rest)
    )


@pytest.mark.parametrize(
    ("config", "fields", "reason", "words"),
    [
        (quantized("awq"), {}, "UnsupportedQuantization", "awq weights: name a GGUF"),
        (quantized("gptq"), {}, "UnsupportedQuantization", "gptq"),
        (quantized("compressed-tensors"), {}, "UnsupportedQuantization", "compressed-tensors"),
        (LLAMA | {"quantization_config": {"load_in_4bit": True}}, {}, "UnsupportedQuantization", "bitsandbytes"),
        (
            LLAMA | {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}},
            {},
            "UnsupportedQuantization",
            "mlx",
        ),
        (LLAMA | {"text_config": quantized("awq")}, Q4, "UnsupportedQuantization", "cannot convert awq"),
        (quantized("mxfp4"), Q4, "UnsupportedQuantization", "Q8_0"),
        (MADE_UP, {}, "UnsupportedArchitecture", "made-up is unknown: run an engine"),
        (MADE_UP, Q4, "UnsupportedArchitecture", "MadeUpForCausalLM: run an engine"),
        (MADE_UP | {"model_type": "llama"}, Q4, "UnsupportedArchitecture", "serve it with transformers"),
        (ONLY_CONVERTIBLE, {"backend": "transformers"}, "UnsupportedArchitecture", "set backend: llama-cpp"),
    ],
)
def test_refusal_names_what_would_work_and_downloads_no_weights(hub, cache_folder, config, fields, reason, words):
    add_model(hub, config)
    spec = spec_of("org/model", **fields)
    problem = failure(resolve, spec)
    assert problem.reason == reason
    assert words in problem.message
    assert failure(obtain, spec, cache_folder, no_progress, preflight=True) == problem
    assert not [path for path, _ in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        (LLAMA, {}),
        (LLAMA, Q4),
        (quantized("fp8"), {}),
        (quantized("mxfp4"), {}),
        (quantized("mxfp4"), {"quantization": "q8_0"}),
        (MADE_UP | {"text_config": LLAMA}, Q4),
    ],
)
def test_loadable_model_is_resolved(hub, config, fields):
    add_model(hub, config)
    assert resolve(spec_of("org/model", **fields)).converts == ("quantization" in fields)


def test_auto_takes_llama_cpp_for_a_model_that_only_it_knows(hub):
    add_model(hub, ONLY_CONVERTIBLE)
    resolution = resolve(spec_of("org/model"))
    assert (resolution.resolved.backend, resolution.converts) == ("llama-cpp", True)
    assert not resolve(spec_of("org/model"), for_sidecar=True).converts


def test_sidecar_may_load_what_our_backends_cannot(hub):
    add_model(hub, quantized("awq") | MADE_UP)
    assert resolve(spec_of("org/model"), for_sidecar=True).is_quantized
    assert failure(resolve, spec_of("org/model", **Q4), for_sidecar=True).reason == "UnsupportedQuantization"


def test_gguf_of_an_unknown_architecture_is_refused(hub):
    hub.add("org/model", {"model.gguf": GGUF.replace(b"llama", b"zebra", 1)})
    assert "does not know the architecture zebra" in failure(resolve, spec_of("org/model")).message


def test_draft_head_is_refused_whatever_its_name(hub):
    hub.add("org/model", {"model.gguf": GGUF.replace(b"\5" + bytes(7) + b"llama", b"\6" + bytes(7) + b"eagle3", 1)})
    assert "is a draft head" in failure(resolve, spec_of("org/model")).message


def test_sentence_model_is_known_by_its_modules_alone(hub):
    add_model(hub, LLAMA)
    assert resolve(spec_of("org/model")).architecture.generates
    hub.add("org/model", {"modules.json": b"[]"})
    assert not resolve(spec_of("org/model")).architecture.generates


@pytest.mark.parametrize(
    ("config", "files", "fields", "reason", "words"),
    [
        (T5, {}, {}, "UnsupportedTask", "t5 is an encoder-decoder model, which neither backend serves: run an engine"),
        (T5, {}, Q4, "UnsupportedTask", "encoder-decoder model, which neither backend serves: run an engine"),
        (WHISPER, {}, {"task": "generate"}, "UnsupportedTask", "Whisper model cannot serve"),
        (SPEECH_TO_TEXT, {}, {}, "UnsupportedTask", "encoder-decoder"),
        (SPEECH_TO_TEXT, {}, Q4, "UnsupportedArchitecture", "Speech2TextForConditionalGeneration: run an engine"),
        (WHISPER, {}, Q4, "UnsupportedArchitecture", "to serve it with transformers"),
        (CLIP, {}, {}, "UnsupportedTask", "clip is a model for images"),
        (BERT, {}, {"task": "generate"}, "UnsupportedTask", "cannot generate text: set spec.task to embed"),
        (BERT, {}, {"task": "generate"} | Q4, "UnsupportedTask", "cannot generate text: set spec.task to embed"),
        (BERT | {"architectures": ["BertForTokenClassification"]}, {}, {}, "UnsupportedTask", "task to embed"),
        (BERT, DENSE, Q4, "UnsupportedTask", "dense layers after pooling: remove spec.quantization"),
        (BERT, PICKLED_DENSE, {}, "NotAModel", "2_Dense are pickled"),
        (BERT_RERANKER, {}, {"backend": "llama-cpp"}, "UnsupportedTask", "serve it with transformers"),
        (LLAMA, {}, {"task": "rerank"}, "UnsupportedTask", "not a reranker: set spec.task to generate"),
        (LLAMA, {}, {"task": "rerank"} | Q4, "UnsupportedTask", "not a reranker"),
        (VOXTRAL, {}, {"backend": "transformers"}, "UnsupportedTask", "set backend: llama-cpp"),
        (LLAMA, NO_TOKENIZER, {}, "UnsupportedTokenizer", "no tokenizer files: name a GGUF"),
        (LLAMA, NO_TOKENIZER, Q4, "UnsupportedTokenizer", "no tokenizer files"),
        (LLAMA, NO_TOKENIZER | {"tekken.json": b"{}"}, Q4, "UnsupportedTokenizer", "mistral-common package: name a"),
        (LLAMA, NO_TOKENIZER | {"tiktoken.model": b"x"}, Q4, "UnsupportedTokenizer", "tiktoken package"),
    ],
)
def test_wrong_task_or_tokenizer_is_refused_before_the_download(
    hub, cache_folder, as_in_the_image, config, files, fields, reason, words
):
    add_model(hub, config, files)
    spec = spec_of("org/model", **fields)
    problem = failure(plan, spec)
    assert problem.reason == reason
    assert words in problem.message
    assert failure(obtain, spec, cache_folder, no_progress, preflight=True) == problem
    assert not list(cache_folder.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("config", "files", "fields"),
    [
        (BERT, DENSE, {}),
        (BERT, NO_TOKENIZER | {"vocab.txt": b"x"}, Q4),
        (BERT | {"architectures": ["BertForTokenClassification"]}, {}, {"task": "embed"}),
        (BERT | {"architectures": ["BertLMHeadModel"], "is_decoder": True}, {}, {}),
        (BERT_RERANKER, {}, {}),
        (BERT_RERANKER, {}, {"task": "embed"} | Q4),
        (ROBERTA_RERANKER, {}, Q4),
        (QWEN3, {}, {"task": "rerank"}),
        (QWEN3, {}, {"task": "rerank"} | Q4),
        (LLAMA, {}, {"task": "embed"}),
        (LLAMA, NO_TOKENIZER | {"tokenizer.model": b"x"}, Q4),
        (LLAMA, NO_TOKENIZER | {"tekken.json": b"{}"}, {}),
        (LLAMA, {"tekken.json": b"{}"}, Q4),
        (LLAMA, NO_TOKENIZER | {"tokenizer_config.json": b'{"tokenizer_class": "ByT5Tokenizer"}'}, {}),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, NO_TOKENIZER, Q4),
    ],
)
def test_model_that_can_serve_its_task_is_let_through(hub, as_in_the_image, config, files, fields):
    add_model(hub, config, files)
    assert plan(spec_of("org/model", **fields)).converts == ("quantization" in fields)


def test_auto_takes_llama_cpp_for_a_model_that_transformers_cannot_generate_with(hub):
    add_model(hub, VOXTRAL)
    assert plan(spec_of("org/model")).converts


def test_sidecar_may_serve_any_task(hub):
    add_model(hub, WHISPER, NO_TOKENIZER)
    assert resolve(spec_of("org/model"), for_sidecar=True).refused_tasks == {}


def test_causal_reranker_is_sized_as_an_encoder(hub):
    add_model(hub, QWEN3, name="org/Qwen3-Reranker-4B")
    add_model(hub, QWEN3, name="org/Qwen3-4B")
    assert not resolve(spec_of("org/Qwen3-Reranker-4B")).architecture.generates
    assert resolve(spec_of("org/Qwen3-4B")).architecture.generates


@pytest.mark.parametrize(
    ("architecture", "values", "task", "words"),
    [
        ("llama", {"tokenizer.ggml.model": "zebra"}, "auto", "the tokenizer zebra: name this model's safetensors"),
        ("llama", {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "zebra"}, "auto", "the pre-tokenizer zebra"),
        ("llama", {"tokenizer.ggml.model": "none"}, "auto", "has no tokenizer"),
        ("t5", {}, "auto", "encoder-decoder"),
        ("bert", {"bert.attention.causal": False}, "generate", "set spec.task to embed"),
        (
            "bert",
            {"bert.attention.causal": False, "bert.pooling_type": 4, "tokenizer.ggml.token_type_count": 2},
            "auto",
            "with the transformers backend",
        ),
        ("llama", {}, "rerank", "name a reranker's safetensors"),
    ],
)
def test_gguf_with_a_wrong_task_or_tokenizer_is_refused(hub, architecture, values, task, words):
    add_gguf(hub, architecture, values)
    assert words in failure(plan, spec_of("org/model", task=task)).message


@pytest.mark.parametrize(
    ("architecture", "values", "generates"),
    [
        ("llama", {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "llama-bpe"}, True),
        ("llama", {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "ignored-by-sentencepiece"}, True),
        ("bert", {"bert.attention.causal": False, "tokenizer.ggml.token_type_count": 2}, False),
        ("bert", {"bert.attention.causal": False, "bert.pooling_type": 4, "tokenizer.ggml.token_type_count": 1}, False),
        ("qwen3", {"qwen3.pooling_type": 4}, False),
    ],
)
def test_gguf_that_llama_cpp_can_serve_is_let_through(hub, architecture, values, generates):
    add_gguf(hub, architecture, values)
    assert plan(spec_of("org/model")).architecture.generates == generates


def test_conversion_gets_the_memory_to_stack_a_layers_experts(hub):
    add_model(hub, LLAMA | {"num_local_experts": 8, "intermediate_size": 14336, "hidden_size": 4096})
    assert resolve(spec_of("org/model", **Q4)).largest_tensor == 8 * 14336 * 4096
    assert resolve(spec_of("org/model")).largest_tensor == 6
