"""`rubricd compare`: whether two result files give the same rewards."""

import contextlib
import json
import os
import sys
from typing import Any

import click

from rubricd.batch.dataset.config import DatasetConfig
from rubricd.batch.dataset.dataset import Dataset
from rubricd.batch.dataset.source import Source
from rubricd.batch.evaluation.tables import format_summary
from rubricd.batch.report.writer import check_page_path
from rubricd.cli import file_options, options
from rubricd.cli.options import option

_LISTED_CRITERION_COUNT = 5


@click.command()
@click.argument("a")
@click.argument("b")
@option("--json", is_flag=True, help="Print the figures as one JSON object.")
@file_options.html
@file_options.overwrite
@option(
    "--input",
    metavar="FILE",
    help="The file that was scored, to group responses by prompt and show their texts in --html.",
)
@file_options.layout
@file_options.responses
@options.thinking
def compare(a: str, b: str, **flags: Any) -> None:
    """Test whether the result file B gives the same rewards as the reference A.

    Both are outputs of `score` or `eval -o` for one input. The exit status is 0 if they are
    equivalent, 1 if they are different or too small to tell, and 2 if they cannot be compared.
    """
    from rubricd.batch.comparison import tables
    from rubricd.batch.comparison.page import write_comparison_page
    from rubricd.batch.comparison.prompts import hash_prompts
    from rubricd.batch.comparison.result_file import read_result_file
    from rubricd.batch.comparison.summary import compare_files

    input_paths = [path for path in (a, b, flags["input"], flags["responses"]) if path]
    if input_paths.count("-") > 1:
        raise click.UsageError("only one file can be standard input")
    if page_path := flags["html"]:
        if os.path.realpath(page_path) in map(os.path.realpath, input_paths):
            raise click.UsageError(f"{page_path} is named twice; --html needs a file of its own")
        check_page_path(page_path, flags["overwrite"], replaces_reports=True, report_id="report")
    with contextlib.ExitStack() as stack:
        sources = Source(a, None, stack), Source(b, None, stack)
        dataset = None
        if page_path:
            for source in sources:
                source.make_rereadable()
        if flags["input"]:
            config = DatasetConfig(
                encoding=flags["encoding"],
                columns=flags["column"],
                responses_path=flags["responses"],
            )
            dataset = Dataset(flags["input"], config, stack, rereads=bool(page_path))
        file_a, file_b = map(read_result_file, sources)
        comparison = compare_files(file_a, file_b, hash_prompts(dataset or ()))
        if flags["json"]:
            print(json.dumps(comparison.to_dict()))
        else:
            figures = tables.build_tables(comparison, _LISTED_CRITERION_COUNT)
            notes = [*tables.build_notes(comparison), *tables.build_advice(comparison)]
            print(format_summary(tables.build_headline(comparison), figures, notes))
        if page_path:
            write_comparison_page(page_path, comparison, sources, dataset, flags["thinking"])
    sys.exit(int(comparison.outcome != "equivalent"))
