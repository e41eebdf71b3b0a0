"""`rubricd rank`: the best of each record's responses, or a pair to train on."""

import sys
from typing import Any

import click

from rubricd.batch.progress import print_status
from rubricd.batch.tasks import PairsTask, RankTask
from rubricd.cli import file_options, options
from rubricd.cli.file_run import run_task
from rubricd.cli.options import option


@click.command()
@file_options.file
@option("--pairs", is_flag=True, help="Write prompt, chosen and rejected, as TRL's DPO reads them.")
@file_options.common
@file_options.responses
@options.request
@options.server_or_service
def rank(file: str | None, pairs: bool, **flags: Any) -> None:
    """Pick the best response of each record in FILE.

    Close calls are judged again. With --samples K, every response is judged K times instead.
    """
    config = file_options.build_run_config(file, flags)
    task = PairsTask(config.request) if pairs else RankTask(config.request)
    with run_task(task, config, flags) as run:
        if pairs:
            totals = run.totals
            print_status(f"{totals.line_count:,} of {totals.record_count:,} records gave a pair.")
    sys.exit(int(run.has_failures))
