"""Tracks the errors that concern one of an upstream's model names, and not the upstream as a whole."""

import time
from collections.abc import Iterable

# No health check can tell when one model works again, so a request tries again after this long.
_FAILING_SECONDS = 30


class NamePauses:
    """Providers grant access, limit rates and break down for each model, so one name must not rest the others."""

    def __init__(self) -> None:
        self._retry_at: dict[str, float] = {}
        self._failing_until: dict[str, float] = {}

    def back_off(self, name: str, seconds: float) -> None:
        self._retry_at[name] = max(self.retry_at(name), time.monotonic() + seconds)

    def retry_at(self, name: str) -> float:
        """Return the monotonic time at which the name's last Retry-After ends."""
        return self._retry_at.get(name, 0.0)

    def record_failure(self, name: str) -> None:
        self._failing_until[name] = time.monotonic() + _FAILING_SECONDS

    def record_success(self, name: str) -> None:
        self._failing_until.pop(name, None)

    def are_failing(self, names: Iterable[str]) -> bool:
        return all(time.monotonic() < self._failing_until.get(name, 0.0) for name in names)
