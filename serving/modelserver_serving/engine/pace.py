"""Learns what steps cost on this machine, to size prompt chunks and to price guesses."""

# The longest that a prompt should hold up running streams.
PAUSE_SECONDS = 0.15
_LEAST_CHUNK = 16


def _blend(old: float | None, new: float, weight: float) -> float:
    return new if old is None else old + weight * (new - old)


class Pace:
    def __init__(self) -> None:
        self._prompt_token: float | None = None
        self._guess: float | None = None
        self._plain_step: dict[int, float] = {}

    def record(self, streams: int, guesses: int, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens:
            if prompt_tokens >= _LEAST_CHUNK:
                self._prompt_token = _blend(self._prompt_token, seconds / (prompt_tokens + streams), 0.5)
        elif not guesses:
            self._plain_step[streams] = _blend(self._plain_step.get(streams), seconds, 0.2)
            if self._prompt_token is not None:
                # Drift back to the best case, so that one slow spell does not end guessing for good.
                self._guess = _blend(self._guess, self._prompt_token, 0.005)
        elif streams in self._plain_step:
            self._guess = _blend(self._guess, max(0.0, seconds - self._plain_step[streams]) / guesses, 0.1)

    def prompt_budget(self, streams: int, most: int) -> int:
        """How many prompt tokens may share a step with this many streams."""
        if not streams:
            return most
        affordable = int(PAUSE_SECONDS / self._prompt_token) - streams if self._prompt_token else 0
        return min(most, max(_LEAST_CHUNK, affordable))

    def guess_threshold(self, streams: int) -> float:
        """The chance above which a guess yields tokens faster than plain steps do."""
        if self._guess is None or streams not in self._plain_step:
            return 1.0
        return max(0.1, self._guess * streams / self._plain_step[streams])
