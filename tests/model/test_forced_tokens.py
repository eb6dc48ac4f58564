"""Tokens that a grammar leaves no choice about, on the real model."""

import json

import pytest

from modelserver_serving.chat.prompting import Prompter
from modelserver_serving.chat.request import Conversation, Message, Tool, ToolChoice
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.cost_model import CostModel
from modelserver_serving.engine.grammar import GrammarCompiler
from modelserver_serving.engine.job import Job
from modelserver_serving.engine.scheduler import Scheduler
from modelserver_serving.runners.kernels import open_kernels
from modelserver_serving.runners.llama.load import load
from modelserver_serving.runners.machine import measure
from tests.support.models import spec_of, weights

PROPERTIES = {"destination_city": {"enum": ["Tromsø, Norway"]}, "number_of_travellers": {"enum": [2, 3]}}
TOOL = Tool("book_a_long_trip", "Books a trip.", {"properties": PROPERTIES, "required": list(PROPERTIES)})


class Engine:
    def __init__(self):
        spec = spec_of(quantization="q8_0", contextLength=512, maxConcurrency=1)
        self.kernels = open_kernels(spec)
        self.model = load(spec, weights(quantization="q8_0").path, None, measure(spec), self.kernels)
        self.vocabulary = self.model.tokenizer.table()
        self.grammars = GrammarCompiler(self.model.tokenizer)
        choice = ToolChoice("required", [TOOL.name])
        conversation = Conversation([Message("user", "Book Tromsø, Norway for two.")], [TOOL], choice)
        [text], plan = Prompter(self.vocabulary, spec).prompt(conversation)
        self.prompt = self.model.tokenizer.encode(text, False)
        self.grammar = plan.parser_config({}).grammar

    def generate(self, max_tokens=45, speculate=False, **options):
        """Return the new tokens' events, and the number of steps."""
        scheduler = Scheduler(self.model.runner, speculate, kernels=self.kernels)
        request = m.Generate(1, self.prompt, max_tokens, m.Sampling(temperature=0), grammar=self.grammar, **options)
        scheduler.add(Job(request, self.vocabulary, self.grammars, self.kernels))
        steps = []
        while not scheduler.is_idle:
            steps.append(scheduler.step())
        scheduler.cache.clear()
        return [event for events in steps for event in events if isinstance(event, m.Token)], len(steps)

    def tokens(self, **options):
        return [event.token for event in self.generate(**options)[0]]


@pytest.fixture(scope="module")
def engine():
    return Engine()


def test_forced_tokens_take_no_step_of_their_own_and_are_cut_as_the_tokenizer_would(engine):
    events, steps = engine.generate()
    tokens = [event.token for event in events]
    text = engine.model.tokenizer.decode(tokens)
    assert json.dumps({"name": TOOL.name})[:-1] + ', "arguments": {"destination_city": "Tromsø, Norway", "num' in text
    assert tokens[:40] == engine.model.tokenizer.encode(text, False)[:40]
    assert steps <= len(tokens) / 4


def test_logprobs_drafts_the_token_limit_and_resuming_change_no_token(engine, monkeypatch):
    expected = engine.tokens()
    scored, _ = engine.generate(top_logprobs=0)
    assert [event.token for event in scored] == expected
    assert all(event.score for event in scored)
    for count in range(9, 40, 6):
        assert engine.tokens(max_tokens=count) == expected[:count]
        assert engine.tokens(output=expected[:count]) == expected[count:]
    monkeypatch.setattr(CostModel, "best_draft_count", lambda self, decodes, probabilities: len(probabilities))
    assert engine.tokens(speculate=True) == expected
