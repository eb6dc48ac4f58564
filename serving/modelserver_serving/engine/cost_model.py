"""Measures how long steps take on this machine, to size prefill chunks and to decide when speculation pays."""

from collections.abc import Sequence

# The longest that a prefill chunk should delay the requests that are decoding.
MAX_DECODE_PAUSE_SECONDS = 0.25
_MIN_PREFILL_CHUNK = 16
# A measured slowdown expires, so that one slow spell does not switch speculation off for good.
_SLOWDOWN_EXPIRY_STEPS = 1000
# Speculation must promise at least this speedup, since the measurements are noisy.
_MIN_SPEEDUP = 1.03


def _moving_average(average: float | None, sample: float, weight: float) -> float:
    return sample if average is None else average + weight * (sample - average)


class CostModel:
    """Moving averages of step times. Throughout, `decodes` is the number of requests that decode in a step."""

    def __init__(self, tile_rows: int = 1) -> None:
        self._tile_rows = tile_rows
        self._step_count = 0
        self._prefill_token_seconds: float | None = None
        self._decode_step_seconds: dict[int, float] = {}
        """By `decodes`: the time of a step with no prefill and no draft tokens."""
        # A table, since kernels work in tiles: a second row may double the time, and a fourth be free.
        self._slowdowns: dict[tuple[int, int], tuple[float, int]] = {}
        """By `decodes` and draft tokens: the factor by which the drafts slow a step, and the step that last saw it."""

    def record(self, decodes: int, draft_tokens: int, prefill_tokens: int, seconds: float) -> None:
        """Update the averages with a step that has just run."""
        self._step_count += 1
        if prefill_tokens:
            if prefill_tokens >= _MIN_PREFILL_CHUNK:
                token_seconds = seconds / (prefill_tokens + decodes)
                self._prefill_token_seconds = _moving_average(self._prefill_token_seconds, token_seconds, 0.5)
        elif not draft_tokens:
            self._decode_step_seconds[decodes] = _moving_average(self._decode_step_seconds.get(decodes), seconds, 0.2)
        elif decodes in self._decode_step_seconds:
            sample = seconds / self._decode_step_seconds[decodes]
            slowdown = _moving_average(self._measured_slowdown(decodes, draft_tokens), sample, 0.3)
            self._slowdowns[decodes, draft_tokens] = (max(1.0, slowdown), self._step_count)

    def prefill_seconds(self, tokens: int) -> float:
        """Return how long that many tokens take to prefill, or 0 before that has been measured."""
        return tokens * (self._prefill_token_seconds or 0)

    def prefill_budget(self, decodes: int, limit: int) -> int:
        """Return how many prompt tokens, up to `limit`, a step may prefill without stalling its decodes."""
        if not decodes:
            return limit
        budget = 0
        if self._prefill_token_seconds:
            budget = int(MAX_DECODE_PAUSE_SECONDS / self._prefill_token_seconds)
        tiles = round(budget / self._tile_rows)
        if tiles:
            budget = tiles * self._tile_rows
        return min(limit, max(_MIN_PREFILL_CHUNK, budget))

    def best_draft_count(self, decodes: int, probabilities: Sequence[float]) -> int:
        """Return how many draft tokens to verify for the most tokens a second.

        `probabilities` holds each candidate's probability of being accepted, highest first.
        """
        step_seconds = self._decode_step_seconds.get(decodes)
        if self._prefill_token_seconds is None or not step_seconds:
            return 0
        best_count = 0
        best_speedup = _MIN_SPEEDUP
        slowdown = 1.0
        expected_tokens = float(decodes)
        for count, probability in enumerate(probabilities, 1):
            expected_tokens += probability
            measured = self._measured_slowdown(decodes, count)
            if measured is None:
                # Until it is measured, assume that one more draft token costs as much as a prefill token.
                slowdown += self._prefill_token_seconds / step_seconds
            else:
                slowdown = measured
            speedup = expected_tokens / decodes / slowdown
            if speedup > best_speedup:
                best_count = count
                best_speedup = speedup
        return best_count

    def _measured_slowdown(self, decodes: int, draft_tokens: int) -> float | None:
        """Return the slowdown for such a step, or None if it was never measured or has expired."""
        slowdown, measured_at = self._slowdowns.get((decodes, draft_tokens), (None, 0))
        return slowdown if self._step_count - measured_at < _SLOWDOWN_EXPIRY_STEPS else None
