"""Streams rows, with their line numbers, from CSV text."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from rubricd.batch.dataset.readers import (
    MAX_RECORD_CHARACTERS,
    FileFormatError,
    LineReader,
    Row,
    validate_record,
)
from rubricd.rubrics.errors import InvalidError, StatusError


def read_csv_rows(text: IO[str]) -> Iterator[Row]:
    """The first row names the columns, and determines the separator."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = LineReader(text)
    skipped_line_count = 0
    while (header := lines.read_record_line()) and re.fullmatch(r"\s*|sep=.\s*", header):
        skipped_line_count += 1
    unquoted_header = re.sub(r'"[^"]*"', "name", header)
    separator = max(",;\t", key=unquoted_header.count)
    reader = csv.reader(
        itertools.chain([header], iter(lines.read_line, "")),
        delimiter=separator,
        skipinitialspace=separator + " " in unquoted_header,
        strict=True,
    )
    names: list[str] = []
    while True:
        line = skipped_line_count + reader.line_num + 1
        lines.start_record()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last_line = skipped_line_count + reader.line_num
            problem = f"has a stray or unclosed quote, which extends it to line {last_line}"
            if not names:
                raise FileFormatError(f"the row of column names {problem}") from error
            yield Row(line, InvalidError("record", problem))
            continue
        if not names:
            names = _parse_column_names(cells)
        elif any(cell.strip() for cell in cells):
            yield Row(line, _build_record(names, cells))


def _parse_column_names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    seen_names = set()
    for name in filter(None, names):
        if name.lower() in seen_names:
            raise FileFormatError(f"two columns are named {name!r}")
        seen_names.add(name.lower())
    while names and not names[-1]:
        names.pop()
    return names


def _build_record(names: list[str], cells: list[str]) -> dict[str, Any] | StatusError:
    if any(cell.strip() for cell in cells[len(names) :]):
        problem = f"has {len(cells)} cells, but the first row names {len(names)} columns"
        advice = "quote text that contains the separator, and remove any title above the names"
        return InvalidError("record", f"{problem}; {advice}")
    record = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return validate_record(record, "".join(cells))
