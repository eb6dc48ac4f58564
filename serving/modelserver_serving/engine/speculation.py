"""Prompt lookup: guesses that text which has begun to repeat goes on repeating.

A guess is kept only where the sampler picks that very token, so guessing never changes an answer.
"""

_LONGEST_KEY = 3
_LONGEST_MATCH = 16
# By the length of the match: the class that it counts in, and each class's hit rate before any evidence.
_CLASS = (0, 0, 1, 2, 3, 4, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5, 6)
_PRIOR = (0.12, 0.25, 0.35, 0.5, 0.65, 0.8, 0.9)
_PRIOR_WEIGHT = 4.0
_MEMORY = 0.97
_LEAST_CHANCE = 0.05


class Lookup:
    """Guesses for one request. It scores its guess at every token, tried or not, so it learns for free."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = 1
        self._source = 0
        self._match = 0
        self._hits = [rate * _PRIOR_WEIGHT for rate in _PRIOR]
        self._tries = [_PRIOR_WEIGHT] * len(_PRIOR)

    def advance(self) -> None:
        """Take note of the token just appended to the list."""
        tokens = self._tokens
        if self._match:
            hit, kind = tokens[self._source] == tokens[-1], _CLASS[self._match]
            self._hits[kind] = self._hits[kind] * _MEMORY + hit
            self._tries[kind] = self._tries[kind] * _MEMORY + 1
            self._source, self._match = self._source + 1, min(self._match + 1, _LONGEST_MATCH) if hit else 0
        if self._match <= _LONGEST_KEY:
            self._search()

    def chances(self, limit: int) -> list[float]:
        """For each token that could be guessed, the chance that it and all before it are right."""
        chance, chances = 1.0, []
        for count in range(min(limit, len(self._tokens) - self._source) if self._match else 0):
            kind = _CLASS[min(self._match + count, _LONGEST_MATCH)]
            chance *= self._hits[kind] / self._tries[kind]
            if chance < _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances

    def draft(self, count: int) -> list[int]:
        return self._tokens[self._source : self._source + count]

    def _search(self) -> None:
        tokens, end = self._tokens, len(self._tokens)
        sizes = range(_LONGEST_KEY, 0, -1)
        for position in range(self._indexed, end):
            for size in sizes:
                self._follower[tuple(tokens[max(0, position - size) : position])] = position
        self._indexed = max(self._indexed, end)
        source = next(filter(None, (self._follower.get(tuple(tokens[-size:])) for size in sizes)), 0)
        match = 0
        while match < min(source, _LONGEST_MATCH) and tokens[source - match - 1] == tokens[end - match - 1]:
            match += 1
        if match > self._match:
            self._source, self._match = source, match
