"""One input file, pipe or reward log directory, whatever its format and compression."""

import codecs
import contextlib
import importlib
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from rubricd.batch.dataset.csv_reader import read_csv_rows
from rubricd.batch.dataset.json_reader import read_json_rows
from rubricd.batch.dataset.readers import FileFormatError, Row
from rubricd.errors import InputError
from rubricd.runtime.reward_log_files import LogFile, LogReader, require_log_files


class _Compression(NamedTuple):
    module_name: str  # in the standard library's `compression` package
    suffix: str
    magic_pattern: bytes
    error_name: str | None = None  # the module's exception, if it is not an `OSError`


_COMPRESSIONS = (
    _Compression("gzip", ".gz", rb"\x1f"),
    _Compression("bz2", ".bz2", rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    _Compression("lzma", ".xz", rb"\xfd7zXZ", "LZMAError"),
    # A zstd file starts with a data frame, or with a skippable one as `pzstd` writes.
    _Compression("zstd", ".zst", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "ZstdError"),
)
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save it as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV UTF-8",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file; save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
}
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_HEAD_BYTES = 256


class Source:
    def __init__(self, path: str, encoding: str | None, stack: contextlib.ExitStack) -> None:
        """`path` is - for standard input. `stack` removes any temporary copy."""
        self.name = "standard input" if path == "-" else path
        self.format = "JSON"
        # The log may be growing, so every pass reads what it holds now.
        self._log_files: list[LogFile] = []
        if path != "-" and os.path.isdir(path):
            self._log_files = require_log_files(path)
        self.is_pipe = path == "-" or not (self._log_files or os.path.isfile(path))
        self._path: str | int = 0 if path == "-" else path
        self._encoding = encoding
        self._stack = stack

    def make_rereadable(self) -> None:
        """Copy a pipe to a temporary file, so that it can be read more than once."""
        if self.is_pipe:
            with self._open_file() as pipe:
                self._path, self.is_pipe = self._copy_to_temporary_file(pipe).name, False

    def describe_location(self, line: int) -> str:
        return f"{self.name}, {'row' if self.format == 'Parquet' else 'line'} {line}"

    def read_rows(self) -> Iterator[Row]:
        with self._open_file() as file:
            try:
                with _decompress(file) as content:
                    yield from self._decode_rows(content)
            except (FileFormatError, UnicodeError) as error:
                raise InputError(f"cannot read {self.name}: {error}") from error
            except MemoryError as error:
                problem = "a record needs more memory than this process can allocate"
                raise InputError(f"cannot read {self.name}: {problem}") from error

    def _open_file(self) -> io.BufferedReader:
        if self._log_files:
            return io.BufferedReader(LogReader(self._log_files))
        try:
            return open(self._path, "rb", closefd=self._path != 0)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from error

    def _copy_to_temporary_file(self, file: IO[bytes]) -> IO[bytes]:
        copy = self._stack.enter_context(tempfile.NamedTemporaryFile(prefix="rubricd-"))  # noqa: SIM115
        shutil.copyfileobj(file, copy)
        copy.flush()
        return copy

    def _decode_rows(self, file: io.BufferedReader) -> Iterator[Row]:
        head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
        for magic, description in _UNSUPPORTED_FORMATS.items():
            if head.startswith(magic):
                raise FileFormatError(f"it is {description}")
        if head.startswith(b"PAR1"):
            from rubricd.batch.dataset.parquet_reader import read_parquet_rows

            self.format = "Parquet"
            return read_parquet_rows(self._copy_to_temporary_file(file) if self.is_pipe else file)
        encoding = _select_encoding(head, self._encoding)
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
        first_character = head.decode(encoding, "ignore").lstrip()[:1]
        if _has_json_suffix(self.name) or first_character in ("{", "[", ""):
            return read_json_rows(text)
        self.format = "CSV"
        return read_csv_rows(text)


@contextlib.contextmanager
def _decompress(file: io.BufferedReader) -> Iterator[io.BufferedReader]:
    """Yields a reader of the decompressed content, or `file` if it is not compressed."""
    head = file.peek(_HEAD_BYTES)
    compression = next((c for c in _COMPRESSIONS if re.match(c.magic_pattern, head)), None)
    if not compression:
        yield file
        return
    try:  # these modules are optional parts of a Python build
        module = importlib.import_module(f"compression.{compression.module_name}")
    except ImportError as error:
        problem = f"this Python was built without {compression.module_name}; decompress it first"
        raise FileFormatError(problem) from error
    module_error = getattr(module, compression.error_name) if compression.error_name else OSError
    try:
        with module.open(file) as decompressed:
            yield decompressed
    except (module_error, zlib.error, EOFError) as error:
        raise FileFormatError(f"decompression failed: {error}") from error


def _select_encoding(head: bytes, requested_encoding: str | None) -> str:
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if head.startswith(marks):
            return encoding
    if not requested_encoding and b"\0" in head[:2]:
        raise FileFormatError(
            "it is not UTF-8 text and has no byte-order mark; save it as UTF-8, "
            "or name its encoding, as in --encoding utf-16-le"
        )
    return requested_encoding or "utf-8"


def _has_json_suffix(path: str) -> bool:
    stem, suffix = os.path.splitext(path.lower())
    if any(suffix == compression.suffix for compression in _COMPRESSIONS):
        suffix = os.path.splitext(stem)[1]
    return suffix in (".json", ".jsonl", ".ndjson")
