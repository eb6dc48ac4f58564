"""The prefix cache: bookkeeping for the runner's KV cache, with shared prefixes and LRU eviction.

The KV cache is a pool of cells, one for each token. A sequence is active while a job runs on it. Afterwards it stays
idle, for later prompts to reuse, until its cells or its id are needed.

Each sequence belongs to a cache scope, and only a look-up in the same scope can find it. An image's tokens follow
from its content, and the tokens of one span are reused together or not at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from modelserver_serving.runners.image_span import ImageSpan, position_at, whole_spans_length
from modelserver_serving.runners.interface import Runner

# Comparing slices of this many tokens is much faster than comparing token by token.
_COMPARE_BLOCK = 64


@dataclass(eq=False)
class CachedSequence:
    """One sequence in the KV cache."""

    id: int
    scope: str
    tokens: list[int] = field(default_factory=list)
    """The tokens computed so far."""
    cells: list[int] = field(default_factory=list)
    """A cell for each of those tokens, and then the cells reserved for tokens to come."""
    spans: Sequence[ImageSpan] = ()
    """Where it has images, or will have."""


@dataclass(frozen=True)
class PrefixMatch:
    """The result of a look-up in the prefix cache."""

    source: CachedSequence | None = None
    length: int = 0
    """How many tokens can be reused from `source`."""
    longest_common: int = 0
    """The longest prefix in common with any sequence, whether or not it can be reused."""


def common_prefix_length(first: list[int], second: list[int], limit: int) -> int:
    """Count the leading tokens that two lists share, up to `limit`."""
    limit = min(limit, len(first), len(second))
    length = 0
    block_end = _COMPARE_BLOCK
    while block_end <= limit and first[length:block_end] == second[length:block_end]:
        length = block_end
        block_end += _COMPARE_BLOCK
    while length < limit and first[length] == second[length]:
        length += 1
    return length


class PrefixCache:
    """Allocates the KV cache's cells and sequence ids. It holds no tensors: the runner does."""

    def __init__(self, runner: Runner, before_eviction: Callable[[CachedSequence], None] = lambda _: None) -> None:
        """`before_eviction` gets each sequence that makes way for another, once no look-up finds it any more."""
        self._runner = runner
        self._before_eviction = before_eviction
        self._shape = runner.shape
        self._free_ids = list(reversed(range(self._shape.sequences)))
        self._free_cells = list(reversed(range(self._shape.cache_tokens)))
        self._reference_counts = [0] * self._shape.cache_tokens
        self._active: list[CachedSequence] = []
        self._idle: list[CachedSequence] = []  # In LRU order: the least recently used comes first.

    @property
    def free_cells(self) -> int:
        return len(self._free_cells)

    def count_active_cells(self) -> int:
        """Count the cells that running jobs hold. Another thread may call this: it only copies lists and reads them."""
        return self._count_pinned_cells(None)

    def match(self, tokens: list[int], limit: int, scope: str) -> PrefixMatch:
        """Find the sequence in `scope` from which the most of the first `limit` tokens can be reused."""
        source = None
        best_length = 0
        longest_common = 0
        for sequence in (*self._active, *reversed(self._idle)):
            if sequence.scope != scope:
                continue
            length = whole_spans_length(common_prefix_length(sequence.tokens, tokens, limit), sequence.spans)
            longest_common = max(longest_common, length)
            # A recurrent state cannot be rewound, so it is reused whole or not at all.
            is_reusable = self._shape.can_truncate or length == len(sequence.tokens)
            if (
                length > best_length
                and is_reusable
                and self._runner.holds(sequence.id, position_at(length, sequence.spans))
            ):
                source = sequence
                best_length = length
        return PrefixMatch(source, best_length, longest_common)

    def acquire(self, match: PrefixMatch, scope: str, spans: Sequence[ImageSpan] = ()) -> CachedSequence:
        """Return an active sequence, which starts with the matched prefix if there is room for that."""
        source = match.source
        if source is not None and source in self._idle:
            self._idle.remove(source)
            if match.length == len(source.tokens) and not self._shape.needs_snapshots:
                source.spans = spans
                self._active.append(source)
                return source
            self._idle.append(source)  # It is now the most recently used.
        if not self._free_ids:
            self._evict_lru()
        sequence = CachedSequence(self._free_ids.pop(), scope, spans=spans)
        self._active.append(sequence)
        if source is not None:
            self._copy_prefix(source, sequence, match.length)
        return sequence

    def reserve(self, sequence: CachedSequence, length: int, keep: CachedSequence | None = None) -> bool:
        """Give the sequence cells for `length` tokens, and return whether there was room.

        Idle sequences other than `keep` are evicted as needed.
        """
        missing = length - len(sequence.cells)
        if len(self._free_cells) < missing and self._count_pinned_cells(keep) + missing > self._shape.cache_tokens:
            return False  # Eviction would lose prefixes and still not make enough room.
        while len(self._free_cells) < missing:
            if not self._idle or self._idle[0] is keep:
                return False
            self._evict_lru()
        for _ in range(missing):
            cell = self._free_cells.pop()
            self._reference_counts[cell] = 1
            sequence.cells.append(cell)
        return True

    def has_room_for(self, length: int) -> bool:
        """Return whether a new sequence of that length fits beside the active ones."""
        return self._count_pinned_cells(None) + length <= self._shape.cache_tokens

    def adopt(
        self, tokens: list[int], scope: str, fill: Callable[[CachedSequence], bool], spans: Sequence[ImageSpan] = ()
    ) -> bool:
        """Add an idle sequence whose cells `fill` writes, and return whether that worked."""
        sequence = self.acquire(PrefixMatch(), scope, spans)
        is_filled = self.reserve(sequence, len(tokens)) and fill(sequence)
        if is_filled:
            sequence.tokens = list(tokens)
        self.release(sequence)
        return is_filled

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Cut the sequence back to `length` tokens, and free the later cells that no other sequence shares."""
        if length < len(sequence.tokens):
            self._runner.truncate(sequence.id, position_at(length, sequence.spans))
            del sequence.tokens[length:]
        for cell in reversed(sequence.cells[length:]):
            self._reference_counts[cell] -= 1
            if not self._reference_counts[cell]:
                self._free_cells.append(cell)
        del sequence.cells[length:]

    def release(self, sequence: CachedSequence) -> None:
        """Make an active sequence idle. Its tokens stay for later requests until they are evicted."""
        self._active.remove(sequence)
        self.truncate(sequence, len(sequence.tokens))
        if sequence.tokens:
            self._idle.append(sequence)
        else:
            self._free(sequence)

    def snapshot(self, sequence: CachedSequence) -> None:
        """Keep an idle copy of the sequence as it is now, for runners that cannot rewind to this length later."""
        self.release(self.acquire(PrefixMatch(sequence, len(sequence.tokens)), sequence.scope, sequence.spans))

    def clear(self, only: Callable[[CachedSequence], bool] = lambda _: True) -> None:
        """Evict all idle sequences, or those for which `only` is true."""
        for sequence in list(filter(only, self._idle)):
            self._idle.remove(sequence)
            self._free(sequence)

    def _count_pinned_cells(self, keep: CachedSequence | None) -> int:
        """Count the cells that eviction cannot free."""
        pinned = set(keep.cells) if keep else set()
        for sequence in list(self._active):
            pinned.update(sequence.cells)
        return len(pinned)

    def _copy_prefix(self, source: CachedSequence, target: CachedSequence, length: int) -> None:
        if not source.tokens:
            return  # The source was the only idle sequence, and was evicted to give the target its id.
        if self._shape.shares_cells:
            target.cells = source.cells[:length]
            for cell in target.cells:
                self._reference_counts[cell] += 1
        elif not self.reserve(target, length, keep=source):
            return
        self._runner.copy(source.id, target.id, position_at(length, source.spans))
        target.tokens = source.tokens[:length]

    def _evict_lru(self) -> None:
        sequence = self._idle.pop(0)
        self._before_eviction(sequence)
        self._free(sequence)

    def _free(self, sequence: CachedSequence) -> None:
        self.truncate(sequence, 0)
        self._free_ids.append(sequence.id)
