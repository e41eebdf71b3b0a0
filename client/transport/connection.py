"""Delivers exactly one result for each request, across reconnections and frontends.

One thread owns all connection state, and other threads post commands to it, so a client can be
shared between threads and event loops. The thread starts on first use and exits when idle.
"""

import functools
import logging
import queue
import random
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from rubricd.backoff import iterate_delays
from rubricd.client.transport.channel import (
    Target,
    describe_rpc_error,
    ensure_grpc_usable,
    is_forked_child,
)
from rubricd.client.transport.stream import ScoreStream
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import STOPPING, DeadlineError, StatusError, UnavailableError
from rubricd.rubrics.requests import RequestChunk

log = logging.getLogger("rubricd")

TICK_SECONDS = 0.1
# A frontend sends a message at least every 2 s.
READ_TIMEOUT_SECONDS = 10.0
# Caps `reconnect_seconds` while every connection has been refused: the address is probably wrong.
INITIAL_CONNECT_TIMEOUT_SECONDS = 5.0
IDLE_TIMEOUT_SECONDS = 30.0
# Added to a sent request's timeout, so that the frontend's partial results arrive first.
DEADLINE_GRACE_SECONDS = 1.0
# A request that was in flight during this many stream failures may be their cause, and fails.
MAX_RESEND_COUNT = 32
INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 1.0


class Connection:
    def __init__(self, target: Target, reconnect_seconds: float) -> None:
        self.target = target
        self.reconnect_seconds = reconnect_seconds
        # The latest flow-control window, which limits how far input readers read ahead.
        self.window = 1 << 20
        # Called on the connection's thread when the window grows.
        self.window_listeners: set[Callable[[], None]] = set()
        # Whether any connection attempt got a response or timed out, rather than being refused.
        self.has_reached_server = False
        self._command_queue: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._queued_chunks: OrderedDict[str, RequestChunk] = OrderedDict()
        self._prefetches: deque[Iterator[RequestChunk]] = deque()
        # New requests go to `_active_stream`. The other streams are on draining frontends.
        self._streams: list[ScoreStream] = []
        self._active_stream: ScoreStream | None = None
        self._address_index = random.randrange(len(target.addresses))
        self._failure_count = 0
        self._backoff_delays = iterate_delays(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        # The times of the last two connection failures per address.
        self._failure_times: deque[float] = deque(maxlen=2 * len(target.addresses))
        self._retry_at = 0.0
        self._last_error_message = f"no answer from the frontend at {', '.join(target.addresses)}"
        self._last_healthy_at = 0.0
        self._last_busy_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            Connection,
            (self.target, self.reconnect_seconds),
            {"has_reached_server": self.has_reached_server},
        )

    # Any thread.

    def submit(self, chunks: list[RequestChunk]) -> None:
        self._execute(self._enqueue, chunks)

    def prefetch(self, chunks: Iterator[RequestChunk]) -> None:
        """`chunks` is consumed as the window allows, on the connection's thread."""
        self._execute(self._prefetches.append, chunks)

    def cancel(self, chunks: list[RequestChunk]) -> None:
        if not (is_forked_child() or sys.is_finalizing()):
            self._execute(self._cancel_chunks, chunks)

    def close(self) -> None:
        if self._thread and not is_forked_child():
            closed = threading.Event()
            self._execute(self._close, closed)
            closed.wait()

    def _execute(self, method: Callable[..., None], *args: Any) -> None:
        ensure_grpc_usable()
        self._post(method, *args)
        with self._lock:
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="rubricd", daemon=True)
                self._thread.start()

    def _post(self, method: Callable[..., None], *args: Any) -> None:
        self._command_queue.put(functools.partial(method, *args))

    # The connection's thread.

    def _run(self) -> None:
        next_tick = self._last_busy_at = self._last_healthy_at = time.monotonic()
        while True:
            try:
                self._run_commands()
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + TICK_SECONDS
                    self._check_timeouts(now)
                self._send_queued()
            except Exception as error:  # a bug here must not block callers forever
                log.exception("the rubricd client failed")
                self._fail_all(UnavailableError("internal", f"the client raised {error!r}"))
            with self._lock:
                if (
                    not (self._streams or self._queued_chunks or self._prefetches)
                    and self._command_queue.empty()
                ):
                    self._thread = None
                    return

    def _run_commands(self) -> None:
        try:
            command = self._command_queue.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return
        command()
        for _ in range(self._command_queue.qsize()):
            self._command_queue.get()()

    def _enqueue(self, chunks: list[RequestChunk]) -> None:
        self._queued_chunks.update((chunk.id, chunk) for chunk in chunks)

    def _cancel_chunks(self, chunks: Iterable[RequestChunk]) -> None:
        for chunk in chunks:
            self._queued_chunks.pop(chunk.id, None)
            for stream in self._streams:
                if chunk.id in stream.chunks:
                    stream.cancel(chunk)

    def _send_queued(self) -> None:
        stream = self._active_stream
        if (
            not stream
            and (self._queued_chunks or self._prefetches)
            and time.monotonic() >= self._retry_at
        ):
            self._connect()
        if stream and stream.window:
            while self._queued_chunks and stream.has_capacity(
                next(iter(self._queued_chunks.values()))
            ):
                stream.send(self._queued_chunks.popitem(last=False)[1])
            while (
                self._prefetches
                and not self._queued_chunks
                and 4 * stream.background_cost < stream.window
            ):
                if chunk := next(self._prefetches[0], None):
                    stream.send(chunk)
                else:
                    self._prefetches.popleft()
        for stream in list(self._streams):
            stream.flush()
            if stream is not self._active_stream and not stream.chunks:
                self._streams.remove(stream)
                stream.close_send()

    def _connect(self) -> None:
        address = self.target.addresses[self._address_index % len(self.target.addresses)]
        on_events = functools.partial(self._post, self._on_events)
        self._active_stream = ScoreStream(
            self.target, address, on_events, functools.partial(self._post, self._on_end)
        )
        self._streams.append(self._active_stream)

    def _on_events(self, stream: ScoreStream, message: api.Events) -> None:
        for event in message.events:
            if chunk := stream.chunks.get(event.id):
                chunk.record.receive(chunk, event)
                if not chunk.unanswered:
                    stream.remove(chunk)
        if stream is self._active_stream:
            has_grown = message.window > self.window
            self.window = stream.window = message.window
            for listener in self.window_listeners.copy() if has_grown else ():
                listener()
            self.has_reached_server = True
            if self._failure_count:
                self._failure_count = 0
                self._failure_times.clear()
                self._backoff_delays = iterate_delays(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
            # Fail over from a frontend that is draining or has no workers.
            if message.draining or any(
                event.result.error.code == "no_worker" for event in message.events
            ):
                self._active_stream = None
                self._address_index += 1

    def _on_end(self, stream: ScoreStream, error: grpc.RpcError | None) -> None:
        if error and error.code() == grpc.StatusCode.UNAUTHENTICATED:
            self._fail_all(
                StatusError(
                    api.STATUS_INVALID,
                    "bad_token",
                    describe_rpc_error(stream.address, error),
                    "token",
                )
            )
        if error and error.details() == STOPPING:
            self.has_reached_server = True
        reason = (
            describe_rpc_error(stream.address, error)
            if error
            else f"{stream.address} closed the stream"
        )
        self._abort_stream(stream, reason)

    def _abort_stream(self, stream: ScoreStream, reason: str) -> None:
        """Abort a failed stream, and requeue its unanswered requests at the front."""
        if stream not in self._streams:
            return
        self._streams.remove(stream)
        stream.abort()
        self._last_error_message = reason
        if stream.chunks:
            log.warning("%s; resending %d requests", reason, len(stream.chunks))
        chunks, stream.chunks = stream.chunks, {}
        for chunk in reversed(chunks.values()):
            chunk.resend_count += 1
            chunk.waiting_since = time.monotonic()
            self._queued_chunks[chunk.id] = chunk
            self._queued_chunks.move_to_end(chunk.id, last=False)
        exhausted = [chunk for chunk in chunks.values() if chunk.resend_count >= MAX_RESEND_COUNT]
        self._fail_chunks(exhausted, self._make_no_frontend_error())
        if stream is self._active_stream:
            self._active_stream = None
            self._address_index += 1
            self._failure_count += 1
            self._failure_times.append(time.monotonic())
            has_tried_all = self._failure_count % len(self.target.addresses) == 0
            delay = next(self._backoff_delays) if has_tried_all else 0
            self._retry_at = time.monotonic() + random.uniform(delay / 2, delay)

    def _check_timeouts(self, now: float) -> None:
        for stream in list(self._streams):
            read_timeout = READ_TIMEOUT_SECONDS if stream.window else READ_TIMEOUT_SECONDS / 2
            if now - stream.last_message_at > read_timeout:
                self.has_reached_server = True
                self._abort_stream(
                    stream,
                    f"the frontend at {stream.address} sent no message for {read_timeout:g} s",
                )
        chunks = self._list_pending_chunks()
        for chunk in chunks:
            if self._is_expired(chunk, now):
                message = f"request exceeded timeout={float(chunk.record.options.timeout or 0):g} s"
                self._fail_chunks([chunk], DeadlineError("timeout", message))
        if chunks or self._prefetches:
            self._last_busy_at = now
        elif now - self._last_busy_at > IDLE_TIMEOUT_SECONDS:
            self._active_stream = None
        if (self._active_stream and self._active_stream.window) or not (
            self._queued_chunks or self._prefetches
        ):
            self._last_healthy_at = now
        elif len(self._failure_times) == self._failure_times.maxlen:
            reconnect_timeout = self.reconnect_seconds
            if not self.has_reached_server:
                reconnect_timeout = min(reconnect_timeout, INITIAL_CONNECT_TIMEOUT_SECONDS)
            # Requests queued before `cutoff` have had the timeout and two attempts per address.
            cutoff = min(now - reconnect_timeout, self._failure_times[0])
            if self._last_healthy_at < cutoff:
                stale = [
                    chunk for chunk in self._queued_chunks.values() if chunk.waiting_since < cutoff
                ]
                self._fail_chunks(
                    [*stale, *self._drain_prefetches()], self._make_no_frontend_error()
                )

    def _is_expired(self, chunk: RequestChunk, now: float) -> bool:
        grace = 0 if chunk.id in self._queued_chunks else DEADLINE_GRACE_SECONDS
        return chunk.expires_at is not None and chunk.expires_at + grace <= now

    def _close(self, closed: threading.Event) -> None:
        try:
            self._fail_all(UnavailableError("closed", "the client was closed"))
            for stream in self._streams:
                stream.close_send(timeout=1)  # so that the cancellations arrive
                stream.abort()
            self._streams, self._active_stream = [], None
        finally:
            closed.set()

    def _list_pending_chunks(self) -> list[RequestChunk]:
        sent = (chunk for stream in self._streams for chunk in stream.chunks.values())
        return [*self._queued_chunks.values(), *sent]

    def _drain_prefetches(self) -> list[RequestChunk]:
        prefetches = list(self._prefetches)
        self._prefetches.clear()
        return [chunk for chunks in prefetches for chunk in chunks]

    def _make_no_frontend_error(self) -> StatusError:
        return UnavailableError("no_frontend", self._last_error_message)

    def _fail_all(self, failure: StatusError) -> None:
        self._fail_chunks([*self._list_pending_chunks(), *self._drain_prefetches()], failure)

    def _fail_chunks(self, chunks: list[RequestChunk], failure: StatusError) -> None:
        self._cancel_chunks(chunks)
        for chunk in chunks:
            chunk.record.fail(chunk, failure)
