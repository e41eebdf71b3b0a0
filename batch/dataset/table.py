"""One file's rows, with their columns renamed to the parser's fields."""

import itertools
from collections.abc import Iterator
from typing import Any

from rubricd.batch.dataset import columns
from rubricd.batch.dataset.readers import Row
from rubricd.batch.dataset.source import Source
from rubricd.errors import StartupError
from rubricd.rubrics import records
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.fields import index_columns, normalize_name

# A field that is missing from this many leading rows is treated as an error in the command.
_HEAD_ROW_COUNT = 100


class Table:
    """Over a pipe, it can be iterated only once."""

    def __init__(
        self, source: Source, mapping: columns.ColumnMapping, required_fields: list[set[str]]
    ) -> None:
        """A pipe is read ahead only until it has one field of each set in `required_fields`."""
        self.source = source
        self.mapping: columns.ColumnMapping = {}
        self.fields: set[str] = set()
        self._column_names: dict[str, None] = {}
        rows, head = source.read_rows(), []
        for row in itertools.islice(rows, _HEAD_ROW_COUNT):
            # A file is read again, so its first records need not stay in memory.
            head.append(row if source.is_pipe or isinstance(row.value, StatusError) else Row(0, {}))
            if isinstance(row.value, dict):
                self._update_schema(row.value, mapping)
            has_required_fields = all(names & self.fields for names in required_fields)
            if source.is_pipe and has_required_fields and self.mapping == mapping:
                break
        self._pipe_rows = itertools.chain(head, rows) if source.is_pipe else None
        if not head:
            raise StartupError(f"{source.name} has no records")
        if all(isinstance(row.value, StatusError) for row in head):
            raise StartupError(f"{source.describe_location(head[0].line)}: {head[0].value}")

    def _update_schema(self, row: dict[str, Any], mapping: columns.ColumnMapping) -> None:
        """With two files, each uses the part of the mapping that it has the columns for."""
        self._column_names |= dict.fromkeys(row)
        present_paths = {
            field: [
                path
                for path in paths
                if path in self.mapping.get(field, [])
                or columns.get_path_value(row, path) is not None
            ]
            for field, paths in mapping.items()
        }
        self.mapping = {field: paths for field, paths in present_paths.items() if paths}
        renamed = columns.rename_columns(self._column_names, self.mapping, is_csv=False)
        self.fields = set(map(normalize_name, renamed))

    def __iter__(self) -> Iterator[Row]:
        for row in self._pipe_rows or self.source.read_rows():
            yield self._convert_row(row.line, row.value) if isinstance(row.value, dict) else row

    @property
    def id_columns(self) -> list[str]:
        aliases = index_columns(tuple(self._column_names)).get("id", ())
        return self.mapping.get("id") or list(aliases)

    def _convert_row(self, line: int, row: dict[str, Any]) -> Row:
        is_csv = self.source.format == "CSV"
        row, nesting_error = _remove_deep_values(row)
        fields = columns.rename_columns(row, self.mapping, is_csv)
        if nesting_error:
            return Row(line, fields, nesting_error)
        try:
            if is_csv:
                columns.decode_csv_cells(fields)
        except StatusError as error:
            return Row(line, fields, error)
        return Row(line, fields)

    def make_missing_column_error(self, description: str, advice: str) -> StartupError:
        names = ", ".join(f"{name!r:.40}" for name in list(self._column_names)[:30])
        origin = "records have"
        if self.source.format == "CSV":
            origin, advice = "first row names", f"{advice} Remove any rows above the names."
        problem = f"{self.source.name} has no {description}"
        return StartupError(f"{problem}: its {origin} {names}. {advice}")


def _remove_deep_values(row: dict[str, Any]) -> tuple[dict[str, Any], StatusError | None]:
    """Later steps recurse into values. The other columns still give the record's id and size."""
    first_error = None
    for name, value in row.items():
        try:
            records.check_nesting(value, name)
        except StatusError as error:
            row, first_error = row | {name: None}, first_error or error
    return row, first_error
