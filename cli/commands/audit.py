"""`rubricd audit`: what a run's reward has been teaching, from its reward log."""

import functools
import json
import sys
from typing import TYPE_CHECKING, Any

import click

from rubricd.batch.evaluation.tables import Headline, format_summary
from rubricd.batch.report.writer import check_page_path
from rubricd.cli import file_options, options
from rubricd.cli.connection import open_client
from rubricd.cli.options import option

if TYPE_CHECKING:
    from rubricd.batch.audit.auditor import Audit

SHOWN_EXAMPLE_COUNT = 3


@click.command()
@click.argument("path", metavar="DIRECTORY")
@option("--run", metavar="NAME", help="Which run of the log to audit.  [default: the newest]")
@option("--json", is_flag=True, help="Print the findings and every step's figures as JSON.")
@file_options.html
@file_options.overwrite
@option(
    "--rescore",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="Judge N responses, spread over the run, again. The options below select the judge.",
)
@options.judge_name
@options.server_or_service
def audit(path: str, **flags: Any) -> None:
    """Check a run for length bias, saturated criteria, judge noise and reward hacking.

    DIRECTORY is a reward log, or else a result file of `rubricd score`. The exit status is 0 with
    or without findings, and 1 if --rescore could not score some responses.
    """
    # DuckDB and NumPy are slow to import, and `rubricd --help` imports this module.
    from rubricd.batch.audit.auditor import RescoreConfig, open_audit
    from rubricd.batch.audit.page import write_audit_page

    source = click.get_current_context().get_parameter_source("judge_name")
    if source is click.core.ParameterSource.COMMANDLINE and not flags["rescore"]:
        raise click.UsageError("--judge-name needs --rescore N")
    if flags["html"]:
        check_page_path(flags["html"], flags["overwrite"], replaces_reports=True)
    rescore_config = None
    if flags["rescore"]:
        # Each line has its rubric, so the namespace is never used.
        connect = functools.partial(open_client, flags | {"namespace": None})
        rescore_config = RescoreConfig(flags["rescore"], flags["judge_name"], connect)
    with open_audit(path, flags["run"], rescore_config) as result:
        print(json.dumps(result.to_dict()) if flags["json"] else _format_audit(result))
        if flags["html"]:
            write_audit_page(result, flags["html"])
    sys.exit(int(bool(result.rescoring and result.rescoring.failure_counts)))


def _format_audit(result: Audit) -> str:
    from rubricd.batch.audit import tables

    size = f"{result.response_count:,} responses {tables.describe_groups(result)}"
    lines = [f"{tables.get_title(result)}: {size}.", ""]
    for finding in result.findings:
        examples = " ".join(finding.example_ids[:SHOWN_EXAMPLE_COUNT])
        lines += [f"- {finding.message}", f"  Examples: {examples}"]
    if not result.findings:
        lines.append("No findings.")
    headline = Headline("", "", "\n".join(lines))
    return format_summary(headline, [tables.build_parts_table(result)], tables.list_notes(result))
