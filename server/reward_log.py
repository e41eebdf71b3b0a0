"""The reward log's bounded buffer, and the thread that empties it.

The event loop only appends to the buffer, so no state of the disk can delay or fail a reward. A
line that cannot be buffered or written is dropped and counted.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import structlog

from rubricd.rubrics.limits import MIB
from rubricd.runtime import metrics
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.reward_log_segments import SegmentWriter

log = structlog.get_logger()

MAX_BUFFER_BYTES = 64 * MIB
FLUSH_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 10.0
WARNING_INTERVAL_SECONDS = 60.0
# Lines compress to about a quarter, so a batch of this many segments' size fills one segment.
BATCH_SEGMENTS = 4
BUFFER_FULL, WRITE_FAILED = "buffer_full", "write_failed"


class RewardLog:
    def __init__(self, writer: SegmentWriter, max_buffer_bytes: int = MAX_BUFFER_BYTES) -> None:
        self._writer = writer
        self._max_buffer_bytes = max_buffer_bytes
        self._batch_bytes = BATCH_SEGMENTS * writer.segment_bytes
        self._lines: deque[bytes] = deque()
        # Each counter has one writing thread. Their difference is the size of the buffer.
        self._added_bytes = 0
        self._removed_bytes = 0
        self._next_warning_at = 0.0
        self._is_closing = False
        self._wake_up = threading.Event()
        for reason in (BUFFER_FULL, WRITE_FAILED):  # so that `increase` sees the first drop
            metrics.REWARD_LOG_DROPPED.labels(reason)
        # A daemon, so that a disk that hangs cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._run_writer, name="reward-log", daemon=True)
        self._thread.start()

    def add_line(self, encode_line: Callable[[], bytes]) -> None:
        """Never blocks or raises, and encodes nothing if the buffer is full. For one thread."""
        if self._added_bytes - self._removed_bytes >= self._max_buffer_bytes:
            self._count_dropped(1, BUFFER_FULL, "the disk is slower than the results")
            return
        try:
            line = encode_line()
        except Exception as error:  # must not cost the response its result
            self._count_dropped(1, WRITE_FAILED, f"encoding raised {type(error).__name__}")
            return
        self._added_bytes += len(line)
        self._lines.append(line)
        if self._added_bytes - self._removed_bytes >= self._batch_bytes:
            self._wake_up.set()

    def close(self) -> None:
        """Writes the buffered lines, and waits at most CLOSE_TIMEOUT_SECONDS for that."""
        self._is_closing = True
        self._wake_up.set()
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            lost_bytes = self._added_bytes - self._removed_bytes
            log.error("timed out writing the end of the reward log", lost_bytes=lost_bytes)

    def _run_writer(self) -> None:
        while not self._is_closing or self._lines:
            if not self._is_closing and self._added_bytes - self._removed_bytes < self._batch_bytes:
                self._wake_up.wait(FLUSH_SECONDS)
            self._wake_up.clear()
            if self._lines:
                self._write_batch()

    def _write_batch(self) -> None:
        batch, size = [], 0
        while self._lines and size < self._batch_bytes:
            batch.append(line := self._lines.popleft())
            size += len(line)
        try:
            self._writer.append_lines(batch)
            metrics.REWARD_LOG_WRITTEN.inc(len(batch))
        except OSError as error:
            self._count_dropped(len(batch), WRITE_FAILED, str(error))
        self._removed_bytes += size

    def _count_dropped(self, line_count: int, reason: str, cause: str) -> None:
        metrics.REWARD_LOG_DROPPED.labels(reason).inc(line_count)
        if (now := time.monotonic()) >= self._next_warning_at:
            self._next_warning_at = now + WARNING_INTERVAL_SECONDS
            with contextlib.suppress(OSError):  # standard error can be on the same full disk
                log.warning("dropping records of the reward log", reason=reason, cause=cause)


@contextlib.contextmanager
def open_reward_log(settings: FrontendSettings) -> Iterator[RewardLog | None]:
    """Yields None without `settings.reward_log`. Raises `StartupError`."""
    if not settings.reward_log:
        yield None
        return
    writer = SegmentWriter(settings.reward_log, settings.reward_log_mib * MIB)
    with contextlib.closing(RewardLog(writer)) as reward_log:
        yield reward_log
