"""Each runner against its library's own plain path. docs/performance.md states the tolerances."""

import json
import shutil

import llama_cpp
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from modelserver_core.sizing.kv_cache import MIB, EngineSize, ResourceBudget
from modelserver_core.spec.status import ModelServerError
from modelserver_serving.engine import messages as m
from modelserver_serving.engine import parking
from modelserver_serving.engine.cost_model import CostModel
from modelserver_serving.engine.job import Job
from modelserver_serving.engine.scheduler import Scheduler
from modelserver_serving.runners.buffers import memory_buffer
from modelserver_serving.runners.interface import Chunk, StateSaver
from modelserver_serving.runners.kernels import open_kernels
from modelserver_serving.runners.llama import library, plugin
from modelserver_serving.runners.llama import load as llama_backend
from modelserver_serving.runners.machine import measure
from modelserver_serving.runners.torch import gpus
from modelserver_serving.runners.torch import load as torch_backend
from modelserver_serving.runners.torch.gpu_plan import StoredWeights
from modelserver_serving.runners.torch.sequential import SequentialRunner
from tests.support.jobs import RecordingJob, logit_error, run_jobs
from tests.support.manifests import SMOLLM2
from tests.support.models import TINY, spec_of, tiny, weights

# The largest difference in a step's logits, as a share of their range.
TOLERANCE = {"transformers": 1e-4, "llama-cpp": 5e-3, "llama-cpp q8_0": 6e-2}
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, counted the ships, and wrote their names in a book. "
    "In winter few came, so he listed the birds instead, and the colour of the sea, and what the wind had broken. "
)
# A backend, a kind of model, and "kernels" to run it on ours.
CASES = [
    *(("transformers", kind) for kind in ("real", *TINY)),
    *(("llama-cpp", kind) for kind in ("real", "full", "sliding", "hybrid", "recurrent")),
    *(("llama-cpp", kind, "kernels") for kind in ("real", "sliding", "hybrid")),
]
# One for each runner. The others are slow.
QUICK_CASES = [("transformers", "sliding"), ("transformers", "hybrid"), ("llama-cpp", "real", "kernels")]
LOADERS = {"llama-cpp": llama_backend, "transformers": torch_backend}
REAL_MODEL_FIELDS = {"llama-cpp": {"quantization": "q8_0"}, "transformers": {}}


class Subject:
    """One model, loaded twice: behind our runner as `model`, and by its library alone as `plain`."""

    def __init__(self, backend, kind, kernels=None):
        self.backend = backend
        self.kind = kind
        self.tolerance = TOLERANCE[backend]
        fields = {"backend": backend, "contextLength": 256, "maxConcurrency": 3, "engine": {"dtype": "float32"}}
        if (backend, kind) == ("llama-cpp", "real"):
            fields["quantization"] = "q8_0"
            self.tolerance = TOLERANCE["llama-cpp q8_0"]
        source = SMOLLM2 if kind == "real" else tiny(kind)
        path = weights(source, **fields).path
        spec = spec_of(source, **fields)
        self.kernels = open_kernels(spec) if kernels else None
        self.model = LOADERS[backend].load(spec, path, None, measure(spec), self.kernels)
        self.vocabulary = self.model.tokenizer.table()
        if backend == "llama-cpp":
            # On the same kernels. tests/kernels compares ours with llama.cpp's.
            with plugin.plugged_in(self.kernels, llama_cpp.llama_model_default_params(), path, measure(spec)):
                options = {"flash_attn": True, "logits_all": False, "verbose": False, "use_mmap": not self.kernels}
                self.plain = llama_cpp.Llama(str(path), n_ctx=256, **options)
        else:
            self.plain = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)

    def encode(self, text):
        return self.model.tokenizer.encode(text, False)

    def plain_greedy(self, prompt, count):
        if self.backend == "llama-cpp":
            self.plain.reset()
            return [token for token, _ in zip(self.plain.generate(prompt, temp=0), range(count), strict=False)]
        output = self.plain.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=count, min_new_tokens=count
        )
        return output[0, len(prompt) :].tolist()

    def plain_logits(self, prompt, output):
        """The logits before each token of `output`."""
        if self.backend == "transformers":
            with torch.inference_mode():
                return self.plain(torch.tensor([prompt + output[:-1]])).logits[0, -len(output) :].numpy()
        self.plain.reset()
        rows = []
        for tokens in [prompt, *([token] for token in output[:-1])]:
            self.plain.eval(tokens)
            rows.append(np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.plain.ctx, -1), (49152,)).copy())
        return np.array(rows)


def case_param(case):
    return pytest.param(case, id="-".join(case), marks=() if case in QUICK_CASES else pytest.mark.slow)


@pytest.fixture(scope="module", params=[case_param(case) for case in CASES])
def subject(request):
    return Subject(*request.param)


def generate(subject, scheduler, prompts, count, **sampling):
    """Generate `count` greedy tokens for all prompts together. Return the jobs, and the cached tokens of each."""
    settings = m.Sampling(temperature=0, **sampling)
    jobs = [
        RecordingJob(
            m.Generate(index, prompt, count, settings, ignore_eos=True), subject.vocabulary, None, subject.kernels
        )
        for index, prompt in enumerate(prompts)
    ]
    return jobs, run_jobs(scheduler, jobs)


def assert_agrees(subject, jobs):
    for job in jobs:
        expected = subject.plain_logits(job.request.prompt, job.tokens[len(job.request.prompt) :])
        assert logit_error(job, expected) < subject.tolerance


@pytest.fixture
def scheduler(subject):
    scheduler = Scheduler(subject.model.runner, speculate=False, kernels=subject.kernels)
    yield scheduler
    scheduler.cache.clear()


def test_greedy_output_alone_equals_the_librarys(subject, scheduler):
    prompt = subject.encode(TEXT)
    [job], _ = generate(subject, scheduler, [prompt], 24)
    assert job.tokens[len(prompt) :] == subject.plain_greedy(prompt, 24)


def test_restored_conversation_goes_on_as_if_it_had_never_left(subject, monkeypatch):
    runner = subject.model.runner
    if not isinstance(runner, StateSaver):
        assert isinstance(runner, SequentialRunner)
        return
    # A tiny model computes so quickly that parking would never pay.
    monkeypatch.setattr(CostModel, "prefill_seconds", lambda self, tokens: tokens)
    monkeypatch.setattr(parking, "MIN_PARKED_TOKENS", 16)
    parked = parking.Parking(runner, 2**30, memory_buffer)
    scheduler = Scheduler(runner, speculate=False, kernels=subject.kernels, parking=parked)
    [first], _ = generate(subject, scheduler, [subject.encode(TEXT)], 4)
    for number in range(runner.shape.sequences):
        generate(subject, scheduler, [subject.encode(f"{number}: {TEXT}")[:36]], 1)
    jobs, [cached] = generate(subject, scheduler, [first.tokens + subject.encode(" And then")], 8)
    scheduler.cache.clear()
    assert cached == parked.restored_tokens == len(first.tokens) - 1
    assert_agrees(subject, jobs)


@pytest.mark.parametrize("erases", [False, True], ids=["dropped", "erased"])
def test_answer_is_computed_afresh_after_logits_that_are_not_finite(subject, scheduler, monkeypatch, erases):
    runner = subject.model.runner
    run = runner.run
    first_positions = []

    def spoil_third_step(chunks):
        first_positions.append(chunks[0].start)
        logits = run(chunks)
        return [rows * np.nan for rows in logits] if len(first_positions) == 3 else logits

    monkeypatch.setattr(runner, "run", spoil_third_step)
    monkeypatch.setattr(runner, "reads_other_cells", erases)
    jobs, _ = generate(subject, scheduler, [subject.encode("Quite another story")], 5)
    assert first_positions[3] == 0
    assert len(jobs[0].rows) == 5
    assert_agrees(subject, jobs)


def test_logits_agree_with_batching_and_cache_hits(subject, scheduler):
    shared = subject.encode(TEXT)
    endings = ["One day", "Nobody read it, of course, until", "Then", "Years later a girl"]
    prompts = [shared + subject.encode(ending) for ending in endings] + [subject.encode("Quite another story")]
    firsts, cached = generate(subject, scheduler, prompts, 6)
    assert sorted(cached) == [0, 0, *[len(shared)] * 3]
    turns, cached = generate(subject, scheduler, [job.tokens + subject.encode(" And then?") for job in firsts[-2:]], 6)
    assert min(cached) > 0
    assert_agrees(subject, firsts + turns)


def test_logits_agree_however_a_step_is_split_into_microbatches(subject, scheduler):
    shared, other = subject.encode(TEXT * 4), subject.encode(TEXT[::-1])
    generate(subject, scheduler, [shared], 1)
    alike, _ = generate(subject, scheduler, [shared + other[start : start + 22] for start in range(3)], 2)
    unlike, _ = generate(subject, scheduler, [other[start : start + size] for start, size in enumerate((70, 9, 70))], 2)
    assert_agrees(subject, alike + unlike)


def test_logits_agree_when_a_prompt_branches_far_behind_the_window(subject, scheduler):
    prompt = subject.encode(TEXT * 4)
    for start in range(5):  # Enough tokens to make the KV cache reuse its cells.
        generate(subject, scheduler, [prompt[start:]], 2)
    jobs, _ = generate(subject, scheduler, [prompt[start:40] + subject.encode(" Elsewhere") for start in (2, 3, 4)], 4)
    assert_agrees(subject, jobs)


def test_logits_agree_with_accepted_and_rejected_draft_tokens(subject, monkeypatch):
    runner = subject.model.runner
    run = runner.run
    output_counts = []

    def recording_run(chunks):
        output_counts.extend(chunk.outputs for chunk in chunks)
        return run(chunks)

    monkeypatch.setattr(runner, "run", recording_run)
    monkeypatch.setattr(CostModel, "best_draft_count", lambda self, decodes, probabilities: len(probabilities))
    scheduler = Scheduler(runner, speculate=True, kernels=subject.kernels)
    # With three words to choose from, even a random model repeats itself, and not always alike.
    words = subject.encode(" red green blue")
    prompts = [words * 8, words[::-1] * 3 + words * 3]
    jobs, _ = generate(subject, scheduler, prompts, 24, logit_bias=dict.fromkeys(words, 100.0))
    scheduler.cache.clear()
    has_speculated = max(output_counts) > 1
    assert has_speculated == runner.shape.can_truncate
    assert_agrees(subject, jobs)


def test_ordinary_attention_models_get_the_fast_path(subject):
    slow_kinds = ["hybrid", "recurrent"]
    if subject.backend == "transformers":
        slow_kinds += ["softcap", "alibi"]
    assert subject.model.runner.shape.can_truncate == (subject.kind not in slow_kinds)


def load_real_model(backend, budget=None, **fields):
    fields |= REAL_MODEL_FIELDS[backend]
    spec = spec_of(**fields)
    return LOADERS[backend].load(spec, weights(**fields).path, None, budget or measure(spec))


@pytest.mark.parametrize(
    ("backend", "limit_mib"), [("llama-cpp", 500), pytest.param("transformers", 1100, marks=pytest.mark.slow)]
)
def test_kv_cache_shrinks_with_the_memory_limit(backend, limit_mib):
    shape = load_real_model(backend, ResourceBudget(1, limit_mib * MIB, True)).runner.shape
    assert 256 <= shape.context_length == shape.cache_tokens < 8192
    with pytest.raises(ModelServerError, match="raise the memory limit"):
        load_real_model(backend, ResourceBudget(1, 300 * MIB, True))


def test_model_with_missing_weights_is_refused_rather_than_filled_with_noise(tmp_path):
    folder = shutil.copytree(tiny("full"), tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 4', '"num_hidden_layers": 5'))
    with pytest.raises(ModelServerError, match="lacks weights"):
        torch_backend.load(spec_of(), folder, None, measure(spec_of()))


def test_pickle_named_by_a_safetensors_index_is_never_opened(tmp_path):
    folder = shutil.copytree(tiny("full"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "weights.bin")
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "weights.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelServerError, match="not safetensors"):
        torch_backend.load(spec_of(), folder, None, measure(spec_of()))


def test_positions_are_encoded_anew_when_a_sequence_outgrows_the_short_scale():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    settings = TINY["full"][1] | {"original_max_position_embeddings": 16, "rope_parameters": rope}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("phi3", **settings)).eval()
    runner = SequentialRunner(model, EngineSize(64, 1, 64, 2, 64, 8))
    tokens = list(range(100, 124))
    rows = [runner.run([Chunk(0, start, tokens[start : start + 12], 1, [])])[0] for start in (0, 12)]
    with torch.inference_mode():
        assert rows[1][0] == pytest.approx(model(torch.tensor([tokens])).logits[0, -1].numpy(), abs=1e-3)


GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
HAS_GPU = {"llama-cpp": lambda: bool(library.gpus()), "transformers": torch.cuda.is_available}


@pytest.mark.parametrize("backend", HAS_GPU)
def test_missing_gpu_is_an_error_and_not_the_cpu(backend):
    if HAS_GPU[backend]():
        pytest.skip("this machine has a GPU")
    with pytest.raises(ModelServerError, match="A GPU was asked for"):
        load_real_model(backend, **GPU)


def test_gguf_too_large_for_its_gpu_names_the_setting_that_helps(monkeypatch):
    monkeypatch.setattr(library, "gpus", lambda: [library.Gpu("small", 0, None)])
    monkeypatch.setattr(llama_cpp, "llama_model_load_from_file", lambda *_: None)
    monkeypatch.setattr(library, "last_errors", lambda: "error loading model: unable to allocate CUDA0 buffer")
    with pytest.raises(ModelServerError, match=r"spec\.engine\.gpuLayers") as raised:
        load_real_model("llama-cpp", **GPU)
    assert raised.value.problem.reason == "InsufficientMemory"


def test_safetensors_too_large_for_their_gpu_name_the_setting_that_helps(monkeypatch):
    def run_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    spec = spec_of(engine={"dtype": "float32"}, **GPU)
    folder = tiny("full")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", run_out_of_memory)
    with pytest.raises(ModelServerError, match=r"spec\.quantization") as raised:
        torch_backend.load(spec, folder, None, measure(spec))
    assert raised.value.problem.reason == "InsufficientMemory"


@pytest.mark.slow
def test_weights_that_two_gpus_cannot_hold_are_not_served_from_the_disk(monkeypatch):
    def load_model(dtype, device_map, max_memory):
        assert max_memory == {0: 9000, 1: 9000}
        # The CPU stands in for GPUs that are too small.
        return AutoModelForCausalLM.from_pretrained(folder, device_map=device_map, max_memory={"cpu": 9000})

    folder = tiny("full")
    monkeypatch.setattr(gpus, "_free_bytes", lambda: [10_000, 10_000])
    with pytest.raises(ModelServerError, match="do not fit on the GPU"):
        gpus.load_onto_gpus(load_model, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "expected"), [(1, torch.float16), (1e5, torch.float32)])
def test_float16_is_given_up_only_if_the_model_overflows_in_it(scale, expected):
    def load_model(dtype):
        model = AutoModelForCausalLM.from_pretrained(tiny("full"), dtype=dtype)
        model.model.layers[0].mlp.down_proj.weight.data *= scale
        return model

    assert gpus.load_in_working_dtype(load_model, ["float16", "float32"], [100, 200, 300]).dtype == expected


@pytest.mark.slow
def test_stored_dtype_is_read_from_the_weights():
    assert gpus.read_stored_weights(tiny("full"), is_quantized=False).is_float32
    assert gpus.read_stored_weights(weights().path, is_quantized=False) == StoredWeights(134_515_008, False, False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_float32_model_stays_float32_on_the_gpu():
    spec = spec_of(contextLength=256, **GPU)
    model = torch_backend.load(spec, tiny("full"), None, measure(spec)).runner._model
    assert (model.dtype, model.device.type) == (torch.float32, "cuda")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_model_is_spread_over_the_gpus_and_still_runs_packed():
    runner = load_real_model("transformers", resources={"limits": {"nvidia.com/gpu": 2}}).runner
    assert len({weight.device for weight in runner._model.parameters()}) > 1
    assert runner.shape.can_truncate


@pytest.mark.parametrize("backend", HAS_GPU)
def test_model_answers_from_the_gpu(backend):
    if not HAS_GPU[backend]():
        pytest.skip("needs a GPU")
    model = load_real_model(backend, **GPU)
    prompt = model.tokenizer.encode("The capital of France is", True)
    job = Job(m.Generate(0, prompt, 16, m.Sampling(temperature=0)), model.tokenizer.table())
    scheduler = Scheduler(model.runner, speculate=True)
    scheduler.add(job)
    while not scheduler.is_idle:
        scheduler.step()
    answer = model.tokenizer.decode(job.tokens[len(prompt) :])
    assert model.device != "cpu"
    assert "capital" in answer or "Paris" in answer
