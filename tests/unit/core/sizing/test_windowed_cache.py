"""Choosing between a windowed and a full KV cache."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from modelserver_core.sizing.kv_cache import MIB, InsufficientMemoryError, MemoryNeeds
from modelserver_core.sizing.windowed_cache import SlidingWindow, fit, room_for
from tests.support.models import spec_of

GIB = 1024 * MIB
# Gemma 3 27B: 52 of its 62 layers have the window, and each caches 8 KiB a token.
NEEDS = MemoryNeeds(trained_context=131072, vocabulary_size=262208, token_bytes=62 * 8192)
WINDOW = SlidingWindow(1024, 52 * 8192)
FULL = {"engine": {"windowedCache": False}}


def default_room(**fields):
    spec = spec_of(**fields)
    return room_for(spec, fit(spec, NEEDS, WINDOW, 2**50, gpu=False), NEEDS, WINDOW, gpu=False)


def test_windowed_cache_takes_less_than_half_of_the_full_one():
    assert 6 * GIB < default_room() < 7 * GIB
    assert 15 * GIB < default_room(**FULL) < 16 * GIB


def test_small_gpu_gets_a_much_longer_context():
    windowed, full = (fit(spec, NEEDS, WINDOW, 3 * GIB, gpu=True) for spec in (spec_of(), spec_of(**FULL)))
    assert windowed.context_length > 2 * full.context_length


@pytest.mark.parametrize(
    "fields", [{"contextLength": 4096}, {"maxConcurrency": 16}, {"sharding": {"workers": 2}, "quantization": "q8_0"}]
)
def test_cache_is_full_where_windows_save_nothing_or_are_on_workers(fields):
    assert not fit(spec_of(**fields), NEEDS, WINDOW, 2**50, gpu=False).is_windowed


def test_memory_too_small_for_the_windows_gets_a_short_full_cache():
    size = fit(spec_of(), NEEDS, WINDOW, GIB, gpu=False)
    assert not size.is_windowed
    assert 1024 <= size.context_length < 2048


def test_context_that_cannot_fit_is_reported_with_the_windowed_size():
    with pytest.raises(InsufficientMemoryError) as caught:
        fit(spec_of(contextLength=131072), NEEDS, WINDOW, 8 * GIB, gpu=False)
    assert caught.value.missing_bytes < 4 * GIB


@given(
    window_tokens=st.sampled_from([128, 512, 1024, 4096]),
    layer_bytes=st.sampled_from([1024, 8192, 16384]),
    context_length=st.sampled_from([None, 2048, 16384, 131072]),
    concurrency=st.sampled_from([None, 1, 8, 64]),
    gpu=st.booleans(),
)
def test_recommended_room_gives_the_default_size(window_tokens, layer_bytes, context_length, concurrency, gpu):
    spec = spec_of(contextLength=context_length, maxConcurrency=concurrency)
    needs, window = MemoryNeeds(131072, 262208, 62 * layer_bytes), SlidingWindow(window_tokens, 52 * layer_bytes)
    size = fit(spec, needs, window, 2**50, gpu)
    assert fit(spec, needs, window, room_for(spec, size, needs, window, gpu), gpu) == size


@example(room_mib=600, concurrency=None, gpu=True)
@given(room_mib=st.integers(600, 40_000), concurrency=st.sampled_from([None, 1, 2]), gpu=st.booleans())
def test_all_windows_and_a_step_fit_into_llama_cpps_cells(room_mib, concurrency, gpu):
    try:
        size = fit(spec_of(maxConcurrency=concurrency), NEEDS, WINDOW, room_mib * MIB, gpu)
    except InsufficientMemoryError:
        assert gpu and room_mib < 1024, "only a GPU's larger steps may fail to fit, and only into the least room"
        return
    window_cells = size.sequences * WINDOW.tokens + size.batch_tokens if size.is_windowed else size.cache_tokens
    assert window_cells <= size.cache_tokens
    full_layer_bytes = size.cache_tokens * (NEEDS.token_bytes - WINDOW.token_bytes)
    assert full_layer_bytes + window_cells * WINDOW.token_bytes <= room_mib * MIB
