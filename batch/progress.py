"""A run's counters, the interface that displays them, and status messages on standard error."""

import datetime
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rubricd.batch.checkpoint import Entry
    from rubricd.batch.tasks import PendingExample, Task

MAX_REPORTED_PROBLEMS = 10
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(slots=True)
class RunTotals:
    """Counts over the finished records, including those restored from a checkpoint."""

    statuses: Counter[str] = field(default_factory=Counter)
    record_count: int = 0
    line_count: int = 0
    forced_count: int = 0
    truncated_count: int = 0

    def add_entry(self, entry: Entry) -> None:
        self.statuses.update(entry.statuses.split())
        self.record_count += 1
        self.line_count += entry.lines.count(b"\n")
        self.forced_count += entry.forced_count
        self.truncated_count += entry.truncated_count


@dataclass(slots=True)
class RunProgress:
    """Counts of results, updated as each arrives."""

    unit: str
    # None if the input is a pipe.
    total_count: int | None
    restored_count: int
    completed_count: int = 0
    failed_count: int = 0
    rubric_count: int = 0
    start_time: float = field(default_factory=time.monotonic)

    def add_result(self, status: str) -> None:
        self.completed_count += 1
        if status != "ok":
            self.failed_count += 1


class Reporter(Protocol):
    """Displays a run. Calls may come from two threads, but never concurrently."""

    # Whether standard output gets `format_record`'s text instead of JSON lines.
    shows_records: bool
    # Whether the display needs each record's rubric event.
    shows_rubrics: bool

    def show_progress(
        self, progress: RunProgress, uses_stdout: bool
    ) -> AbstractContextManager[None]:
        """Encloses the judging. `uses_stdout` is true if results go to standard output."""

    def update_progress(self, progress: RunProgress) -> None:
        """Called after each change to `progress`."""

    def format_record(self, pending: PendingExample, task: Task) -> str:
        """Called for each finished record if `shows_records` is set."""


def escape_terminal_text(text: object) -> str:
    """Replaces control characters, so that untrusted text cannot emit escape sequences."""
    return _CONTROL_CHARACTERS.sub("\ufffd", str(text).replace("\r\n", "\n"))


def print_status(message: str) -> None:
    # One write, so that messages from two threads do not interleave.
    print(escape_terminal_text(message) + "\n", end="", file=sys.stderr, flush=True)


def describe_caveats(forced_count: int, truncated_count: int) -> Iterator[str]:
    if forced_count:
        yield f"Forced verdicts: {forced_count:,}. The judge gave them on its constrained last try."
    if truncated_count:
        yield f"Truncated answers: {truncated_count:,}. The judge saw 10,000 characters of each."


def format_duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 60 else str(datetime.timedelta(seconds=round(seconds)))
