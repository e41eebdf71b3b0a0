"""The scoring of one HTTP request's record, which outlives a dropped connection."""

import asyncio
import contextlib
import functools
from collections.abc import Hashable
from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import limits, rows
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.fields import get_field
from rubricd.rubrics.requests import PendingScoreRecord, RequestChunk, RequestOptions
from rubricd.rubrics.results import Event, Result
from rubricd.server.admission import AdmissionController, AdmissionError, Reservation
from rubricd.server.handler import Handler

OUTAGE_STATUS_NAMES = ("unavailable", "deadline")
# Every result and event repeats the record's id.
MAX_RECORD_ID_LENGTH = 4096
# Every judgment repeats the rubric, and a call keeps all of its results in memory.
MAX_REPLY_BYTES = 128 * limits.MIB
# The approximate size of an item's verdict in a reply, without its criterion and explanation.
VERDICT_BYTES = 128


def count_responses(record: rows.Row) -> int:
    """Returns the number of results that `record` gets."""
    with contextlib.suppress(StatusError):  # `PendingScoreRecord` reports it, in one result
        return len(rows.find_responses(record))
    return 1


def _check_record_limits(record: rows.Row, samples: int | None) -> None:
    """Raises `invalid` above the limits of one gRPC request, which a client would split."""
    if (response_count := count_responses(record)) > limits.MAX_RESPONSES:
        problem = f"must number at most {limits.MAX_RESPONSES:,}, not {response_count:,}"
        raise InvalidError("responses", problem)
    if response_count * (samples or 1) > limits.MAX_JUDGMENTS:
        raise InvalidError("samples", f"times responses must be at most {limits.MAX_JUDGMENTS:,}")
    if len(str(get_field(record, "id"))) > MAX_RECORD_ID_LENGTH:
        raise InvalidError("id", f"is longer than {MAX_RECORD_ID_LENGTH:,} characters")


def _check_reply_size(chunks: list[RequestChunk]) -> None:
    """Raises `invalid` if the rubric, repeated for each judgment, exceeds MAX_REPLY_BYTES."""
    byte_count = 0
    for chunk in chunks:
        request = chunk.request
        assert isinstance(request, api.ScoreRequest)
        rubric_bytes = sum(item.ByteSize() + VERDICT_BYTES for item in request.rubric)
        byte_count += len(request.responses) * (request.samples or 1) * rubric_bytes
    if byte_count > MAX_REPLY_BYTES:
        raise InvalidError(
            "responses",
            f"would repeat {byte_count // limits.MIB:,} MiB of rubric items in the reply, and the "
            f"limit is {MAX_REPLY_BYTES // limits.MIB} MiB; send fewer in each request",
        )


class ScoreCall:
    """Runs a record's requests, and keeps every event so that a retry can read them all."""

    def __init__(self, record: rows.Row, options: RequestOptions) -> None:
        """Parses `record`, on any thread. Raises `invalid` for one that exceeds a limit."""
        _check_record_limits(record, options.samples)
        self.events: list[Event] = []
        # Set by each event. A reader clears it.
        self.has_new_events = asyncio.Event()
        self.finished = asyncio.Event()
        self._chunks = PendingScoreRecord(record, 0, options, self._add_event).chunks
        _check_reply_size(self._chunks)
        self._reservation: Reservation | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, caller: Hashable, handler: Handler, admission: AdmissionController) -> None:
        """Raises `AdmissionError`. Otherwise `close` must be called."""
        cost = sum(chunk.cost for chunk in self._chunks) or limits.REQUEST_OVERHEAD
        try:
            self._reservation = admission.admit_call(cost)
        except AdmissionError:
            self.close()
            raise
        for chunk in self._chunks:
            emit = functools.partial(_receive_event, chunk)
            self._tasks.append(asyncio.create_task(handler.answer(chunk.request, caller, emit)))

    def list_results(self) -> list[Result]:
        """Returns the results received so far, in the order of the responses."""
        results = [event.result for event in self.events if event.result]
        return sorted(results, key=lambda result: result.index)

    def close(self) -> None:
        """Aborts the jobs that no other caller waits for."""
        if not self.finished.is_set():
            for task in self._tasks:
                task.cancel()
        if self._reservation:
            self._reservation.release()
        self._chunks.clear()  # breaks the reference cycle between a record and its chunks

    def _add_event(self, event: Event) -> None:
        self.events.append(event)
        self.has_new_events.set()
        if event.last:
            self.finished.set()


def _receive_event(chunk: RequestChunk, **event: Any) -> None:
    chunk.record.receive(chunk, api.Event(**event))


class DetachedCalls:
    """The calls whose connection was dropped, by a hash of their request.

    Only these are reused. An identical request after a delivered reply gets a new judgment.
    """

    def __init__(self) -> None:
        self._calls_by_key: dict[Hashable, dict[ScoreCall, asyncio.TimerHandle]] = {}

    def add_call(self, key: Hashable, call: ScoreCall, grace_seconds: float) -> None:
        """Closes `call` unless a retry takes it within `grace_seconds`."""

        def expire_call() -> None:
            self._remove_call(key, call)
            call.close()

        timer = asyncio.get_running_loop().call_later(grace_seconds, expire_call)
        self._calls_by_key.setdefault(key, {})[call] = timer

    def pop_call(self, key: Hashable) -> ScoreCall | None:
        """Discards a call that has ended in an outage, because a new attempt may succeed."""
        for call in list(self._calls_by_key.get(key, ())):
            self._remove_call(key, call)
            has_outage = any(result.status in OUTAGE_STATUS_NAMES for result in call.list_results())
            if not (call.finished.is_set() and has_outage):
                return call
            call.close()
        return None

    def _remove_call(self, key: Hashable, call: ScoreCall) -> None:
        calls = self._calls_by_key[key]
        calls.pop(call).cancel()
        if not calls:
            del self._calls_by_key[key]
