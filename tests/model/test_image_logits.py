"""Prompts with images on each runner, against transformers' own processor and model."""

import hashlib
import itertools

import pytest
import torch

from modelserver_serving.chat.content import join_parts
from modelserver_serving.chat.image_places import MeasuredImage, SplitPrompt
from modelserver_serving.chat.prompting import Prompter
from modelserver_serving.chat.request import Conversation, Image
from modelserver_serving.engine import image_store, parking
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.cost_model import CostModel
from modelserver_serving.engine.image_store import ImageKey, ImageStore
from modelserver_serving.engine.scheduler import Scheduler
from modelserver_serving.engine.tokenization import encode_parts
from modelserver_serving.runners.buffers import memory_buffer
from modelserver_serving.runners.interface import StateSaver
from modelserver_serving.runners.kernels import open_kernels
from modelserver_serving.runners.llama import load as llama_backend
from modelserver_serving.runners.machine import measure
from modelserver_serving.runners.torch import load as torch_backend
from modelserver_serving.runners.torch import select_runner
from tests.support.jobs import RecordingJob, logit_error, run_jobs
from tests.support.models import spec_of, weights
from tests.support.vision import TINY_VISION, encoded, noise, reference, tiny_vision

# Sizes that no model scales, since the two libraries do that differently.
SIZES = {"gemma3": (224, 224), "qwen2_vl": (280, 168), "qwen3_vl": (320, 192)}
QUICK_CASES = [("transformers", "gemma3", "packed"), ("llama-cpp", "qwen3_vl", "kernels")]
CASES = [
    *itertools.product(["transformers"], TINY_VISION, ["packed", "sequential"]),
    *itertools.product(["llama-cpp"], TINY_VISION, ["kernels", "stock"]),
]
QUESTION = "What is written on the door of the lighthouse, and who is it that climbs the stairs?"


class Subject:
    """One model, loaded twice: behind our runner, and by transformers alone."""

    def __init__(self, backend, model_type, runner):
        folder = tiny_vision(model_type)
        self.size = SIZES[model_type]
        self.tolerance = 1e-4 if backend == "transformers" else 1e-2
        # Steps so short that they cut Qwen's images in two.
        engine = {"dtype": "float32", "batchTokens": 32}
        fields = {"backend": backend, "contextLength": 512, "maxConcurrency": 3, "engine": engine}
        spec, files = spec_of(folder, **fields), weights(folder, **fields)
        self.kernels = open_kernels(spec) if runner == "kernels" else None
        with pytest.MonkeyPatch.context() as patch:
            if runner == "sequential":
                patch.setattr(select_runner, "_try_packed_runner", lambda *_: None)
            loader = torch_backend if backend == "transformers" else llama_backend
            self.model = loader.load(spec, files.path, None, measure(spec), self.kernels, files.projector)
        assert (type(self.model.runner).__name__ == "PackedRunner") == (runner == "packed")
        self.vocabulary = self.model.tokenizer.table()
        self.prompter = Prompter(self.vocabulary, spec)
        self.processor, self.plain = reference(folder)
        self.ids = itertools.count()

    def start(self, **options):
        self.images = ImageStore(self.model.projector, 2**22, self.model.runner.shape.batch_tokens)
        self.scheduler = Scheduler(self.model.runner, True, kernels=self.kernels, images=self.images, **options)

    def picture(self, seed):
        return noise(*self.size, seed)

    def job(self, *turns, max_tokens=6, **fields):
        """Each turn is a list of texts and pictures. The user and the model take turns."""
        roles = itertools.cycle(["user", "assistant"])
        parts = [[part if isinstance(part, str) else Image(encoded(part)) for part in turn] for turn in turns]
        conversation = Conversation([join_parts(turn).as_message(next(roles)) for turn in parts])
        files = [m.ImageFile(hashlib.sha256(image.data).digest(), image.data) for image in conversation.images]
        measured = [MeasuredImage(file, self.images.measure(ImageKey("", file.digest), file)) for file in files]
        prompt = SplitPrompt(self.prompter.prompt(conversation)[0], measured)
        tokens, images = prompt.join([encode_parts(self.model.tokenizer, text, False) for text in prompt.texts])
        sampling = m.Sampling(temperature=0, repetition_penalty=1.01)
        request = m.Generate(next(self.ids), tokens, max_tokens, sampling, ignore_eos=True, images=images, **fields)
        job = RecordingJob(request, self.vocabulary, None, self.kernels)
        job.turns = turns
        return job

    def error(self, job, turns=None):
        """Compare with the logits that transformers computes for the job's conversation and output."""
        roles = itertools.cycle(["user", "assistant"])
        messages = [{"role": next(roles), "content": list(map(typed_part, turn))} for turn in turns or job.turns]
        inputs = self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        image_token = self.plain.config.image_token_id
        assert [token if token >= 0 else image_token for token in job.request.prompt] == inputs["input_ids"][0].tolist()
        output = torch.tensor([job.output[:-1]])
        for name, more in (
            ("input_ids", output),
            ("attention_mask", 1),
            ("token_type_ids", 0),
            ("mm_token_type_ids", 0),
        ):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.zeros_like(output) + more], dim=1)
        self.plain.model.rope_deltas = None
        with torch.inference_mode():
            return logit_error(job, self.plain(**inputs).logits[0, -len(job.rows) :].numpy())


def typed_part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}


def case_param(case):
    return pytest.param(case, id="-".join(case), marks=() if case in QUICK_CASES else pytest.mark.slow)


@pytest.fixture(scope="module", params=list(map(case_param, CASES)))
def loaded(request):
    return Subject(*request.param)


@pytest.fixture
def subject(loaded):
    loaded.start()
    yield loaded
    loaded.scheduler.cache.clear()


def test_prompts_with_none_one_and_two_images_get_transformers_logits_in_one_batch(subject):
    first, second = subject.picture(1), subject.picture(2)
    jobs = [subject.job([QUESTION]), subject.job([first, QUESTION]), subject.job(["See", second, " and ", first, "."])]
    run_jobs(subject.scheduler, jobs)
    for job in jobs:
        assert subject.error(job) < subject.tolerance
    assert subject.error(jobs[1], [[second, QUESTION]]) > 3 * subject.tolerance, "The image hardly matters"
    assert subject.images.encoded_images == 2


def test_next_turn_finds_the_image_in_the_prefix_cache_and_another_image_does_not(subject):
    picture = subject.picture(1)
    first = subject.job([picture, QUESTION])
    second = subject.job([picture, QUESTION], ["A name."], ["Whose?"])
    other = subject.job([subject.picture(2), QUESTION])
    [span] = first.request.images[0].spans
    _, second_cached, other_cached = (run_jobs(subject.scheduler, [job])[0] for job in (first, second, other))
    assert second_cached >= span.end or not subject.model.runner.shape.can_truncate
    assert other_cached <= span.start
    assert subject.images.encoded_images == 2
    assert subject.error(second) < subject.tolerance
    assert subject.error(other) < subject.tolerance


def test_prompt_that_was_cancelled_inside_its_image_leaves_nothing_wrong_behind(subject):
    cancelled, again = (subject.job(["Look: ", subject.picture(1), QUESTION]) for _ in range(2))
    subject.scheduler.add(cancelled)
    while cancelled.computed_length <= cancelled.images.spans[0].start:
        subject.scheduler.step()
    subject.scheduler.cancel(cancelled.request.id)
    run_jobs(subject.scheduler, [again])
    assert subject.error(again) < subject.tolerance


def test_stream_goes_on_while_an_image_is_encoded(subject, monkeypatch):
    monkeypatch.setattr(image_store, "MAX_DECODE_PAUSE_SECONDS", 0)
    stream = subject.job([QUESTION], max_tokens=100)
    subject.scheduler.add(stream)
    while not stream.rows:
        subject.scheduler.step()
    with_image = subject.job([subject.picture(1), QUESTION])
    subject.scheduler.add(with_image)
    while not subject.images.encoded_images:
        subject.scheduler.step()
    assert len(stream.rows) > 4
    run_jobs(subject.scheduler, [])
    assert subject.error(stream) < subject.tolerance
    assert subject.error(with_image) < subject.tolerance


def test_encoding_stops_when_its_request_leaves_and_the_next_is_right(subject, monkeypatch):
    monkeypatch.setattr(image_store, "MAX_DECODE_PAUSE_SECONDS", 0)
    leaving, staying = subject.job([subject.picture(1), QUESTION]), subject.job([subject.picture(2), QUESTION])
    subject.scheduler.add(leaving)
    subject.scheduler.step()
    subject.scheduler.cancel(leaving.request.id)
    run_jobs(subject.scheduler, [staying])
    assert subject.images.encoded_images == 1
    assert subject.error(staying) < subject.tolerance


def test_parked_conversation_about_an_image_comes_back_with_its_positions(subject, monkeypatch):
    runner = subject.model.runner
    if not isinstance(runner, StateSaver):
        pytest.skip("This runner's sequences are not parked.")
    # A tiny model computes so quickly that parking would never pay.
    monkeypatch.setattr(CostModel, "prefill_seconds", lambda self, tokens: tokens)
    monkeypatch.setattr(parking, "MIN_PARKED_TOKENS", 16)
    parked = parking.Parking(runner, 2**30, memory_buffer)
    subject.start(parking=parked)
    first = subject.job([subject.picture(1), QUESTION])
    run_jobs(subject.scheduler, [first])
    for number in range(runner.shape.sequences):
        run_jobs(subject.scheduler, [subject.job([f"{number} {QUESTION}"], max_tokens=1)])
    resumed = subject.job([subject.picture(1), QUESTION], max_tokens=10, output=first.output)
    run_jobs(subject.scheduler, [resumed])
    assert parked.restored_tokens == len(first.tokens) - 1
    assert subject.error(resumed) < subject.tolerance
