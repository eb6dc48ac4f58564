"""The real scheduler on a fake runner, with a fake clock and models whose logits are simple functions."""

import itertools
import zlib
from collections import defaultdict

import numpy as np
import pytest

from modelserver_core.sizing.kv_cache import EngineSize
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.job import Job
from modelserver_serving.engine.parking import Parking
from modelserver_serving.engine.sampling import NumpySampler
from modelserver_serving.engine.scheduler import Scheduler
from modelserver_serving.runners.buffers import memory_buffer
from modelserver_serving.runners.vocabulary import Vocabulary

_VOCABULARY_SIZE = 7
_VOCABULARY = Vocabulary([b"x"] * _VOCABULARY_SIZE, [], [], [], None, False, {}, {})
_DEFAULT_SHAPE = {
    "context_length": 4096,
    "concurrency": 4,
    "cache_tokens": 8192,
    "sequences": 32,
    "batch_tokens": 512,
    "batch_outputs": 32,
}


def hashed(tokens):
    """A model whose logits depend on every token so far, so that one foreign token changes all that follows."""
    return np.random.default_rng(zlib.crc32(bytes(tokens))).normal(size=_VOCABULARY_SIZE).astype(np.float32)


def cyclic(tokens):
    """A model that counts through the vocabulary again and again."""
    logits = hashed(tokens)
    logits[(tokens[-1] + 1) % _VOCABULARY_SIZE] += 50
    return logits


def mostly_cyclic(tokens):
    """A model that counts, but for one token in five."""
    return hashed(tokens) if zlib.crc32(bytes(tokens)) % 5 == 0 else cyclic(tokens)


def random_tokens(seed, length):
    return np.random.default_rng(seed).integers(_VOCABULARY_SIZE, size=length).tolist()


def reference_output(request, model):
    """Return what the request generates with no scheduler and no cache."""
    sampler = NumpySampler(request.sampling, request.prompt)
    output = []
    for _ in range(request.max_tokens):
        token = sampler.sample(model(request.prompt + output))
        sampler.accept(token)
        output.append(token)
    return output


class FakeRunner:
    """Keeps each sequence in both ways that real runners do, by id and by cell, and checks that they agree."""

    reads_other_cells = False

    def __init__(self, shape, model, token_seconds, step_seconds):
        self.shape = shape
        self.sequences = defaultdict(list)
        self.computed_tokens = 0
        self.now = 0.0
        self.corrupt_next_step = False
        """Writes NaN into the cells of the next step's first chunk."""
        self.corrupt_cells = set()
        self.can_truncate_restored = shape.can_truncate
        self.seconds_per_saved_byte = 0.0
        self.saved_count = 0
        self._model = model
        self._cells = {}
        self._token_seconds = token_seconds
        self._step_seconds = step_seconds

    def run(self, chunks):
        token_count = sum(len(chunk.tokens) for chunk in chunks)
        assert token_count <= self.shape.batch_tokens
        assert sum(chunk.outputs for chunk in chunks) <= self.shape.batch_outputs
        assert len({chunk.sequence for chunk in chunks}) == len(chunks) <= self.shape.concurrency
        self.computed_tokens += token_count
        self.now += self._step_seconds + token_count * self._token_seconds
        for chunk in chunks:
            assert chunk.start == len(self.sequences[chunk.sequence])
            self.sequences[chunk.sequence] += chunk.tokens
            self._cells.update(zip(chunk.cells[chunk.start :], chunk.tokens, strict=False))
            if not self.reads_other_cells:
                self.corrupt_cells -= set(chunk.cells[chunk.start : chunk.start + len(chunk.tokens)])
        if self.corrupt_next_step:
            self.corrupt_next_step = False
            self.corrupt_cells.update(chunks[0].cells)
        return [self._logits(chunk) for chunk in chunks]

    def _logits(self, chunk):
        tokens = self.sequences[chunk.sequence]
        if self.shape.shares_cells:
            assert [self._cells[cell] for cell in chunk.cells[: len(tokens)]] == tokens
        ends = range(len(tokens) - chunk.outputs + 1, len(tokens) + 1)
        logits = np.array([self._model(tokens[:end]) for end in ends]).reshape(-1, _VOCABULARY_SIZE)
        if self.corrupt_cells and (self.reads_other_cells or self.corrupt_cells & set(chunk.cells[: len(tokens)])):
            logits[:] = np.nan
        return logits

    def holds(self, sequence, length):
        return True

    def copy(self, source, target, length):
        assert not self.sequences[target]
        assert self.shape.can_truncate or length == len(self.sequences[source])
        self.sequences[target] = self.sequences[source][:length]

    def truncate(self, sequence, length):
        assert self.shape.can_truncate or length == 0
        del self.sequences[sequence][length:]

    def state_size(self, sequence, cells):
        return len(self.sequences[sequence])

    def save(self, sequence, cells, state):
        state[:] = self.sequences[sequence]
        self.now += state.size * self.seconds_per_saved_byte
        self.saved_count += 1
        return True

    def restore(self, sequence, cells, state):
        assert not self.sequences[sequence]
        self.sequences[sequence] = state.tolist()
        self._cells.update(zip(cells, state.tolist(), strict=True))
        return True

    def erase(self):
        assert not any(self.sequences.values())
        self.corrupt_cells.clear()


class FakeEngine:
    """Steps a scheduler, and collects each request's events. `shape` overrides fields of the `EngineSize`."""

    def __init__(self, speculate=True, model=hashed, token_seconds=0.001, step_seconds=0.01, parking_bytes=0, **shape):
        self.runner = FakeRunner(EngineSize(**_DEFAULT_SHAPE | shape), model, token_seconds, step_seconds)
        self.parking = None
        if parking_bytes:
            self.parking = Parking(self.runner, parking_bytes, memory_buffer, clock=lambda: self.runner.now)
        self.scheduler = Scheduler(self.runner, speculate, clock=lambda: self.runner.now, parking=self.parking)
        self._events = defaultdict(list)
        self._ids = itertools.count()

    def add(self, prompt, max_tokens=4, **options):
        request = m.Generate(next(self._ids), list(prompt), max_tokens, **options)
        self.scheduler.add(Job(request, _VOCABULARY))
        return request

    def step(self):
        for event in self.scheduler.step():
            self._events[event.id].append(event)

    def finish(self, max_steps=5000):
        for _ in range(max_steps):
            if self.scheduler.is_idle:
                return
            self.step()
        pytest.fail("a request starved")

    def steps_until_first_token(self, request):
        for steps in range(1, 5000):
            self.step()
            if self.output(request):
                return steps
        pytest.fail("the request starved")

    def events(self, request, kind):
        return [event for event in self._events[request.id] if isinstance(event, kind)]

    def output(self, request):
        return [event.token for event in self.events(request, m.Token)]

    def cached_tokens(self, request):
        return self._events[request.id][0].cached_tokens
