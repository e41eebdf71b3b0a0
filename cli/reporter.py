"""Display a run's progress. rich is imported only on a terminal, to reduce start-up time."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterator

from rubricd.batch.config import RunConfig
from rubricd.batch.progress import RunProgress, format_duration, print_status
from rubricd.batch.tasks import PendingExample, Task

LOG_INTERVAL_SECONDS = 30


class ConsoleReporter:
    """A `Reporter` that draws a progress bar on a terminal, and otherwise logs periodically."""

    def __init__(self, config: RunConfig) -> None:
        is_stdout_free = not (config.is_evaluation or config.output.path)
        self.shows_records = is_stdout_free and sys.stdout.isatty()
        self.shows_rubrics = self.shows_records or sys.stderr.isatty()
        self._has_progress_bar = False
        self._last_log_time = 0.0

    @contextlib.contextmanager
    def show_progress(self, progress: RunProgress, uses_stdout: bool) -> Iterator[None]:
        self._last_log_time = time.monotonic()
        # The reader of a pipe, such as jq, may write to the same terminal.
        if not sys.stderr.isatty() or (uses_stdout and stat.S_ISFIFO(os.fstat(1).st_mode)):
            yield
            return
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        def render_progress() -> Table:
            bar = ProgressBar(
                progress.total_count,
                progress.restored_count + progress.completed_count,
                width=16,
                pulse=not progress.completed_count,
            )
            row = Table.grid(padding=(0, 1))
            row.add_row(bar, _format_progress(progress))
            return row

        self._has_progress_bar = True
        with Live(
            console=Console(stderr=True),
            get_renderable=render_progress,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        ) as live:
            live.refresh()
            yield

    def update_progress(self, progress: RunProgress) -> None:
        now = time.monotonic()
        if not self._has_progress_bar and now - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            print_status(_format_progress(progress))

    def format_record(self, pending: PendingExample, task: Task) -> str:
        from rubricd.cli import display

        return display.format_record(pending, task)


def _format_progress(progress: RunProgress) -> str:
    finished_count = progress.restored_count + progress.completed_count
    elapsed_seconds = time.monotonic() - progress.start_time
    total_suffix = f"/{progress.total_count:,}" if progress.total_count else ""
    parts = [f"{finished_count:,}{total_suffix} {progress.unit}"]
    if progress.failed_count:
        parts.append(f"{progress.failed_count:,} failed")
    if not progress.completed_count:
        parts += [f"rubrics ready: {progress.rubric_count:,}", format_duration(elapsed_seconds)]
        return ", ".join(parts)
    rate = progress.completed_count / elapsed_seconds
    parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{60 * rate:.1f}/min")
    if progress.total_count:
        remaining_count = max(progress.total_count - finished_count, 0)
        parts.append(f"{format_duration(remaining_count / rate)} left")
    return ", ".join(parts)
