"""Adapters on each runner, against PEFT's own logits."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from modelserver_serving.engine import messages as m
from modelserver_serving.engine.adapters import LoadedAdapters
from modelserver_serving.engine.scheduler import Scheduler
from modelserver_serving.runners.interface import InvalidInputError
from modelserver_serving.runners.kernels import open_kernels
from modelserver_serving.runners.llama import load as llama_backend
from modelserver_serving.runners.machine import measure
from modelserver_serving.runners.torch import load as torch_backend
from tests.support.adapters import random_adapter, with_peft
from tests.support.families import FAMILIES
from tests.support.family_files import tiny_repository
from tests.support.jobs import RecordingJob, logit_error, run_jobs
from tests.support.machine import best_kernels
from tests.support.models import llama_cpp_source, spec_of, tiny, weights

TEXT = "The lighthouse keeper climbed the stairs each evening, counted the ships, and wrote their names in a book."
VARIED = {"use_rslora": True, "rank_pattern": {"v_proj": 3, "down_proj": 20}, "alpha_pattern": {"k_proj": 40}}
# A backend, a kind of model or a family, and "kernels" to run it on ours.
QUICK_CASES = [("transformers", "full"), ("llama-cpp", "full"), ("llama-cpp", "full", "kernels")]
SLOW_CASES = [
    *(("transformers", kind) for kind in ("real", "sliding", "softcap", "learned-positions")),
    *(("llama-cpp", kind, "kernels") for kind in ("real", "sliding", "Qwen3", "Gemma 3", "Phi")),
]


class Subject:
    """A model behind our runner."""

    def __init__(self, backend, kind, kernels=None):
        family = next((family for family in FAMILIES if family.name == kind), None)
        self.base = weights().path if kind == "real" else tiny_repository(family) if family else tiny(kind)
        self.strength = 0.15 if kind == "real" else 0.1
        self.tolerance = 1e-4 if backend == "transformers" else 2e-2
        fields = {"backend": backend, "contextLength": 256, "maxConcurrency": 5, "engine": {"dtype": "float32"}}
        spec = spec_of(self.base, **fields)
        self.kernels = open_kernels(spec) if kernels else None
        loader = torch_backend if backend == "transformers" else llama_backend
        self.model = loader.load(spec, weights(self.base, **fields).path, None, measure(spec), self.kernels)
        self.is_batchable = backend == "transformers" or (bool(kernels) and best_kernels() != "llama.cpp")
        self.adapters = LoadedAdapters(self.model.load_adapter)
        self.vocabulary = self.model.tokenizer.table()
        self.prompt = self.model.tokenizer.encode(TEXT, False)

    def adapter(self, seed, **settings):
        return random_adapter(self.base, seed, self.strength, **settings)

    def job(self, number, path):
        files = m.AdapterFiles(str(path), str(path)) if path else None
        request = m.Generate(number, self.prompt, 6, m.Sampling(temperature=0), ignore_eos=True, adapter=files)
        return RecordingJob(request, self.vocabulary, None, self.kernels, self.adapters.get(files) if files else None)

    def error(self, job, adapter):
        with torch.inference_mode():
            logits = with_peft(self.base, adapter)(input_ids=torch.tensor([job.tokens[:-1]])).logits
        return logit_error(job, logits[0, -len(job.rows) :].numpy())


def case_params(cases, marks=()):
    return [pytest.param(case, id="-".join(case), marks=marks) for case in cases]


@pytest.fixture(scope="module", params=[*case_params(QUICK_CASES), *case_params(SLOW_CASES, pytest.mark.slow)])
def subject(request):
    return Subject(*request.param)


@pytest.fixture
def scheduler(subject):
    scheduler = Scheduler(subject.model.runner, speculate=True, kernels=subject.kernels)
    yield scheduler
    scheduler.cache.clear()


only_on_llama_models = pytest.mark.parametrize("subject", case_params(QUICK_CASES), indirect=True)


def test_adapters_and_the_base_run_together_and_each_gets_pefts_logits(subject, scheduler):
    paths = [
        subject.adapter(0),
        None,
        subject.adapter(1, **VARIED),
        subject.adapter(2, r=4, layers_to_transform=[1], target_modules=["o_proj", "c_proj"], lora_alpha=64),
    ]
    jobs = [subject.job(number, path) for number, path in enumerate([*paths, paths[0]])]
    cached = run_jobs(scheduler, jobs)
    assert {job.adapter.is_batchable for job in jobs if job.adapter} == {subject.is_batchable}
    assert cached[:4] == [0, 0, 0, 0], "The same prompt under another adapter shares no KV cache"
    for job, path in zip(jobs, [*paths, paths[0]], strict=True):
        assert subject.error(job, path) < subject.tolerance
    assert subject.error(jobs[0], None) > 3 * subject.tolerance, "The adapter is too weak to show anything"


@only_on_llama_models
def test_adapter_finds_its_own_prefix_in_the_cache_and_no_others(subject, scheduler):
    paths = [subject.adapter(0), None, subject.adapter(0), subject.adapter(1, **VARIED), None]
    jobs = [subject.job(number, path) for number, path in enumerate(paths)]
    whole = len(subject.prompt) - 1
    assert [run_jobs(scheduler, [job])[0] for job in jobs] == [0, 0, whole, 0, whole]
    assert subject.error(jobs[2], paths[2]) < subject.tolerance


@pytest.mark.slow
@only_on_llama_models
def test_gguf_from_llama_cpps_own_converter_gives_the_same_logits(subject, scheduler, tmp_path):
    source = llama_cpp_source("convert_lora_to_gguf.py", "conversion/", "gguf-py/")
    converted = tmp_path / "adapter.gguf"
    command = [sys.executable, source / "convert_lora_to_gguf.py", subject.adapter(0), "--base", subject.base]
    subprocess.run([*command, "--outfile", converted, "--outtype", "f32"], check=True, capture_output=True)
    job = subject.job(0, converted)
    run_jobs(scheduler, [job])
    assert subject.error(job, subject.adapter(0)) < subject.tolerance


def truncate_weights(folder):
    file = folder / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])


def set_in_config(**settings):
    def change(folder):
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))

    return change


@only_on_llama_models
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (truncate_weights, "NotAnAdapter"),
        (lambda folder: (folder / "adapter_config.json").write_text("[]"), "NotAnAdapter"),
        (set_in_config(use_dora=True), "UnsupportedAdapter"),
        (set_in_config(peft_type="IA3"), "UnsupportedAdapter"),
        (set_in_config(init_lora_weights="pissa_niter_4"), "UnsupportedAdapter"),
    ],
)
def test_adapter_that_cannot_be_applied_exactly_is_refused(subject, tmp_path, damage, reason):
    folder = shutil.copytree(subject.adapter(0), tmp_path / "adapter")
    damage(folder)
    with pytest.raises(InvalidInputError) as caught:
        subject.job(0, folder)
    assert caught.value.code == reason


@only_on_llama_models
@pytest.mark.parametrize("larger", [{"hidden_size": 128}, {"num_hidden_layers": 5}], ids=["wider", "deeper"])
def test_adapter_of_another_model_is_refused_and_the_base_goes_on(subject, scheduler, larger):
    with pytest.raises(InvalidInputError, match="another base model") as caught:
        subject.job(0, random_adapter(tiny("full", **larger)))
    assert caught.value.code == "WrongBaseModel"
    job = subject.job(0, None)
    run_jobs(scheduler, [job])
    assert subject.error(job, None) < subject.tolerance


@pytest.mark.slow
def test_rounding_of_a_quantized_model_does_not_keep_weak_adapters_out_of_shared_batches():
    spec = spec_of(quantization="q4_k_m", contextLength=256)
    model = llama_backend.load(spec, weights(quantization="q4_k_m").path, None, measure(spec), open_kernels(spec))
    adapters = [model.load_adapter(random_adapter(weights().path, seed, strength=0.01)) for seed in range(3)]
    assert {adapter.is_batchable for adapter in adapters} == {best_kernels() != "llama.cpp"}
