"""The steps that `score`, `rank`, `rubrics` and `eval` share."""

import contextlib
from collections.abc import Iterator

from rubricd.batch.config import RunConfig
from rubricd.batch.progress import describe_caveats, print_status
from rubricd.batch.report.page import check_report_path
from rubricd.batch.runner import Run
from rubricd.batch.tasks import Task
from rubricd.cli.connection import open_client
from rubricd.cli.options import Flags
from rubricd.cli.reporter import ConsoleReporter


@contextlib.contextmanager
def run_task(task: Task, config: RunConfig, flags: Flags) -> Iterator[Run]:
    """Yields the finished run, with its files still open. `flags` selects the service."""
    with contextlib.ExitStack() as stack:
        run = Run(task, config, ConsoleReporter(config), stack)
        check_report_path(config.output, run.is_resumed)
        with open_client(flags) as client:
            run.execute(client)
        _print_totals(run, task.unit)
        yield run


def _print_totals(run: Run, unit: str) -> None:
    totals = run.totals
    if run.has_failures or not run.uses_stdout:
        counts = ", ".join(f"{count:,} {status}" for status, count in totals.statuses.most_common())
        print_status(f"{unit.capitalize()}: {counts or 'none'}.")
    if not run.config.is_evaluation:  # an evaluation's summary includes them
        for caveat in describe_caveats(totals.forced_count, totals.truncated_count):
            print_status(caveat)
