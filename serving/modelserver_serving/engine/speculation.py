"""Prompt lookup: guesses that text which has begun to repeat goes on repeating.

A guess is kept only where the sampler picks that very token, so guessing never changes an answer.
"""

_KEY = 2
_LONGEST_MATCH = 16
# By the length of the match: the class that it counts in, and each class's hit rate before any evidence.
_CLASS = (0, 0, 0, 1, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 4, 5)
_PRIOR = (0.25, 0.35, 0.5, 0.65, 0.8, 0.9)
_PRIOR_WEIGHT = 4.0
_MEMORY = 0.97


class Lookup:
    """Guesses for one request. It scores its guess at every token, tried or not, so it learns for free."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._follower: dict[tuple[int, ...], int] = {}
        self._indexed = _KEY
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
        if self._match <= _KEY + 1:
            self._search()

    def draft(self, limit: int, threshold: float) -> list[int]:
        """The next tokens, for as long as the chance that all are right stays above `threshold`."""
        chance, count = 1.0, 0
        while self._match and count < min(limit, len(self._tokens) - self._source):
            kind = _CLASS[min(self._match + count, _LONGEST_MATCH)]
            chance *= self._hits[kind] / self._tries[kind]
            if chance <= threshold:
                break
            count += 1
        return self._tokens[self._source : self._source + count]

    def _search(self) -> None:
        tokens, end = self._tokens, len(self._tokens)
        for position in range(self._indexed, end):
            self._follower[tuple(tokens[position - _KEY : position])] = position
            self._follower[tuple(tokens[max(0, position - _KEY - 1) : position])] = position
        self._indexed = max(self._indexed, end)
        source = self._follower.get(tuple(tokens[-_KEY - 1 :])) or self._follower.get(tuple(tokens[-_KEY:]), 0)
        match = 0
        while match < min(source, _LONGEST_MATCH) and tokens[source - match - 1] == tokens[end - match - 1]:
            match += 1
        if match > self._match:
            self._source, self._match = source, match
