"""The reward log's files, its size cap, and what a bad disk does to it."""

import errno
import os
import random
import resource
import subprocess
import sys
import threading
from compression import zstd
from unittest import mock

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from rubricd.errors import StartupError
from rubricd.runtime.reward_log_files import LogReader, list_log_files
from rubricd.server import reward_log, reward_log_segments
from rubricd.server.live_signals import MAX_GROUP_COUNT, WINDOW_SECONDS, LiveSignals
from rubricd.server.reward_log import RewardLog
from rubricd.server.reward_log_segments import SegmentWriter
from tests.harness import wait_until

MIB = 1 << 20


def read_log(files):
    return zstd.decompress(LogReader(files).read())


def count_dropped(reason):
    return REGISTRY.get_sample_value("rubricd_reward_log_dropped_total", {"reason": reason})


def test_the_cap_deletes_the_oldest_files_of_all_writers_and_no_others(tmp_path, monkeypatch):
    (tmp_path / "notes.jsonl.zst").write_text("kept")
    (stale_path := tmp_path / ".rewards-0123456789ab.tmp").touch()
    os.utime(stale_path, (0, 0))
    writers = [SegmentWriter(str(tmp_path), MIB) for _ in range(2)]
    rng = random.Random(0)
    with capture_logs() as logs:
        monkeypatch.setattr(reward_log_segments, "log", reward_log_segments.structlog.get_logger())
        for number in range(150):
            writers[number % 2].append_lines(
                [b"%d %s\n" % (number, rng.randbytes(20_000).hex().encode())]
            )
            assert sum(file.size for file in list_log_files(tmp_path)) <= MIB
    files = list_log_files(tmp_path)
    numbers = sorted(int(line.split()[0]) for line in read_log(files).splitlines())
    assert numbers[0] > 75 and numbers[-40:] == list(range(110, 150))
    assert "--reward-log-mib" in logs[0]["event"]
    assert {path.name for path in tmp_path.iterdir()} == {
        "notes.jsonl.zst",
        *(os.path.basename(file.path) for file in files),
    }


def test_a_reader_does_not_see_lines_that_were_appended_after_its_listing(tmp_path):
    writer = SegmentWriter(str(tmp_path), MIB)
    writer.append_lines([b"first\n"])
    files = list_log_files(tmp_path)
    writer.append_lines([b"second\n"])
    assert (read_log(files), read_log(list_log_files(tmp_path))) == (b"first\n", b"first\nsecond\n")


def test_every_file_is_complete_during_writes_and_after_a_kill(tmp_path):
    program = f"""
import os
from rubricd.server.reward_log_segments import SegmentWriter
writer = SegmentWriter({str(tmp_path)!r}, 1 << 30)
while True:
    writer.append_lines([os.urandom(50_000).hex().encode() + b"\\n"])"""
    with subprocess.Popen([sys.executable, "-P", "-c", program]) as process:
        try:
            wait_until(
                lambda: (
                    read_log(files).count(b"\n") > 30
                    if (files := list_log_files(tmp_path))
                    else False
                )
            )
        finally:
            process.kill()
    assert set(map(len, read_log(list_log_files(tmp_path)).splitlines())) == {100_000}


def test_a_full_disk_drops_and_counts_lines_and_leaves_complete_files(tmp_path):
    log = RewardLog(SegmentWriter(str(tmp_path), MIB))
    log.add_line(lambda: b"before\n")
    wait_until(lambda: list_log_files(tmp_path))
    dropped_before, limits = (
        count_dropped("write_failed"),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    # The write fails part of the way through, as it does on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        log.add_line(lambda: os.urandom(2 * MIB))
        wait_until(lambda: count_dropped("write_failed") == dropped_before + 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob(".*"))
    log.add_line(lambda: b"after\n")
    log.close()
    assert read_log(list_log_files(tmp_path)) == b"before\nafter\n"


def test_a_disk_that_hangs_blocks_no_caller_and_fills_a_bounded_buffer(tmp_path, monkeypatch):
    release = threading.Event()
    log = RewardLog(SegmentWriter(str(tmp_path), MIB), max_buffer_bytes=500_000)
    monkeypatch.setattr(os, "fsync", lambda _: release.wait())
    dropped_before = count_dropped("buffer_full")
    for _ in range(2000):
        log.add_line(lambda: b"x" * 999 + b"\n")
    assert count_dropped("buffer_full") == dropped_before + 1500
    release.set()
    log.close()
    assert read_log(list_log_files(tmp_path)).count(b"\n") == 500


def test_a_directory_that_cannot_be_written_is_a_startup_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="cannot write to --reward-log"):
        SegmentWriter(str(tmp_path / "file"), MIB)


def test_live_signals_cover_only_a_bounded_window_of_groups():
    now = 0
    signals = LiveSignals(lambda: now)
    for number in range(2 * MAX_GROUP_COUNT):
        for length in (1, 2):
            signals.add_reward(str(number), length * (number >= MAX_GROUP_COUNT), length)
    assert signals.compute_zero_variance_share() == 0
    assert signals.compute_length_correlation() == pytest.approx(1)
    now = WINDOW_SECONDS + 1
    assert str(signals.compute_zero_variance_share()) == "nan"


def test_warnings_on_a_full_disk_stop_neither_the_caller_nor_the_writer(tmp_path, monkeypatch):
    """Standard error is often a file on the same disk as the reward log."""
    failing_log = mock.Mock(**{"warning.side_effect": OSError(errno.ENOSPC, "No space left")})
    monkeypatch.setattr(reward_log, "log", failing_log)
    monkeypatch.setattr(reward_log_segments, "log", failing_log)
    monkeypatch.setattr(reward_log, "WARNING_INTERVAL_SECONDS", 0)
    SegmentWriter(str(tmp_path), MIB).append_lines([os.urandom(MIB)])  # for the cap to delete
    log = RewardLog(SegmentWriter(str(tmp_path), MIB), max_buffer_bytes=1)
    for line in (b"written\n", b"dropped\n"):
        log.add_line(lambda line=line: line)
    log.close()
    assert read_log(list_log_files(tmp_path)).startswith(b"written\n")
