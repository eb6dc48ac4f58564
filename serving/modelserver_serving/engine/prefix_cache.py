"""Keeps account of the runner's cache: which tokens are where, what is shared, and what goes first."""

from dataclasses import dataclass, field

from modelserver_serving.runners.interface import Runner

_BLOCK = 64


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int] = field(default_factory=list)
    """The tokens computed so far."""
    cells: list[int] = field(default_factory=list)
    """A cell for each of those, and for each token that has room reserved."""


@dataclass(frozen=True)
class Match:
    source: Sequence | None = None
    length: int = 0
    """Tokens that can be taken from `source`."""
    seen: int = 0
    """The longest prefix that any sequence has, usable or not."""


def common_length(first: list[int], second: list[int], limit: int) -> int:
    limit = min(limit, len(first), len(second))
    length = 0
    while length + _BLOCK <= limit and first[length : length + _BLOCK] == second[length : length + _BLOCK]:
        length += _BLOCK
    while length < limit and first[length] == second[length]:
        length += 1
    return length


class PrefixCache:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._shape = runner.shape
        self._free_ids = list(reversed(range(self._shape.sequences)))
        self._free_cells = list(reversed(range(self._shape.cache_tokens)))
        self._holders = [0] * self._shape.cache_tokens
        self._active: list[Sequence] = []
        self._idle: list[Sequence] = []  # Least recently used first.

    @property
    def free_cells(self) -> int:
        return len(self._free_cells)

    def match(self, tokens: list[int], limit: int) -> Match:
        """The sequence that spares the most of the first `limit` tokens."""
        source, best, seen = None, 0, 0
        for sequence in (*self._active, *reversed(self._idle)):
            length = common_length(sequence.tokens, tokens, limit)
            seen = max(seen, length)
            usable = self._shape.rewinds or length == len(sequence.tokens)
            if length > best and usable and self._runner.holds(sequence.id, length):
                source, best = sequence, length
        return Match(source, best, seen)

    def open(self, match: Match) -> Sequence:
        """A new active sequence, which starts with the matched prefix if there is room for that."""
        source, length = match.source, match.length
        if source in self._idle:
            assert source is not None
            self._idle.remove(source)
            if length == len(source.tokens) and self._shape.rewinds:
                self._active.append(source)
                return source
            self._idle.append(source)
        if not self._free_ids:
            self._drop(self._idle.pop(0))
        sequence = Sequence(self._free_ids.pop())
        self._active.append(sequence)
        if source is not None:
            self._copy(source, sequence, length)
        return sequence

    def reserve(self, sequence: Sequence, length: int, keep: Sequence | None = None) -> bool:
        """Give the sequence cells for `length` tokens, evicting idle sequences other than `keep`."""
        missing = length - len(sequence.cells)
        if len(self._free_cells) < missing:
            kept = set().union(*(item.cells for item in (*self._active, keep) if item))
            if len(kept) + missing > self._shape.cache_tokens:
                return False  # Evicting would lose prefixes and still not make the room.
        while len(self._free_cells) < missing:
            if not self._idle or self._idle[0] is keep:
                return False
            self._drop(self._idle.pop(0))
        for _ in range(missing):
            cell = self._free_cells.pop()
            self._holders[cell] = 1
            sequence.cells.append(cell)
        return True

    def truncate(self, sequence: Sequence, length: int) -> None:
        if length < len(sequence.tokens):
            self._runner.truncate(sequence.id, length)
            del sequence.tokens[length:]
        for cell in reversed(sequence.cells[length:]):
            self._holders[cell] -= 1
            if not self._holders[cell]:
                self._free_cells.append(cell)
        del sequence.cells[length:]

    def close(self, sequence: Sequence) -> None:
        """Let a sequence go idle: it stays for later requests until its room is needed."""
        self._active.remove(sequence)
        self.truncate(sequence, len(sequence.tokens))
        if sequence.tokens:
            self._idle.append(sequence)
        else:
            self._drop(sequence)

    def checkpoint(self, sequence: Sequence) -> None:
        """Keep a copy of the present state, for runners that cannot return to it later."""
        self.close(self.open(Match(sequence, len(sequence.tokens))))

    def clear(self) -> None:
        while self._idle:
            self._drop(self._idle.pop())

    def _copy(self, source: Sequence, target: Sequence, length: int) -> None:
        if not source.tokens:
            return  # It was the only idle sequence, and gave up its id.
        if self._shape.shares_cells:
            target.cells = source.cells[:length]
            for cell in target.cells:
                self._holders[cell] += 1
        elif not self.reserve(target, length, keep=source):
            return
        self._runner.copy(source.id, target.id, length)
        target.tokens = source.tokens[:length]

    def _drop(self, sequence: Sequence) -> None:
        self.truncate(sequence, 0)
        self._free_ids.append(sequence.id)
