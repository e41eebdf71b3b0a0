"""Submits one call's records and delivers its events, for both `Client` and `AsyncClient`."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rubricd.client.transport.connection import Connection
from rubricd.rubrics.requests import (
    PendingRecord,
    PendingRubricRecord,
    RequestChunk,
    RequestOptions,
)
from rubricd.rubrics.results import Event

log = logging.getLogger("rubricd")


# What a record that fails validation counts against the window until its events are taken.
INVALID_RECORD_COST = 16 * 1024


@dataclass(frozen=True)
class _EndOfInput:
    error: BaseException | None


class RequestPipeline:
    """Holds one call's in-flight records and undelivered events.

    The input reader calls `submit` and `end_input`, the connection's thread adds events, and the
    caller runs `iterate_events`. There is no lock, because the garbage collector may close an
    abandoned call on any of those threads. Instead, each counter has a single writer.
    """

    def __init__(
        self,
        connection: Connection,
        record_type: type[PendingRecord],
        options: RequestOptions,
        wake_caller: Callable[[], None],
    ) -> None:
        """`wake_caller` is called, on any thread, when `iterate_events` can continue after None."""
        self.is_closed = False
        self._connection = connection
        self._record_type = record_type
        self._options = options
        self._wake_caller = wake_caller
        self._events: deque[Event | _EndOfInput] = deque()
        self._is_caller_waiting = False
        self._chunks_by_position: dict[int, list[RequestChunk]] = {}
        self._positions = itertools.count()
        self._submitted_cost = 0
        self._delivered_cost = 0

    @property
    def has_capacity(self) -> bool:
        return self._submitted_cost - self._delivered_cost <= self._connection.window

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def submit(self, record: Any) -> None:
        if self.is_closed:
            return
        position = next(self._positions)
        # Registered first, because an invalid record emits its last event while it is parsed.
        self._chunks_by_position[position] = []
        chunks = self._record_type(record, position, self._options, self._put_event).chunks
        self._submitted_cost += _sum_costs(chunks)
        if chunks:
            self._chunks_by_position[position] = chunks
            self._connection.submit(chunks)
            if self.is_closed:  # `_close` ran meanwhile, and may have missed these chunks
                self._connection.cancel(chunks)

    def end_input(self, error: BaseException | None = None) -> None:
        """`iterate_events` raises `error` after the events that are already queued."""
        self._put_event(_EndOfInput(error))

    def iterate_events(
        self, resume_input: Callable[[], None]
    ) -> Generator[Event | None, None, None]:
        """Yields each event, and None when the caller should wait. Closing it cancels the rest."""
        is_input_open = True
        self._connection.window_listeners.add(self._wake_caller)
        try:
            while is_input_open or self._chunks_by_position:
                if is_input_open and not self._events:
                    resume_input()
                self._is_caller_waiting = True  # set before the check, so that no wake-up is lost
                if not self._events:
                    yield None
                    continue
                self._is_caller_waiting = False
                event = self._events.popleft()
                if isinstance(event, _EndOfInput):
                    if event.error is not None:
                        raise event.error
                    is_input_open = False
                    continue
                if event.last:
                    chunks = self._chunks_by_position.pop(event.position)
                    self._delivered_cost += _sum_costs(chunks)
                    chunks.clear()  # breaks the reference cycle between a record and its chunks
                yield event
        finally:
            self._close()

    def _put_event(self, event: Event | _EndOfInput) -> None:
        self._events.append(event)
        if self._is_caller_waiting:
            self._is_caller_waiting = False
            self._wake_caller()

    def _close(self) -> None:
        self.is_closed = True
        self._connection.window_listeners.discard(self._wake_caller)
        in_flight = self._chunks_by_position.copy()  # the reader may be adding a record
        if chunks := list(itertools.chain.from_iterable(in_flight.values())):
            self._connection.cancel(chunks)


def _sum_costs(chunks: list[RequestChunk]) -> int:
    return sum(chunk.cost for chunk in chunks) if chunks else INVALID_RECORD_COST


def prefetch_rubrics(
    connection: Connection, prompts: Iterable[Any], namespace: str | None
) -> Future[int]:
    prompt_list = [prompts] if isinstance(prompts, str) else list(prompts)
    options = RequestOptions(namespace=namespace, background=True)
    future: Future[int] = Future()
    future.set_running_or_notify_cancel()
    answered_count = failed_count = 0

    def count_event(event: Event) -> None:
        nonlocal answered_count, failed_count
        answered_count += 1
        if event.rubric and (error := event.rubric.error):
            failed_count += 1
            if failed_count == 1 and error.code != "closed":
                log.warning("could not prefetch a rubric: %s", error.message)
        if answered_count == len(prompt_list):
            future.set_result(answered_count - failed_count)

    def iterate_chunks() -> Iterator[RequestChunk]:
        for position, prompt in enumerate(prompt_list):
            record = PendingRubricRecord({"prompt": prompt}, position, options, count_event)
            if record.chunks:  # an invalid prompt has already emitted its event
                yield record.chunks.pop()  # removed to break the reference cycle

    if prompt_list:
        connection.prefetch(iterate_chunks())
    else:
        future.set_result(0)
    return future
