"""How many calls to keep open on a server that rejects calls when it is full. No I/O, no clock."""

import math

# The limit exceeds its base by 1 after this long, by 125 after five times as long, and so on.
PROBE_SECONDS = 2.0
# After this long without a rejection there is no limit.
RESET_SECONDS = 30.0


class ConcurrencyLimit:
    """A rejection lowers the limit to what the server holds. It then grows as in TCP CUBIC.

    Growth follows time and not completed calls, because one call can take a minute.
    """

    def __init__(self) -> None:
        self._base = 1
        self._resume_at = -math.inf

    def record_rejection(self, in_flight: int, retry_after_seconds: float, now: float) -> None:
        self._base = max(in_flight, 1)
        self._resume_at = max(self._resume_at, now + retry_after_seconds)

    def get_limit(self, now: float) -> float:
        elapsed = max(now - self._resume_at, 0)
        if elapsed >= RESET_SECONDS:
            return math.inf
        return self._base + math.floor((elapsed / PROBE_SECONDS) ** 3)

    def admits_call(self, in_flight: int, now: float) -> bool:
        return now >= self._resume_at and in_flight < self.get_limit(now)
