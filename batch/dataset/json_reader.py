"""Streams rows, with their line numbers, from JSON and JSON Lines text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from rubricd.batch.dataset.readers import (
    MAX_RECORD_CHARACTERS,
    FileFormatError,
    LineReader,
    Row,
    make_size_error,
    validate_record,
)
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.records import make_nesting_error

# Data frames write NaN for a missing value, and people paste line breaks into strings.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None, strict=False)
_SEPARATORS = re.compile(r"[\s,]*")
# A string, which may be truncated, or a bracket.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_CHUNK_CHARACTERS = 1 << 16


def read_json_rows(text: IO[str]) -> Iterator[Row]:
    """Reads JSON Lines, or JSON objects of any layout, in an array or concatenated."""
    prefix = ""
    while (character := text.read(1)).isspace() and len(prefix) < _CHUNK_CHARACTERS:
        prefix += character
    prefix += character
    if character == "[":  # it may all be on one line
        return _DocumentReader(prefix, text).read_rows()
    reader = LineReader(text, prefix.count("\n"))
    lines = (prefix + reader.read_line()).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(_parse_line(lines), StatusError):
        # Either a malformed first record or a multi-line document. The second line shows which.
        can_nest = lines.rstrip().endswith(("[", ":", ","))
        lines += (second_line := reader.read_record_line())
        is_row = second_line.startswith("{") or (
            not can_nest and isinstance(_parse_line(second_line), dict)
        )
        if second_line.strip() and not is_row:
            return _DocumentReader(lines, text).read_rows()
    remaining_lines = iter(reader.read_record_line, "")
    return _read_json_lines(itertools.chain(lines.removesuffix("\n").split("\n"), remaining_lines))


def _read_json_lines(lines: Iterable[str]) -> Iterator[Row]:
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            yield Row(line_number, _parse_line(line))


def _parse_line(line: str) -> dict[str, Any] | StatusError:
    # Files that were joined with `cat` have a byte-order mark at the start of each.
    stripped = line.lstrip("\ufeff").rstrip().removesuffix(",")
    try:
        return validate_record(_DECODER.decode(stripped), line)
    except json.JSONDecodeError as error:
        return InvalidError(
            "record", f"is not JSON: {_describe_syntax_error(error)} at column {error.colno}"
        )
    except RecursionError:
        return make_nesting_error("record")
    except ValueError as error:
        return InvalidError("record", f"is not JSON: {error}")


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(("//", "/*", "#", "```"), error.pos):
        return "a comment or code fence"
    return error.msg.removesuffix(" at")


class _DocumentReader:
    """Decodes one value at a time. Streaming parsers refuse NaN and give no line numbers."""

    def __init__(self, prefix: str, text: IO[str]) -> None:
        self._text = text
        self._buffer = prefix
        self._position = 0
        self._line = 1

    def read_rows(self) -> Iterator[Row]:
        in_array = False
        while character := self._peek_next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance_to(self._position + 1)
            else:
                yield self._read_row()
        if in_array:
            raise FileFormatError(
                f"it ends on line {self._line} with no closing ]; it may be truncated"
            )

    def _peek_next_character(self) -> str:
        while True:
            separators = _SEPARATORS.match(self._buffer, self._position)
            assert separators
            self._advance_to(separators.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _read_row(self) -> Row:
        while True:
            safe_end = len(self._buffer) - 16  # past here, a literal or an escape may be truncated
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_be_truncated = error.pos > safe_end or error.msg.startswith("Unterminated")
                if may_be_truncated and self._read_more():
                    continue
                self._advance_to(error.pos)
                raise FileFormatError(
                    f"line {self._line} is not JSON: {_describe_syntax_error(error)}"
                ) from None
            except RecursionError:
                row = Row(self._line, make_nesting_error("record"))
                self._advance_to(self._find_value_end())
                return row
            except ValueError as error:
                raise FileFormatError(f"line {self._line} is not JSON: {error}") from None
            if end <= safe_end or not self._read_more():
                row = Row(self._line, validate_record(value, self._buffer[self._position : end]))
                self._advance_to(end)
                return row

    def _find_value_end(self) -> int:
        """Matches brackets without recursion, to skip a value that is too deep to decode."""
        while True:
            depth = 0
            for token in _STRING_OR_BRACKET.finditer(self._buffer, self._position):
                if token[0] in ("[", "{"):
                    depth += 1
                elif token[0] in ("]", "}"):
                    depth -= 1
                if not depth:
                    return token.end()
            if not self._read_more():
                raise FileFormatError(f"line {self._line} is not JSON: a bracket is never closed")

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        buffered_count = len(self._buffer) - self._position
        if buffered_count > MAX_RECORD_CHARACTERS:
            raise make_size_error(self._line)
        if chunk := self._text.read(
            max(min(buffered_count, MAX_RECORD_CHARACTERS - buffered_count), _CHUNK_CHARACTERS)
        ):
            self._buffer, self._position = self._buffer[self._position :] + chunk, 0
        return bool(chunk)
