"""Convert one file of results, in any format that `score` reads, to files like the reward log's."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import orjson

from rubricd.batch.dataset.examples import normalize_scalar
from rubricd.batch.dataset.source import Source
from rubricd.errors import InputError
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.logged_records import FORMAT_FIELD, FORMAT_VERSION
from rubricd.rubrics.results import Result, parse_result, to_plain_data
from rubricd.rubrics.thinking import replace_lone_surrogates

LINES_PER_FILE = 2000


def convert_file(path: str, output_directory: str, notes: list[str]) -> list[str]:
    """Returns the paths of the new files. Adds a note if some records are not results."""
    from compression import zstd

    paths = []
    with contextlib.ExitStack() as stack:
        lines = _iterate_lines(Source(path, None, stack), notes)
        for number, batch in enumerate(itertools.batched(lines, LINES_PER_FILE, strict=False)):
            paths.append(os.path.join(output_directory, f"{number}.jsonl.zst"))
            with zstd.open(paths[-1], "wb", level=1) as file:
                file.write(b"\n".join(batch))
    return paths


def _iterate_lines(source: Source, notes: list[str]) -> Iterator[bytes]:
    response_counts: Counter[str] = Counter()
    valid_count, invalid_count, first_problem = 0, 0, ""
    for row in source.read_rows():
        try:
            if isinstance(row.value, StatusError):
                raise row.value
            lines = [orjson.dumps(line) for line in _convert_record(row.value, response_counts)]
        except (StatusError, TypeError, KeyError, AttributeError) as error:
            problem = error if isinstance(error, StatusError) else "record is not a result"
            invalid_count += 1
            first_problem = first_problem or f"{source.describe_location(row.line)}: {problem}"
            continue
        valid_count += 1
        yield from lines
    if not valid_count:
        raise InputError(
            f"{first_problem or f'{source.name} has no records'}; expected a reward log, or the "
            "output of `rubricd score`"
        )
    if invalid_count:
        notes.append(f"Invalid records left out: {invalid_count:,}. The first is {first_problem}.")


def _convert_record(
    record: dict[str, Any], response_counts: Counter[str]
) -> Iterator[dict[str, Any]]:
    """Records with the same id form one group, and `response_counts` numbers their responses."""
    if FORMAT_FIELD in record:
        yield record
        return
    for data in record.get("episodes", [record]):  # `rank` writes a line for each group
        result = parse_result({name: data[name] for name in Result.__slots__ if name in data})
        record_id = replace_lone_surrogates(normalize_scalar(result.id))
        judgments = to_plain_data(result.judgments)
        yield {
            "id": f"{record_id}[{response_counts[record_id]}]",
            FORMAT_FIELD: FORMAT_VERSION,
            "group_key": record_id,
            "status": result.status,
            "error": result.error,
            "score": result.score,
            "normalized": result.normalized,
            "raw_score": result.raw_score,
            "rubrics": judgments,
            "judgments": judgments,
            "sample_scores": [sample.normalized for sample in result.samples or []],
            "tool_calls": result.tool_calls,
            "judge": result.judge,
            "model": result.model,
            "truncated": result.truncated,
            "forced_verdict": result.forced_verdict,
        }
        response_counts[record_id] += 1
