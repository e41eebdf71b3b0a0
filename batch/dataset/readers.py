"""What the JSON, CSV and Parquet readers share: the row type, errors and the size limit."""

from typing import IO, Any, NamedTuple

from rubricd.errors import InputError
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.limits import MAX_MESSAGE_BYTES

# Bounds the memory for one record, even with an unclosed quote or in a compressed file.
MAX_RECORD_CHARACTERS = MAX_MESSAGE_BYTES
_ENCODING_PROBLEM = (
    "is not UTF-8 text; save the file as UTF-8, or name its encoding with --encoding"
)


class Row(NamedTuple):
    line: int
    value: dict[str, Any] | StatusError
    # The error of a row that is invalid although its columns could be read.
    failure: StatusError | None = None


class FileFormatError(InputError):
    """The file cannot be read past this point."""


def make_size_error(line: int) -> FileFormatError:
    return FileFormatError(
        f"the record on line {line} has over {MAX_RECORD_CHARACTERS:,} characters"
    )


class LineReader:
    """Reads lines, and refuses a record as soon as it exceeds the size limit."""

    def __init__(self, text: IO[str], line_count: int = 0) -> None:
        self._text = text
        self._line_count = line_count
        self.start_record()

    def start_record(self) -> None:
        self._first_line = self._line_count + 1
        self._remaining_characters = MAX_RECORD_CHARACTERS

    def read_line(self) -> str:
        line = self._text.readline(self._remaining_characters + 1)
        self._line_count += 1
        self._remaining_characters -= len(line)
        if self._remaining_characters < 0:
            raise make_size_error(self._first_line)
        return line

    def read_record_line(self) -> str:
        self.start_record()
        return self.read_line()


def validate_record(value: Any, source_text: str) -> dict[str, Any] | StatusError:
    """Returns `value`, which was parsed from `source_text`, or why it is not a record."""
    try:
        source_text.encode()
    except UnicodeError:  # the decoder left bytes as surrogates
        return InvalidError("record", _ENCODING_PROBLEM)
    if not isinstance(value, dict):
        return InvalidError(
            "record", f"must be an object with a prompt, not {type(value).__name__}"
        )
    return value
