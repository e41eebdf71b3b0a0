"""The files of a reward log directory, which frontends write and commands read."""

import contextlib
import io
import os
import re
import secrets
import time
from collections.abc import Buffer, Iterable
from typing import NamedTuple, override

from rubricd.errors import InputError

SUFFIX = ".jsonl.zst"
_NAME = re.compile(rf"rewards-\d{{8}}T\d{{6}}Z-([0-9a-f]{{12}})-(\d+){re.escape(SUFFIX)}")


class LogFile(NamedTuple):
    modified_at: float
    writer_id: str
    # Counts each writer's files from 0.
    number: int
    path: str
    size: int


def make_writer_id() -> str:
    return secrets.token_hex(6)


def make_file_name(writer_id: str, number: int) -> str:
    return (
        f"rewards-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{writer_id}-{number:06}{SUFFIX}"
    )


def list_log_files(directory: str) -> list[LogFile]:
    """Returns the log's files, oldest first, and no other file. Raises `OSError`."""
    files = []
    for name in os.listdir(directory):
        if match := _NAME.fullmatch(name):
            path = os.path.join(directory, name)
            with contextlib.suppress(FileNotFoundError):  # a frontend has just deleted it
                stat = os.stat(path)
                files.append(LogFile(stat.st_mtime, match[1], int(match[2]), path, stat.st_size))
    return sorted(files)


def require_log_files(directory: str) -> list[LogFile]:
    """As `list_log_files`, but raises `InputError` if there are none."""
    if not (files := list_log_files(os.path.abspath(directory))):
        raise InputError(
            f"{directory} is a directory with no reward log files in it; "
            "`rubricd serve --reward-log` writes them"
        )
    return files


class LogReader(io.RawIOBase):
    """Reads `files` as one Zstandard stream, without what was appended since they were listed."""

    def __init__(self, files: Iterable[LogFile]) -> None:
        self._files = iter(files)
        self._content = io.BytesIO()

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Buffer) -> int:
        while not (size := self._content.readinto(buffer)) and (file := next(self._files, None)):
            try:
                with open(file.path, "rb") as content:
                    self._content = io.BytesIO(content.read(file.size))
            except FileNotFoundError:
                raise InputError(
                    f"{file.path} was deleted, as --reward-log-mib does; read a copy of the log"
                ) from None
        return size
