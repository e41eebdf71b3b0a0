"""Store a run's finished records in SQLite: in the output's resume file, or a temporary file.

Records can therefore finish in any order without being buffered in memory.
"""

import hashlib
import json
import math
import sqlite3
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rubricd.errors import InputError
from rubricd.rubrics.results import Usage, to_plain_data

# Covers these tables, the fingerprints, the lines of the output and the rules behind their scores.
VERSION = 2
START_OVER = "Name another output, or start over with --overwrite."

_SCHEMA = f"""
BEGIN;
CREATE TABLE records (
    number INTEGER PRIMARY KEY, fingerprint BLOB, statuses TEXT, lines BLOB,
    forced_count INTEGER, truncated_count INTEGER
);
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE written (line_hash INTEGER PRIMARY KEY);
CREATE TABLE generated (rubric_key TEXT PRIMARY KEY, usage TEXT);
CREATE TABLE runs (seconds REAL);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Entry(NamedTuple):
    """One finished record."""

    number: int
    fingerprint: bytes
    # The statuses of its results, separated by spaces.
    statuses: str
    lines: bytes
    # The numbers of its scores with a forced verdict, and with a truncated answer.
    forced_count: int = 0
    truncated_count: int = 0

    def parse_lines(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.lines.splitlines()]


class Checkpoint:
    """Any thread may use it, but the caller must serialize the calls."""

    def __init__(self, path: str = "") -> None:
        self._path = path
        self._run_id: int | None = None
        self._start_time = 0.0
        try:
            self._db = sqlite3.connect(path, timeout=0, check_same_thread=False)
            # The lock excludes a second run, and lets WAL work on network file systems.
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = NORMAL; BEGIN EXCLUSIVE; COMMIT;"
            )
            self._version = self._db.execute("PRAGMA user_version").fetchone()[0]
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InputError(f"another run is using {path}") from error
            raise InputError(f"cannot open {path}: {error}") from error
        self._settings: dict[str, str] = {}
        if not self._version:
            self.clear()
        elif self._version <= VERSION:
            self._settings = dict(self._db.execute("SELECT * FROM settings"))

    @property
    def needs_migration(self) -> bool:
        return bool(self._version < VERSION)

    def check_version(self) -> None:
        if self._version > VERSION:
            message = f"has format {self._version}, and this rubricd reads formats up to {VERSION}"
            raise InputError(f"{self._path} {message}. {START_OVER}")

    def migrate_entries(
        self, entries: Iterable[tuple[int, Entry | None]], settings: dict[str, str]
    ) -> None:
        """In one transaction, replaces each numbered format 1 entry, or deletes it for None.

        Each pinned setting is updated to its value in `settings`.
        """
        with self._db as db:
            db.execute("BEGIN")
            for column in ("forced_count", "truncated_count"):
                db.execute(f"ALTER TABLE records ADD COLUMN {column} INTEGER DEFAULT 0")
            for number, entry in entries:
                if entry:
                    self._write_entry(entry)
                else:
                    db.execute("DELETE FROM records WHERE number = ?", (number,))
            for name, value in settings.items():
                db.execute("UPDATE settings SET value = ? WHERE name = ?", (value, name))
            db.execute(f"PRAGMA user_version = {VERSION}")
        self._version = VERSION
        self._settings = dict(self._db.execute("SELECT * FROM settings"))

    def clear(self) -> None:
        tables = self._db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        drops = "".join(f'DROP TABLE "{name}";' for (name,) in tables)
        self._db.executescript(_SCHEMA.replace("BEGIN;", "BEGIN;" + drops))
        self._version, self._settings = VERSION, {}

    def check_settings(
        self, settings: dict[str, str], unsaved_settings: dict[str, str] | None = None
    ) -> None:
        """Raises `InputError` if a value differs from the pinned one or from `unsaved_settings`."""
        pinned = (unsaved_settings or {}) | self._settings
        for name, value in settings.items():
            if (old_value := pinned.get(name, value)) != value:
                message = f"{name} is now {value}, but the results so far are from {old_value}"
                raise InputError(f"{message}. {START_OVER if self._path else ''}".strip())

    def start_timer(self) -> None:
        self._start_time = time.monotonic()
        with self._db:
            self._run_id = self._db.execute("INSERT INTO runs VALUES (0)").lastrowid

    def save_entry(self, entry: Entry, settings: dict[str, str]) -> None:
        """Also pins the settings that the entry depends on."""
        self.check_settings(settings)
        with self._db as db:
            if not settings.keys() <= self._settings.keys():
                self._settings |= settings
                db.executemany("REPLACE INTO settings VALUES (?, ?)", settings.items())
            self._write_entry(entry)
            seconds = time.monotonic() - self._start_time
            db.execute("UPDATE runs SET seconds = ? WHERE rowid = ?", (seconds, self._run_id))

    def _write_entry(self, entry: Entry) -> None:
        self._db.execute("REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)", entry)
        if self._path:
            hashes = map(_hash_line, entry.lines.splitlines())
            self._db.executemany("INSERT OR IGNORE INTO written VALUES (?)", hashes)

    def get_entry(self, number: int) -> Entry | None:
        return next(self.read_entries(number, number + 1), None)

    def read_entries(self, start: int = 0, stop: float = math.inf) -> Iterator[Entry]:
        query = "SELECT * FROM records WHERE number >= ? AND number < ? ORDER BY number"
        return (Entry(*row) for row in self._db.execute(query, (start, stop)))

    def delete_entries_before(self, number: int) -> None:
        with self._db as db:
            db.execute("DELETE FROM records WHERE number < ?", (number,))

    def count_entries(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM records").fetchone()[0])

    def contains_line(self, line: bytes) -> bool:
        query = "SELECT 1 FROM written WHERE line_hash = ?"
        return bool(self._db.execute(query, _hash_line(line)).fetchone())

    def add_generation_usage(self, rubric_key: str, usage: Usage) -> None:
        """Records that waited for one rubric all report its usage, so it is stored once per key."""
        row = (rubric_key, json.dumps(to_plain_data(usage)))
        with self._db as db:
            db.execute("INSERT OR IGNORE INTO generated VALUES (?, ?)", row)

    def read_generation_usage(self) -> Iterator[Usage]:
        for (text,) in self._db.execute("SELECT usage FROM generated"):
            yield Usage(**json.loads(text))

    def get_elapsed_seconds(self) -> float:
        """The judging time of this run and of the runs that it resumes."""
        return float(self._db.execute("SELECT total(seconds) FROM runs").fetchone()[0])

    def close(self) -> None:
        self._db.close()


def _hash_line(line: bytes) -> tuple[int]:
    return (int.from_bytes(hashlib.blake2b(line, digest_size=8).digest(), signed=True),)
