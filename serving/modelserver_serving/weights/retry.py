"""Retries a request with exponential backoff."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from modelserver_core.spec.status import ModelServerError

log = logging.getLogger(__name__)

T = TypeVar("T")

BACKOFF_SECONDS: tuple[float, ...] = (0.5, 1, 2, 4, 8)


class TransientError(Exception):
    """A request failed in a way that is worth a retry."""

    def __init__(self, cause: str, retry_after: float = 0, if_lasting: ModelServerError | None = None) -> None:
        """`if_lasting` is the error for when the retries have run out. By default, that blames the network."""
        super().__init__(cause)
        self.if_lasting = if_lasting
        self.retry_after = retry_after


def with_retries(
    address: object,
    attempt: Callable[[], T],
    position: Callable[[], int] = lambda: 0,
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    """Run `attempt`, and retry it after each TransientError until the backoff runs out.

    The backoff starts over whenever `position` has advanced, so a download that keeps moving is never abandoned.
    `address` is only shown in messages.
    """
    delays = iter(BACKOFF_SECONDS)
    furthest = position()
    while True:
        try:
            return attempt()
        except TransientError as error:
            if position() > furthest:
                delays = iter(BACKOFF_SECONDS)
                furthest = position()
            backoff = next(delays, None)
            if backoff is None:
                raise error.if_lasting or ModelServerError(
                    "Unreachable",
                    f"Cannot get {address} ({error}): check the address and the network. Behind a proxy, set the "
                    "chart's download.proxy (for `run`, HTTPS_PROXY).",
                ) from None
            delay = max(backoff, error.retry_after)
            log.warning("%s: %s; trying again in %g s", address, error, delay)
            sleep(delay)
