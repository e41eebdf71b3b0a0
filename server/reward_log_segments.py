"""One frontend's files in the reward log: appending, rotation and the size cap. All calls block.

A file is never modified. An append writes the current segment's content and one more Zstandard
frame to a temporary file, and renames that over the segment. Readers therefore see only complete
frames, also during a write, after a kill and on a full disk. Segments are small to keep that cheap.
"""

import contextlib
import glob
import os
import time
from collections.abc import Sequence

import structlog

from rubricd.errors import StartupError
from rubricd.runtime import metrics
from rubricd.runtime.reward_log_files import list_log_files, make_file_name, make_writer_id

log = structlog.get_logger()

MAX_SEGMENT_BYTES = 1 << 20
MIN_SEGMENT_COUNT = 32
# The directory is listed this many times while one frontend writes `max_bytes`.
SCANS_PER_CAP = 100
COMPRESSION_LEVEL = 1
# A temporary file of this age belongs to a frontend that was killed.
STALE_SECONDS = 3600
_TEMPORARY_NAME = ".rewards-{}.tmp"


class SegmentWriter:
    def __init__(self, directory: str, max_bytes: int) -> None:
        """Raises `StartupError` if `directory` cannot be created or written."""
        self.segment_bytes = min(MAX_SEGMENT_BYTES, max_bytes // MIN_SEGMENT_COUNT)
        self._directory = os.path.abspath(directory)
        self._max_bytes = max_bytes
        self._writer_id = make_writer_id()
        self._temporary_path = os.path.join(
            self._directory, _TEMPORARY_NAME.format(self._writer_id)
        )
        self._segment_count = 0
        self._segment_path = ""
        self._segment_content = b""
        self._bytes_until_scan = 0
        try:
            from compression import zstd  # an optional part of a Python build

            self._compressor = zstd.ZstdCompressor(COMPRESSION_LEVEL)
            self._write_temporary_file(b"")
            os.remove(self._temporary_path)
        except (ImportError, OSError) as error:
            raise StartupError(f"cannot write to --reward-log {directory}: {error}") from error

    def append_lines(self, lines: Sequence[bytes]) -> None:
        """Writes all of `lines`, or raises `OSError` and writes none."""
        frame = self._compressor.compress(b"".join(lines), self._compressor.FLUSH_FRAME)
        # Appending to a segment that was deleted or moved would restore its lines.
        is_removed = self._segment_content and not os.path.exists(self._segment_path)
        if is_removed or len(self._segment_content) >= self.segment_bytes:
            self._segment_content = b""
            self._segment_count += 1
        if not self._segment_content:
            name = make_file_name(self._writer_id, self._segment_count)
            self._segment_path = os.path.join(self._directory, name)
        if len(frame) > self._bytes_until_scan:
            self._enforce_cap(max(len(frame), self._max_bytes // SCANS_PER_CAP))
        content = self._segment_content + frame
        try:
            self._write_temporary_file(content)
            os.replace(self._temporary_path, self._segment_path)
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(self._temporary_path)
            raise
        self._segment_content = content
        self._bytes_until_scan -= len(frame)

    def _write_temporary_file(self, content: bytes) -> None:
        os.makedirs(self._directory, 0o700, exist_ok=True)
        with open(
            self._temporary_path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
        ) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def _enforce_cap(self, reserved_bytes: int) -> None:
        """Deletes the oldest files of any frontend, until `reserved_bytes` fit under the cap."""
        files = list_log_files(self._directory) if os.path.isdir(self._directory) else []
        excess_bytes = sum(file.size for file in files) + reserved_bytes - self._max_bytes
        deleted_count = 0
        for file in files:
            if excess_bytes > 0 and file.path != self._segment_path:
                excess_bytes -= file.size
                with contextlib.suppress(FileNotFoundError):  # another frontend was first
                    os.remove(file.path)
                    deleted_count += 1
        if deleted_count:
            metrics.REWARD_LOG_DELETED_FILES.inc(deleted_count)
            with contextlib.suppress(OSError):  # standard error can be on a full disk
                log.warning(
                    "deleted the reward log's oldest files to stay within --reward-log-mib",
                    file_count=deleted_count,
                )
        pattern = os.path.join(glob.escape(self._directory), _TEMPORARY_NAME.format("?" * 12))
        for path in glob.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - os.path.getmtime(path) > STALE_SECONDS:
                    os.remove(path)
        self._bytes_until_scan = reserved_bytes
