"""A tiny random model of each family goes from its repository to a tool call and its answer, on each backend."""

import json
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from modelserver_core.sizing import footprint
from modelserver_core.sizing.kv_cache import ResourceBudget
from modelserver_serving.chat import jinja
from modelserver_serving.chat.decoding import Decoder, TokenBytes
from modelserver_serving.chat.prompting import Prompter
from modelserver_serving.chat.reply import Answer
from modelserver_serving.chat.request import Conversation, Message, Tool, ToolCall
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.job import Job
from modelserver_serving.engine.scheduler import Scheduler
from modelserver_serving.engine.tokenization import encode_parts
from modelserver_serving.runners.kernels import open_kernels
from modelserver_serving.runners.llama import load as llama_backend
from modelserver_serving.runners.torch import load as torch_backend
from modelserver_serving.weights.resolve import resolve
from tests.support.families import FAMILIES
from tests.support.family_files import auto_class, tiny_repository
from tests.support.models import spec_of, weights

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)]

BUDGET = ResourceBudget(1, 2**32, True)
LOADERS = {"llama-cpp": llama_backend, "transformers": torch_backend}
# The largest difference from transformers' plain forward pass, as a share of the logits' range.
TOLERANCE = {"transformers": 1e-4, "llama-cpp": 2e-2}
TOOLS = [Tool("weather", "Forecast.", {"properties": {"city": {"type": "string"}}})]
QUESTION = Message("user", "The keeper of the lighthouse wants to know what to wear. " * 4 + "Is it cold in Oslo?")


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    """Some templates write today's date. With most dates, rounding tips a near tie between two random experts."""
    monkeypatch.setattr(jinja, "datetime", SimpleNamespace(now=lambda: datetime(2026, 12, 26)))


class ScriptedJob(Job):
    """Generates the given tokens, since random weights call no tool, and keeps the model's logits for them."""

    def __init__(self, prompt, reply, vocabulary):
        super().__init__(m.Generate(0, prompt, len(reply), m.Sampling()), vocabulary)
        self.reply = reply
        self.rows = []

    def _choose(self, row):
        self.rows.append(row.copy())
        return self.reply[len(self.rows) - 1]


class Served:
    """One family on one backend, beside the same weights in transformers alone."""

    def __init__(self, family, backend):
        source = tiny_repository(family)
        fields = {"backend": backend, "contextLength": 4096, "maxConcurrency": 2, "engine": {"dtype": "float32"}}
        self.spec = spec_of(source, **fields)
        self.resolution = resolve(self.spec)
        self.path = weights(source, **fields).path
        self.model = LOADERS[backend].load(self.spec, self.path, source, BUDGET, open_kernels(self.spec))
        self._plain = auto_class(family).from_pretrained(source, dtype=torch.float32).float()
        self._tolerance = TOLERANCE[backend]
        self._vocabulary = self.model.tokenizer.table()
        self._scheduler = Scheduler(self.model.runner, speculate=False)

    def chat(self, messages, reply):
        """Generate `reply`, and check its logits. Return the parsed answer, the prompt, and how much was cached."""
        tokenizer = self.model.tokenizer
        parts, plan = Prompter(self._vocabulary, self.spec).prompt(Conversation(messages, TOOLS))
        job = ScriptedJob(encode_parts(tokenizer, parts, False), tokenizer.encode(reply, False), self._vocabulary)
        self._scheduler.add(job)
        events = []
        while not self._scheduler.is_idle:
            events += self._scheduler.step()
        started, *_, finished = events
        assert finished == m.Finished(0, "stop")
        assert len(job.rows) == len(job.reply)
        self._check_logits(job)

        decoder = Decoder(TokenBytes(self._vocabulary), plan.parser_config({}), stops=())
        answer = Answer()
        for token in job.reply:
            answer.pieces += decoder.push(token)
        answer.pieces += decoder.finish(ran_out=False)
        return answer, "".join(parts), started.cached_tokens

    @torch.inference_mode()
    def _check_logits(self, job):
        output = self._plain(input_ids=torch.tensor([job.tokens[:-1]]), logits_to_keep=len(job.rows), use_cache=False)
        expected = output.logits[0].numpy()
        error = np.abs(np.array(job.rows) - expected).max(axis=1) / np.ptp(expected, axis=1)
        assert error.max() < self._tolerance


@pytest.mark.parametrize("backend", LOADERS)
def test_tool_call_and_its_answer_have_the_logits_of_the_plain_forward_pass(family, backend):
    served = Served(family, backend)
    assert served.resolution.resolved.backend == backend

    answer, _, _ = served.chat([QUESTION], family.call + family.end_token)
    [made] = answer.calls()
    assert (made.name, json.loads(made.arguments), answer.joined("text")) == ("weather", {"city": "Oslo"}, "")

    call = Message(
        "assistant", reasoning=answer.joined("reasoning"), calls=[ToolCall("weather", {"city": "Oslo"}, "c1")]
    )
    history = [QUESTION, call, Message("tool", "Minus nine.", call_id="c1")]
    answer, prompt, cached_tokens = served.chat(history, family.answer_start + "Yes." + family.end_token)
    assert answer.joined("text") == "Yes."
    assert "Minus nine." in prompt
    assert cached_tokens > 40


def test_headers_give_the_cache_that_llama_cpp_measures(family, monkeypatch):
    measured = []
    fit = llama_backend.windowed_cache.fit

    def recording_fit(spec, needs, window, *rest):
        measured.extend([needs, window])
        return fit(spec, needs, window, *rest)

    monkeypatch.setattr(llama_backend.windowed_cache, "fit", recording_fit)
    served = Served(family, "llama-cpp")
    measured_needs, measured_window = measured
    assert served.model.runner.shape.is_windowed == bool(family.tiny.get("sliding_window"))
    for resolution in (served.resolution, resolve(spec_of(served.path))):
        needs, window = footprint.cache_needs(served.spec, resolution)
        # What llama.cpp reports includes a few bytes for each token's position.
        assert needs.token_bytes == pytest.approx(measured_needs.token_bytes, abs=48)
        assert window == pytest.approx(measured_window, abs=24)
        assert window.tokens == measured_window.tokens
        assert needs.state_bytes == pytest.approx(measured_needs.state_bytes, rel=0.1, abs=8192)
