import random

import numpy as np
import pytest

from modelserver_core.protocol.caller import Caller
from modelserver_serving.engine import parking
from modelserver_serving.runners.buffers import disk_buffer
from tests.support.machine import eventually
from tests.unit.serving.engine.fake_engine import FakeEngine, hashed, random_tokens, reference_output

LENGTH = 400


def engine_for_two(parking_bytes=10**6, **options):
    """Return an engine whose KV cache holds two conversations. A token's state is one byte."""
    return FakeEngine(parking_bytes=parking_bytes, cache_tokens=1024, context_length=1024, **options)


def ask(engine, prompt, **options):
    """Return the conversation after one more answer, and how many of its tokens were not computed."""
    request = engine.add(prompt, **options)
    engine.finish()
    assert engine.output(request) == reference_output(request, hashed)
    return prompt + engine.output(request), engine.cached_tokens(request)


def cached_in_second_round(engine, count, **second_options):
    conversations = [ask(engine, random_tokens(seed, LENGTH))[0] for seed in range(count)]
    return [ask(engine, [*conversation, 1, 2], **second_options)[1] for conversation in conversations]


@pytest.mark.parametrize("shape", [{}, {"can_truncate": False}, {"can_truncate": False, "shares_cells": False}])
def test_conversations_beyond_the_kv_cache_are_restored_and_not_computed(shape):
    assert min(cached_in_second_round(engine_for_two(**shape), 8)) >= LENGTH - 16


def test_parking_keeps_to_its_budget_and_drops_the_oldest():
    engine = engine_for_two(parking_bytes=3 * LENGTH + 50)
    conversations = [ask(engine, random_tokens(seed, LENGTH))[0] for seed in range(6)]
    assert engine.parking.parked_tokens == 3 * (LENGTH + 3)
    assert ask(engine, conversations[3])[1] >= LENGTH
    assert ask(engine, conversations[0])[1] < 16


def test_parked_conversation_is_not_found_from_another_cache_scope():
    assert max(cached_in_second_round(engine_for_two(), 4, caller=Caller(cache_scope="other"))) < 16


def test_parking_that_is_slower_than_computing_stops():
    engine = engine_for_two()
    engine.runner.seconds_per_saved_byte = 0.1
    cached_in_second_round(engine, 8)
    assert engine.runner.saved_count == 1


def test_request_that_shares_only_a_start_leaves_the_conversation_parked():
    engine = engine_for_two()
    start = random_tokens(0, 300)
    first, _ = ask(engine, start + random_tokens(1, 300))
    ask(engine, random_tokens(2, 900))
    assert ask(engine, start + random_tokens(3, 300))[1] >= 300
    assert ask(engine, first)[1] >= 600


@pytest.mark.parametrize("fault", ["allocate", "restore"])
def test_full_disk_or_unreadable_state_costs_only_time(fault, monkeypatch):
    engine = engine_for_two()
    if fault == "allocate":
        monkeypatch.setattr(engine.parking, "_allocate", lambda size: disk_buffer(2**60))
    else:
        monkeypatch.setattr(engine.runner, "restore", lambda *_: False)
    assert max(cached_in_second_round(engine, 4)) < 16


def test_streams_go_on_while_a_parked_state_is_read(monkeypatch):
    engine = engine_for_two()
    first, _ = ask(engine, random_tokens(0, LENGTH))
    ask(engine, random_tokens(1, 900))
    stream = engine.add([1, 2, 3], max_tokens=30)
    monkeypatch.setattr(parking, "read_ahead", lambda _: eventually(lambda: len(engine.output(stream)) == 30, 10))
    waiting = engine.add(first)
    engine.finish()
    assert engine.cached_tokens(waiting) >= LENGTH


@pytest.mark.parametrize("seed", range(5))
def test_concurrent_turns_get_the_same_answers_as_without_any_cache(seed):
    draws = random.Random(seed)
    engine = engine_for_two(parking_bytes=2000)
    conversations = [random_tokens(number, draws.randint(260, 500)) for number in range(6)]
    for _ in range(8):
        requests = {index: engine.add(conversations[index], max_tokens=9) for index in draws.sample(range(6), 3)}
        engine.finish()
        for index, request in requests.items():
            assert engine.output(request) == reference_output(request, hashed)
            conversations[index] = conversations[index] + engine.output(request)[: draws.randint(0, 9)] + [1]
    assert engine.parking.restored_tokens > 0


def test_disk_buffer_keeps_its_bytes_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("modelserver_serving.runners.buffers._MIN_FREE_DISK_SHARE", 0)
    buffer = disk_buffer(10_000)
    buffer[:] = 7
    assert (np.sum(buffer), list(tmp_path.iterdir())) == (70_000, [])
