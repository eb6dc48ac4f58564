"""Drafts tokens for speculative decoding by prompt lookup: text that has begun to repeat is likely to go on repeating.

A draft token is accepted only where the sampler picks that very token, so speculation never changes an answer.
"""

from itertools import takewhile

_IMAGE_TOKEN = "\U0010ffff"
_MAX_NGRAM = 3
_MAX_MATCH_LENGTH = 16
# A longer match is likelier to go on, so acceptance rates are kept in buckets by the length of the match.
_BUCKET_BY_MATCH_LENGTH = (0, 0, 1, 2, 3, 4, 4, 4, 5, 5, 5, 5, 5, 5, 5, 5, 6)
_PRIOR_ACCEPTANCE_RATES = (0.12, 0.25, 0.35, 0.5, 0.65, 0.8, 0.9)
# The prior counts as this many observations, and each new observation multiplies the older ones by the decay.
_PRIOR_WEIGHT = 4.0
_DECAY = 0.97
_MIN_PROBABILITY = 0.05


class PromptLookupDrafter:
    """Drafts one request's next tokens from an earlier occurrence of its last tokens.

    It checks its first draft token against every generated token, whether or not the scheduler used the draft. So it
    learns the acceptance rate at no cost.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # The job's own list, which the job appends to.
        self._text = ""
        """A character for each token. Searching it is quick, and an index of n-grams takes 100 times the memory."""
        self._draft_start = 0
        """The position from which draft tokens are copied."""
        self._match_length = 0
        """How many tokens before `_draft_start` equal the last tokens. Zero means that there is no draft."""
        self._accepted = [rate * _PRIOR_WEIGHT for rate in _PRIOR_ACCEPTANCE_RATES]
        self._drafted = [_PRIOR_WEIGHT] * len(_PRIOR_ACCEPTANCE_RATES)

    def advance(self) -> None:
        """Update the acceptance rate and the match for the token that the job has just appended."""
        if self._match_length:
            bucket = _BUCKET_BY_MATCH_LENGTH[self._match_length]
            self._drafted[bucket] = self._drafted[bucket] * _DECAY + 1
            self._accepted[bucket] *= _DECAY
            if self._tokens[self._draft_start] == self._tokens[-1]:
                self._accepted[bucket] += 1
                self._match_length = min(self._match_length + 1, _MAX_MATCH_LENGTH)
            else:
                self._match_length = 0
            self._draft_start += 1
        if self._match_length <= _MAX_NGRAM:
            self._find_longer_match()

    def acceptance_probabilities(self, limit: int) -> list[float]:
        """For each of up to `limit` draft tokens, return the probability that it and all before it are accepted."""
        if not self._match_length:
            return []
        available = len(self._tokens) - self._draft_start
        probability = 1.0
        probabilities = []
        for offset in range(min(limit, available)):
            bucket = _BUCKET_BY_MATCH_LENGTH[min(self._match_length + offset, _MAX_MATCH_LENGTH)]
            probability *= self._accepted[bucket] / self._drafted[bucket]
            if probability < _MIN_PROBABILITY:
                break
            probabilities.append(probability)
        return probabilities

    def draft(self, count: int) -> list[int]:
        """Return the next `count` draft tokens, or those of them that come before an image."""
        tokens = self._tokens[self._draft_start : self._draft_start + count]
        return list(takewhile(lambda token: token >= 0, tokens))

    def _find_longer_match(self) -> None:
        """Switch to the latest occurrence of the longest final n-gram, if it matches more than the present match."""
        tokens = self._tokens
        end = len(tokens)
        self._text += "".join([chr(token) if token >= 0 else _IMAGE_TOKEN for token in tokens[len(self._text) :]])
        for size in range(_MAX_NGRAM, 0, -1):
            found = self._text.rfind(self._text[-size:], 0, end - 1)
            if found >= 0:
                start = found + size
                break
        else:
            return
        limit = min(start, _MAX_MATCH_LENGTH)
        length = 0
        while length < limit and tokens[start - length - 1] == tokens[end - length - 1]:
            length += 1
        if length > self._match_length:
            self._draft_start = start
            self._match_length = length
