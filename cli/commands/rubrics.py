"""`rubricd rubrics`: write the rubrics of a file's prompts ahead of training."""

import sys
from typing import Any

import click

from rubricd.batch.progress import print_status
from rubricd.batch.tasks import RubricsTask
from rubricd.cli import file_options, options
from rubricd.cli.file_run import run_task


@click.command()
@file_options.file
@file_options.common
@options.namespace
@options.timeout
@options.server_or_service
def rubrics(file: str | None, **flags: Any) -> None:
    """Generate and store a rubric for each prompt in FILE that has none.

    The output is the input with `rubrics` added, so the other commands can read it. A rubric that
    comes with FILE is kept in the output, but only `rubricd store import` stores it.
    """
    config = file_options.build_run_config(file, flags)
    task = RubricsTask(config.request)
    with run_task(task, config, flags) as run:
        if task.has_kept_rubric:
            print_status(
                "The file's own rubrics were kept in the output, but not stored. "
                "To store them, run `rubricd store import` on it."
            )
        sys.exit(int(run.has_failures))
