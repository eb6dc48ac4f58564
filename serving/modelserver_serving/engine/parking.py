"""Parks the sequences that the prefix cache evicts, and restores one when that is quicker than computing it again."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from modelserver_serving.engine.cost_model import CostModel
from modelserver_serving.engine.prefix_cache import CachedSequence, PrefixCache, common_prefix_length
from modelserver_serving.runners.buffers import read_ahead
from modelserver_serving.runners.image_span import ImageSpan, whole_spans_length
from modelserver_serving.runners.interface import Bytes, StateSaver

log = logging.getLogger(__name__)

# Fewer tokens than this are not worth a pause of the other streams.
MIN_PARKED_TOKENS = 256
# Each takes a file descriptor.
_MAX_SEQUENCES = 256
_READ_AHEAD_WAIT_SECONDS = 0.005
# Hopeful, so that the first sequence is parked and the real speed gets measured.
_FIRST_SECONDS_PER_BYTE = 1e-10
# Each refusal lowers the estimates, so that one slow spell does not switch parking off for good.
_RETRY_FACTOR = 0.95


@dataclass(eq=False)
class _ParkedSequence:
    scope: str
    tokens: list[int]
    spans: Sequence[ImageSpan]
    state: Bytes
    reading: Future[float] | None = None
    """The read-ahead for a waiting request. Its result is the seconds that it took."""


class Parking:
    """The parked sequences of one runner, in at most `max_bytes`. `allocate` may raise OSError."""

    def __init__(
        self,
        saver: StateSaver,
        max_bytes: int,
        allocate: Callable[[int], Bytes],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.restored_tokens = 0
        self._saver = saver
        self._max_bytes = max_bytes
        self._allocate = allocate
        self._clock = clock
        self._sequences: list[_ParkedSequence] = []  # The least recently used comes first.
        self._restoring: _ParkedSequence | None = None
        self._save_seconds_per_byte = _FIRST_SECONDS_PER_BYTE
        self._restore_seconds_per_byte = _FIRST_SECONDS_PER_BYTE
        self._reader = ThreadPoolExecutor(1)
        self._has_warned = False

    @property
    def parked_tokens(self) -> int:
        return sum(len(parked.tokens) for parked in self._sequences)

    def park(self, sequence: CachedSequence, cache: PrefixCache, costs: CostModel) -> None:
        """Save a sequence that is being evicted, if enough of it would otherwise be lost."""
        tokens = sequence.tokens
        if len(tokens) < MIN_PARKED_TOKENS:
            return
        _, parked_length = self._match(tokens, len(tokens), sequence.scope)
        lost_tokens = len(tokens) - max(parked_length, cache.match(tokens, len(tokens), sequence.scope).length)
        if lost_tokens < MIN_PARKED_TOKENS:
            return
        size = self._saver.state_size(sequence.id, sequence.cells)
        if size * (self._save_seconds_per_byte + self._restore_seconds_per_byte) >= costs.prefill_seconds(lost_tokens):
            self._save_seconds_per_byte *= _RETRY_FACTOR
            self._restore_seconds_per_byte *= _RETRY_FACTOR
            return
        if not self._make_room(size):
            return

        began = self._clock()
        try:
            state = self._allocate(size)
        except OSError as error:
            if not self._has_warned:
                log.warning("Idle conversations cannot be parked, and will be computed again: %s", error)
            self._has_warned = True
            return
        if self._saver.save(sequence.id, sequence.cells, state):
            self._sequences.append(_ParkedSequence(sequence.scope, list(tokens), sequence.spans, state))
        self._save_seconds_per_byte = (self._save_seconds_per_byte + (self._clock() - began) / size) / 2

    def restore(self, tokens: list[int], limit: int, scope: str, cache: PrefixCache, costs: CostModel) -> bool:
        """Bring the best start for the first `limit` tokens back into the cache, if that pays.

        Returns False while its state is still being read, in which case the request should wait.
        """
        parked, length = self._match(tokens, limit, scope)
        if parked is None or length < MIN_PARKED_TOKENS:
            return True
        gained_tokens = length - cache.match(tokens, limit, scope).length
        is_slower = parked.state.size * self._restore_seconds_per_byte >= costs.prefill_seconds(gained_tokens)
        if gained_tokens < MIN_PARKED_TOKENS or is_slower:
            return True
        if not cache.has_room_for(max(len(parked.tokens), len(tokens))):
            return True
        if parked.reading is None:
            parked.reading = self._reader.submit(self._timed_read_ahead, parked.state)
        if not wait([parked.reading], _READ_AHEAD_WAIT_SECONDS).done:
            return False

        # Making room in the cache parks other sequences, which must not push this one out.
        self._restoring = parked
        is_restored = cache.adopt(parked.tokens, scope, lambda sequence: self._load(parked, sequence), parked.spans)
        self._restoring = None
        self._sequences.remove(parked)
        if is_restored:
            self.restored_tokens += length
        if is_restored and len(parked.tokens) - length >= MIN_PARKED_TOKENS:
            # The request only starts like it, so its own conversation may still come back.
            self._sequences.append(_ParkedSequence(scope, parked.tokens, parked.spans, parked.state))
        return True

    def clear(self, only: Callable[[str, list[int]], bool]) -> None:
        """Drop the sequences for whose scope and tokens `only` is true."""
        for parked in list(self._sequences):
            if only(parked.scope, parked.tokens):
                self._sequences.remove(parked)

    def _match(self, tokens: list[int], limit: int, scope: str) -> tuple[_ParkedSequence | None, int]:
        """Return the sequence in `scope` of which the most can be reused, and how many tokens that is."""
        best = None
        best_length = 0
        for parked in reversed(self._sequences):
            if parked.scope != scope:
                continue
            length = whole_spans_length(common_prefix_length(parked.tokens, tokens, limit), parked.spans)
            if length > best_length and (self._saver.can_truncate_restored or length == len(parked.tokens)):
                best = parked
                best_length = length
        return best, best_length

    def _make_room(self, size: int) -> bool:
        if size + (self._restoring.state.size if self._restoring else 0) > self._max_bytes:
            return False
        used_bytes = sum(parked.state.size for parked in self._sequences)
        while used_bytes + size > self._max_bytes or len(self._sequences) >= _MAX_SEQUENCES:
            oldest = next(parked for parked in self._sequences if parked is not self._restoring)
            used_bytes -= oldest.state.size
            self._sequences.remove(oldest)
        return True

    def _timed_read_ahead(self, state: Bytes) -> float:
        began = self._clock()
        read_ahead(state)
        return self._clock() - began

    def _load(self, parked: _ParkedSequence, sequence: CachedSequence) -> bool:
        assert parked.reading is not None
        began = self._clock()
        is_restored = self._saver.restore(sequence.id, sequence.cells, parked.state)
        seconds = parked.reading.result() + self._clock() - began
        self._restore_seconds_per_byte = (self._restore_seconds_per_byte + seconds / parked.state.size) / 2
        return is_restored
