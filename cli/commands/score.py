"""`rubricd score`: every response of a file, or of the command line, gets one result."""

import contextlib
import json
import sys
import tempfile
from typing import Any

import click

from rubricd.batch.evaluation.summary import summarize_run
from rubricd.batch.report.page import write_report
from rubricd.batch.tasks import ScoreTask
from rubricd.cli import file_options, options
from rubricd.cli.file_run import run_task
from rubricd.cli.options import option


@click.command()
@file_options.file
@option("--instruction", metavar="TEXT", help="A prompt to score, in place of FILE.")
@option(
    "--response", type=file_options.UnsplitText(), metavar="TEXT", multiple=True, help="Repeatable."
)
@file_options.common
@file_options.responses
@file_options.html
@options.request
@options.server_or_service
def score(
    file: str | None, instruction: str | None, response: tuple[str, ...], **flags: Any
) -> None:
    """Score the responses in FILE.

    FILE is JSON, JSON Lines, CSV or Parquet, gzipped or not, or - for standard input.
    """
    is_inline = instruction is not None
    if (file and is_inline) or is_inline != bool(response):
        raise click.UsageError("give either FILE, or --instruction and at least one --response")
    with contextlib.ExitStack() as stack:
        input_name = None
        if is_inline:
            input_file = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="rubricd-"))
            record = {"prompt": instruction, "responses": response}
            print(json.dumps(record), file=input_file, flush=True)
            file, input_name = input_file.name, "the command line"
        config = file_options.build_run_config(file, flags, input_name=input_name)
        with run_task(ScoreTask(config.request), config, flags) as run:
            if config.output.report_path:
                write_report(run, summarize_run(run))
    sys.exit(int(run.has_failures))
