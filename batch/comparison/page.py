"""The page of a comparison: its tables, and the groups on which the files differ most."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable

import numpy as np

from rubricd.batch.comparison import tables
from rubricd.batch.comparison.prompts import iterate_keyed_examples
from rubricd.batch.comparison.result_file import RecordKey, ResponseKey, ResultFile
from rubricd.batch.comparison.summary import Comparison
from rubricd.batch.dataset.examples import Example
from rubricd.batch.dataset.source import Source
from rubricd.batch.progress import print_status
from rubricd.batch.report.content import Finding, Group, Headline, Link, Report, Response, Table
from rubricd.batch.report.page import build_group
from rubricd.batch.report.writer import write_page
from rubricd.errors import InputError
from rubricd.rubrics.results import Result, parse_result

MAX_RECORD_COUNT = 50
MAX_PAGE_BYTES = 16_000_000
_EXAMPLE_COUNT = 5
_EXPLANATION = (
    "The rewards are equivalent if every check's 90% interval lies inside its margin, and "
    "different if an estimate lies beyond its margin and chance does not explain it."
)


def write_comparison_page(
    path: str,
    comparison: Comparison,
    sources: tuple[Source, Source],
    examples: Iterable[Example] | None = None,
    thinking: bool | None = None,
) -> None:
    """`sources` are read again. `examples` is their input, which has the prompts and responses."""
    pairing, (file_a, file_b) = comparison.pairing, comparison.files
    differences = pairing.b.scores.mean(1) - pairing.a.scores.mean(1)
    # By record, the response whose score differs most.
    largest: dict[RecordKey, int] = {}
    for index in map(int, np.argsort(-np.abs(differences), kind="stable")):
        if len(largest) == MAX_RECORD_COUNT or abs(differences[index]) < 1e-9:
            break
        largest.setdefault(pairing.keys[index].record_key, index)
    keys: dict[RecordKey, list[ResponseKey]] = {record: [] for record in largest}
    for key in sorted(key for key in file_a.responses if key.record_key in keys):
        keys[key.record_key].append(key)
    results_a = _read_results(sources[0], file_a, keys)
    results_b = _read_results(sources[1], file_b, keys)
    found_examples = {
        key: one for key, one in iterate_keyed_examples(examples or ()) if key in keys
    }
    if examples is not None and (missing_count := len(keys) - len(found_examples)):
        print_status(f"{missing_count:,} records of the page are not in --input.")

    groups = []
    for record, response_keys in keys.items():
        results = [results_a[key] for key in response_keys]
        group = Group("", [Response(result) for result in results])
        if example := found_examples.get(record):
            group = build_group(example, results, False, thinking)
        responses = [
            dataclasses.replace(
                response, other_result=results_b.get(key), name=f"Response {key.response_index}"
            )
            for key, response in zip(response_keys, group.responses, strict=True)
        ]
        groups.append(dataclasses.replace(group, id=_format_group_id(record), responses=responses))

    findings = [Finding(sentence) for sentence in tables.build_advice(comparison)]
    if largest:
        links = [
            Link(_format_group_id(record), keys[record].index(pairing.keys[index]))
            for record, index in list(largest.items())[:_EXAMPLE_COUNT]
        ]
        sentence = f"One response's score differs by up to {np.abs(differences).max():.4f}."
        findings.append(Finding(sentence, links))
    name_a, name_b = tables.get_short_names(comparison)
    report = Report(
        command="compare",
        title=f"{name_a} and {name_b}",
        headline=Headline(*tables.build_headline(comparison), _EXPLANATION),
        notes=list(tables.build_notes(comparison)),
        findings=findings,
        tables=[Table(*table) for table in tables.build_tables(comparison, None)],
        sources=(name_a, name_b),
        selection=f"The {len(groups):,} records with the largest difference in a response's score.",
    )
    write_page(
        path, report, groups, max_bytes=MAX_PAGE_BYTES, as_private_as=_find_strictest(sources)
    )


def _format_group_id(record: RecordKey) -> str:
    record_id, occurrence = record
    return f"{record_id} ({occurrence + 1})" if occurrence else record_id


def _read_results(
    source: Source, file: ResultFile, keys: dict[RecordKey, list[ResponseKey]]
) -> dict[ResponseKey, Result]:
    lines = {file.responses[k].line: k for ks in keys.values() for k in ks if k in file.responses}
    field_names = {field.name for field in dataclasses.fields(Result)}
    results = {}
    for row in source.read_rows() if lines else ():
        if (key := lines.get(row.line)) and isinstance(row.value, dict):
            # Lines can gain fields within a format, and a data frame writes null for absent ones.
            fields = {k: v for k, v in row.value.items() if k in field_names and v is not None}
            try:
                results[key] = parse_result(fields | {"index": key.response_index})
            except (AttributeError, KeyError, TypeError) as error:
                location = source.describe_location(row.line)
                raise InputError(f"{location} is not a complete result: {error}") from error
    if len(results) < len(lines):
        raise InputError(f"{source.name} changed during the comparison")
    return results


def _find_strictest(sources: tuple[Source, Source]) -> str | None:
    """Returns the file that grants the least to other users."""
    modes = {}
    for source in sources:
        with contextlib.suppress(OSError):
            modes[source.name] = os.stat(source.name).st_mode & 0o044
    return min(modes, key=modes.__getitem__, default=None)
