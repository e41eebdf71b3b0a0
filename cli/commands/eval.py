"""`rubricd eval`: how well the reward agrees with a file's labels, or how well responses score."""

import json
import sys
from typing import Any

import click

from rubricd.batch.evaluation import tables
from rubricd.batch.evaluation.summary import Summary, summarize_run
from rubricd.batch.report.page import write_report
from rubricd.batch.tasks import ScoreTask
from rubricd.cli import file_options, options
from rubricd.cli.file_run import run_task
from rubricd.cli.options import option


@click.command()
@file_options.file
@option("--json", is_flag=True, help="Print the figures as one JSON object.")
@file_options.html
@file_options.common
@file_options.responses
@options.request
@options.server_or_service
def eval(file: str | None, **flags: Any) -> None:
    """Measure preference accuracy on FILE, or else its responses' mean score.

    With -o, the results are kept as `score` writes them, and the run can be resumed.
    """
    config = file_options.build_run_config(file, flags, is_evaluation=True)
    with run_task(ScoreTask(config.request), config, flags) as run:
        summary = summarize_run(run)
        print(json.dumps(summary.to_dict()) if flags["json"] else _format_summary(summary))
        if config.output.report_path:
            write_report(run, summary)
    sys.exit(int(run.has_failures))


def _format_summary(summary: Summary) -> str:
    return tables.format_summary(
        tables.build_headline(summary), tables.build_tables(summary), tables.build_notes(summary)
    )
