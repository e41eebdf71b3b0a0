"""Exponential back-off, for every retry loop in the client and the service."""

from collections.abc import Iterator


def iterate_delays(initial_seconds: float, max_seconds: float) -> Iterator[float]:
    """Yields delays without end. Each is twice the last, up to `max_seconds`."""
    delay = min(initial_seconds, max_seconds)
    while True:
        yield delay
        delay = min(2 * delay, max_seconds)
