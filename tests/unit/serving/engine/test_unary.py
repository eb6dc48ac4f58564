"""Tokenizing and embedding in the engine: whose turn it is, and when the work stops."""

import queue
import threading

import numpy as np
import pytest

from modelserver_core.protocol.caller import Caller
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.fair_executor import FairExecutor
from modelserver_serving.engine.progress import ProgressTracker
from modelserver_serving.engine.tokenization import tokenize
from modelserver_serving.engine.unary import UnaryExecutor
from modelserver_serving.runners.interface import EncoderModel, Passage
from tests.support.models import spec_of
from tests.support.scripted_engine import ByteTokenizer

GREEDY = Caller("greedy")
QUIET = Caller("quiet")
WAIT_SECONDS = 60


class CountingTokenizer(ByteTokenizer):
    characters = 0

    def encode(self, text, add_special):
        self.characters += len(text)
        return super().encode(text, add_special)


def test_one_caller_never_takes_every_thread():
    executor = FairExecutor(4)
    release = threading.Event()
    for _ in range(20):
        executor.submit(GREEDY, release.wait)
    try:
        assert executor.submit(QUIET, lambda: "served").result(WAIT_SECONDS) == "served"
    finally:
        release.set()


def test_callers_take_turns_on_one_thread_and_cancelled_work_never_runs():
    executor = FairExecutor(1)
    release = threading.Event()
    order = []
    executor.submit(GREEDY, release.wait)
    work = [(GREEDY, "g1"), (GREEDY, "gone"), (GREEDY, "g2"), (Caller("low", -1), "low"), (QUIET, "q1"), (QUIET, "q2")]
    futures = {name: executor.submit(caller, lambda name=name: order.append(name)) for caller, name in work}
    futures["gone"].cancel()
    release.set()
    futures["low"].result(WAIT_SECONDS)
    assert order == ["q1", "g1", "q2", "g2", "low"]


def test_text_that_cannot_fit_is_given_up_after_its_first_slice():
    tokenizer = CountingTokenizer()
    [at_least] = tokenize(tokenizer, m.Tokenize(1, [["<|im_end|>" * 60_000]], False, max_tokens=2000), lambda: None)
    assert 2000 < at_least <= 60_000
    assert tokenizer.characters == 2**15


def test_long_text_that_just_fits_is_not_refused_for_the_tokens_that_slicing_cuts():
    command = m.Tokenize(1, [["<|im_end|>" * 10_000]], False, max_tokens=10_000)
    [packed] = tokenize(ByteTokenizer(), command, lambda: None)
    assert len(packed) == 4 * 10_000


def test_tokenizing_stops_when_the_request_is_cancelled():
    tokenizer = CountingTokenizer()

    def before_step():
        if tokenizer.characters:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        tokenize(tokenizer, m.Tokenize(1, [["a" * 10**6]], False, max_tokens=10**7), before_step)
    assert tokenizer.characters == 2**15


@pytest.mark.parametrize(("outputs", "outcome"), [([np.nan, 1], m.Result), ([np.nan, np.inf], m.RequestFailed)])
def test_embedding_that_is_not_finite_is_tried_again_and_then_left_to_another_replica(outputs, outcome):
    class Encoder:
        context_length = 8

        def tokenize(self, *_):
            return Passage([1])

        def run(self, _):
            return np.full((1, 4), next(values), np.float32)

    values = iter(outputs)
    sent = queue.Queue()
    model = EncoderModel(Encoder(), ByteTokenizer(), "cpu", "embed", normalizes=False)
    UnaryExecutor(model, spec_of(), None, None, None, ProgressTracker(), sent.put).submit(m.Embed(1, ["a"]))
    [_], [last] = sent.get(timeout=WAIT_SECONDS), sent.get(timeout=WAIT_SECONDS)
    assert isinstance(last, outcome)
    assert outcome is m.Result or last.code == m.REPLICA_UNAVAILABLE
