"""One request's entry in the replica's ledger of request memory. `memory_costs.py` says what each part takes."""

from typing import Literal

from modelserver_core.protocol.errors import RequestError
from modelserver_core.request_memory import MemoryLedger

Part = Literal["request", "upload", "envelope", "parsed", "images", "preparing", "prompts", "reply", "unread"]


class RequestMemory:
    """The bytes that a request holds, by what they are for."""

    def __init__(self, ledger: MemoryLedger, caller_id: str) -> None:
        self._max_bytes = ledger.limits.share
        self._reservation = ledger.reservation(caller_id)
        self._parts: dict[Part, int] = {}
        self.peak_bytes = 0

    def hold(self, part: Part, size: int) -> None:
        """Hold `size` bytes for a part from now on. Raises a 413 if they could never fit, or a 429 if not just now."""
        total = self._reservation.size - self._parts.get(part, 0) + size
        if total > self._max_bytes:
            message = (
                f"This request and its reply need more than {self._max_bytes / 2**20:.0f} MiB of memory, the most that "
                "one request may have on this server. Send less at once, or ask for fewer choices or logprobs."
            )
            raise RequestError(message, "request_too_large", 413)
        try:
            self._reservation.resize(total)
        except RequestError as error:
            # As for a full queue, a 429 makes the gateway try another replica.
            raise RequestError(str(error), error.code, 429) from None
        self._parts[part] = size
        self.peak_bytes = max(self.peak_bytes, total)

    def add(self, part: Part, size: int) -> None:
        self.hold(part, self._parts.get(part, 0) + size)

    def hold_at_least(self, size: int) -> None:
        """Add to the reply's part, if all parts together hold less than `size`."""
        self.add("reply", max(0, size - self._reservation.size))

    def release(self) -> None:
        self._reservation.resize(0)
        self._parts.clear()
