"""The options of the file commands, and their conversion to a `RunConfig`."""

import os
from collections.abc import Sequence
from typing import Any

import click

from rubricd.batch.config import OutputConfig, RequestConfig, RunConfig
from rubricd.batch.dataset.config import DatasetConfig
from rubricd.cli import options
from rubricd.cli.options import option
from rubricd.errors import InputError
from rubricd.launcher.local_model.process import DEFAULT_MODEL
from rubricd.rubrics.fields import FIELDS


class UnsplitText(click.types.StringParamType):
    """An environment variable holds one value, even if it contains spaces."""

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [rv]


class _CommaSeparatedText(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return rv.split(",")


def _parse_column_mapping(context: click.Context, param: click.Parameter, pairs: list[str]) -> Any:
    mapping: dict[str, list[str]] = {}
    for pair in pairs:
        field, _, column = (part.strip() for part in pair.partition("="))
        if field not in FIELDS or not column:
            raise click.BadParameter(
                f"expected FIELD=COLUMN, with FIELD one of {', '.join(FIELDS)}"
            )
        mapping.setdefault(field, []).append(column)
    return mapping


def _validate_encoding(
    context: click.Context, param: click.Parameter, name: str | None
) -> str | None:
    try:
        b"a".decode(name or "utf-8", "ignore")
    except LookupError:
        raise click.BadParameter(f"{name} is not a text encoding; one is cp1252") from None
    return name


file = click.argument("file", required=False)
overwrite = option("--overwrite", is_flag=True, help="Replace an output that exists.")
layout = options.combine_options(
    option(
        "--column",
        type=_CommaSeparatedText(),
        multiple=True,
        callback=_parse_column_mapping,
        metavar="FIELD=COLUMN",
        help="Where a field is, as in prompt=query. Repeatable.",
    ),
    option(
        "--encoding",
        metavar="NAME",
        callback=_validate_encoding,
        help="Of text that is not Unicode.",
    ),
)
limit = option(
    "--limit",
    type=click.IntRange(min=1),
    metavar="N",
    help="A trial on N records, spread over the subsets.",
)
common = options.combine_options(
    option(
        "-o", "--output", metavar="OUT.jsonl", help="Write the results here. Run again to resume."
    ),
    overwrite,
    layout,
    limit,
)
responses = option("--responses", metavar="FILE", help="Take the responses from here, by id.")
html = option("--html", metavar="REPORT.html", help="Also write a report to open in a browser.")


def build_run_config(
    file: str | None,
    flags: dict[str, Any],
    *,
    input_name: str | None = None,
    is_evaluation: bool = False,
) -> RunConfig:
    """Without `file`, the input is standard input.

    click parses `--local FILE` as a model name. That case is corrected in `flags`.
    """
    if not file and os.path.isfile(flags["local"] or ""):
        file, flags["local"] = flags["local"], DEFAULT_MODEL
    if not file and os.isatty(0):
        raise click.UsageError("name a FILE, or pipe records in")
    config = RunConfig(
        input_path=file or "-",
        input_name=input_name,
        dataset=DatasetConfig(
            encoding=flags["encoding"],
            columns=flags["column"],
            responses_path=flags.get("responses"),
            limit=flags["limit"],
        ),
        request=RequestConfig(
            samples=flags.get("samples"),
            thinking=flags.get("thinking"),
            namespace=flags["namespace"],
            timeout=flags["timeout"],
            judge=flags.get("judge_name"),
        ),
        output=OutputConfig(
            path=flags["output"], report_path=flags.get("html"), overwrite=flags["overwrite"]
        ),
        is_evaluation=is_evaluation,
    )
    _check_paths(config)
    return config


def _check_paths(config: RunConfig) -> None:
    input_paths = [path for path in (config.input_path, config.dataset.responses_path) if path]
    if input_paths.count("-") > 1:
        raise InputError("only one of FILE and --responses can be standard input")
    if (config.output.path or "").lower().endswith((".csv", ".parquet", ".gz", ".xlsx")):
        raise InputError("the output is JSON Lines, so give it a name such as results.jsonl")
    used_paths = {os.path.realpath(path) for path in input_paths if path != "-"}
    for path in filter(None, (config.output.path, config.output.report_path)):
        if os.path.realpath(path) in used_paths:
            raise InputError(f"{path} is named twice; an output needs a file of its own")
        used_paths.add(os.path.realpath(path))
