"""Load a reward log into DuckDB, and fetch whole lines from its files.

The table `lines` holds only keys and numbers, so that a million responses fit in memory. The few
lines whose texts are needed are read again.
"""

import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
import orjson

from rubricd.batch.audit.result_files import convert_file
from rubricd.errors import InputError
from rubricd.rubrics.logged_records import FORMAT_FIELD, FORMAT_VERSION
from rubricd.runtime.reward_log_files import require_log_files

type Line = dict[str, Any]

# DuckDB spills to a temporary directory above this limit. Each thread has its own read buffers.
MEMORY_LIMIT = "1GB"
MAX_THREAD_COUNT = 4
FILES_PER_QUERY = 64

_READ_OPTIONS = "format = 'newline_delimited', compression = 'zstd', hive_partitioning = false"
_CREATE_LINES = """
CREATE TABLE lines (
    file_index INTEGER, version INTEGER, id VARCHAR, run VARCHAR, step BIGINT,
    time DOUBLE, arrival_time DOUBLE, group_hash UBIGINT, response_hash UBIGINT,
    status VARCHAR, code VARCHAR, judge VARCHAR, normalized DOUBLE, length INTEGER,
    noise_variance DOUBLE, criterion_hashes UBIGINT[], item_signs TINYINT[], item_scores FLOAT[]
)"""
# An item's sign is 1 if meeting it is good, -1 if that is bad, and 0 for a principle.
_INSERT_LINES = f"""
INSERT INTO lines SELECT
    $indexes[file_index::INTEGER + 1], {FORMAT_FIELD}, id, coalesce(run, ''), step,
    epoch(time), epoch(time) - wait_seconds, hash(group_key), hash(response_key),
    status, error.code, judge || ' (' || model || ')', normalized, length,
    list_var_samp(sample_scores) / len(sample_scores),
    [hash(item.criterion, item.kind, item.points < 0) FOR item IN rubrics],
    [if(item.kind = 'principle', 0, if(item.points < 0, -1, 1)) FOR item IN rubrics],
    [judgment.score FOR judgment IN judgments]
FROM read_json($paths, {_READ_OPTIONS}, columns = {{
    {FORMAT_FIELD}: 'INTEGER', id: 'VARCHAR', run: 'VARCHAR', step: 'BIGINT', time: 'TIMESTAMP',
    wait_seconds: 'DOUBLE', group_key: 'VARCHAR', response_key: 'VARCHAR', status: 'VARCHAR',
    error: 'STRUCT(code VARCHAR)', judge: 'VARCHAR', model: 'VARCHAR', normalized: 'DOUBLE',
    length: 'INTEGER', sample_scores: 'DOUBLE[]', judgments: 'STRUCT(score FLOAT)[]',
    rubrics: 'STRUCT(criterion VARCHAR, kind VARCHAR, points DOUBLE)[]'
}})"""
_SELECT_LINES = f"""
SELECT json FROM read_json_objects($paths, {_READ_OPTIONS})
WHERE (json ->> 'id') IN (SELECT unnest($ids))"""


class Database:
    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        """`path` is a reward log's directory, or one file. Raises `InputError`."""
        self.path = path
        # What the reader of the audit must know about its input.
        self.notes: list[str] = []
        temporary_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="rubricd-"))
        if os.path.isdir(path):
            self.file_paths = self._list_files()
        else:
            self.file_paths = convert_file(path, temporary_directory, self.notes)
        # A page that quotes the input must be as private as this file.
        self.permissions_path = self.file_paths[-1] if os.path.isdir(path) else path
        config: dict[str, Any] = {
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": os.path.join(temporary_directory, "spill"),
            "threads": min(os.process_cpu_count() or 1, MAX_THREAD_COUNT),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        self._connection = stack.enter_context(duckdb.connect(config=config))
        stack.enter_context(_restore_keyboard_interrupt())
        self.execute("SET enable_progress_bar = false")
        self.execute(_CREATE_LINES)
        for start in range(0, len(self.file_paths), FILES_PER_QUERY):
            self._insert_files(range(len(self.file_paths))[start : start + FILES_PER_QUERY])
        self._check_lines()

    def execute(self, query: str, **parameters: Any) -> duckdb.DuckDBPyConnection:
        return self._connection.execute(query, parameters)

    def fetch_rows(self, query: str, **parameters: Any) -> list[dict[str, Any]]:
        cursor = self.execute(query, **parameters)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def fetch_value(self, query: str, **parameters: Any) -> Any:
        return self.execute(query, **parameters).fetchall()[0][0]

    def read_lines(self, ids: Sequence[str]) -> Iterator[Line]:
        """Returns the whole lines of these rows of `lines`, except any in a deleted file.

        The iterator has its own connection, so any thread can consume it.
        """
        files = self.execute(
            """SELECT file_index, list(id), list(status) FROM lines
            WHERE id IN (SELECT unnest($ids::VARCHAR[])) GROUP BY ALL ORDER BY file_index""",
            ids=ids,
        ).fetchall()
        return self._iterate_lines(self._connection.cursor(), files)

    def _iterate_lines(
        self, cursor: duckdb.DuckDBPyConnection, files: list[tuple[Any, ...]]
    ) -> Iterator[Line]:
        for index, ids, statuses in files:
            try:
                parameters = {"paths": glob.escape(self.file_paths[index]), "ids": ids}
                rows = cursor.execute(_SELECT_LINES, parameters).fetchall()
            except duckdb.IOException:  # a frontend has deleted it to keep the size cap
                continue
            # A resent request can have several lines with one id.
            expected = set(zip(ids, statuses, strict=True))
            lines = (orjson.loads(text) for (text,) in rows)
            yield from {
                line["id"]: line for line in lines if (line["id"], line["status"]) in expected
            }.values()

    def _list_files(self) -> list[str]:
        files = require_log_files(self.path)
        last_numbers = {f.writer_id: f.number for f in sorted(files, key=lambda f: f.number)}
        if sum(number + 1 for number in last_numbers.values()) > len(files):
            self.notes.append(
                "Older files of this log have been deleted, as --reward-log-mib does, so a "
                "finding may have begun earlier."
            )
        return [file.path for file in files]

    def _insert_files(self, indexes: Sequence[int]) -> None:
        paths = [self.file_paths[index] for index in indexes]
        try:
            self.execute(_INSERT_LINES, indexes=list(indexes), paths=list(map(glob.escape, paths)))
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            if len(indexes) > 1:
                for index in indexes:
                    self._insert_files([index])
            elif os.path.exists(paths[0]):
                problem = str(error).partition("\n")[0]
                self.notes.append(f"Left out {os.path.basename(paths[0])}: {problem:.300}")

    def _check_lines(self) -> None:
        versions = self.fetch_value("SELECT list(DISTINCT version) FROM lines")
        if not versions:
            raise InputError(" ".join([f"{self.path} has no readable results.", *self.notes[:2]]))
        if other_versions := set(versions) - {FORMAT_VERSION}:
            raise InputError(
                f"{self.path} has lines whose {FORMAT_FIELD} is {other_versions.pop()}, "
                f"and this rubricd reads format {FORMAT_VERSION}"
            )


@contextlib.contextmanager
def _restore_keyboard_interrupt() -> Iterator[None]:
    """DuckDB replaces the `KeyboardInterrupt` of a Ctrl-C during a query with another error."""
    try:
        yield
    except RuntimeError as error:
        if str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise
