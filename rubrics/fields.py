"""The names that data sets and trainers use for a record's fields."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# Each field and its aliases, in order of precedence. Names match in any letter case.
FIELDS: dict[str, tuple[str, ...]] = {
    "id": ("prompt_id", "case_id", "key"),
    "prompt": ("instruction", "question", "input"),
    "response": ("completion",),
    "responses": ("completions",),
    "rubrics": ("rubric",),
    "reference": (),
    # A whole conversation, which supplies the prompt or the response that a record lacks.
    "messages": (),
    "conversations": (),
    "conversation": (),
    # Further parts of the prompt.
    "system": (),
    "system_prompt": (),
    "tools": (),
    "history": (),
    "context": (),
    # Preferences.
    "chosen": (),
    "rejected": (),
    "response_a": (),
    "response_b": (),
    "output_1": (),
    "output_2": (),
    "response1": (),
    "response2": (),
    "label": (),
    "overall_preference": (),
    # Used only by evaluation.
    "labels": (),
    "subset": ("domain",),
    "example_tags": (),
}
CHAT_FIELDS = ("messages", "conversations", "conversation")
PLAIN_RESPONSE_FIELDS = ("response", "responses")
SIDE_FIELDS = ("chosen", "rejected")
PAIR_FIELDS = (("response_a", "response_b"), ("output_1", "output_2"), ("response1", "response2"))
RESPONSE_LAYOUTS = (PLAIN_RESPONSE_FIELDS, SIDE_FIELDS, *PAIR_FIELDS)
# Alpaca's and verl's name for the response. It is not an alias, because beside any other response
# column it holds the reference answer.
OUTPUT_COLUMN = "output"

_MISSING_TEXTS = ("", "[]", "null", "NaN", "nan")

# A longer name matches no field, whatever its padding. Error messages repeat matched names.
MAX_COLUMN_LENGTH = 128
# For each cache, the total size of its column names and of a fixed overhead per entry.
MAX_CACHE_BYTES = 2 << 20
CACHE_ENTRY_BYTES = 4096


def cache_by_columns(function: Callable[[tuple[str, ...]], T]) -> Callable[[tuple[str, ...]], T]:
    """Like `functools.lru_cache`, but bounded in bytes, because a caller chooses the columns."""
    cache: dict[tuple[str, ...], T] = {}
    cached_bytes = 0

    @functools.wraps(function)
    def get_value(columns: tuple[str, ...]) -> T:
        nonlocal cached_bytes
        if (value := cache.get(columns)) is None:
            value = function(columns)
            byte_count = CACHE_ENTRY_BYTES + sum(map(sys.getsizeof, columns))
            if byte_count <= MAX_CACHE_BYTES:
                if cached_bytes + byte_count > MAX_CACHE_BYTES:
                    cache.clear()
                    cached_bytes = 0
                cache[columns] = value
                cached_bytes += byte_count
        return value

    return get_value


def normalize_name(name: Any) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def find_columns(columns: Iterable[str], *names: str) -> tuple[str, ...]:
    """Returns the columns that have these names in any letter case, in the order of `names`."""
    return _get_column_index(tuple(columns))[names]


class _ColumnIndex(dict[tuple[str, ...], tuple[str, ...]]):
    """Maps names to the columns that match them. Each result is computed on first use."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._columns_by_name: dict[str, list[str]] = {}
        for column in columns:
            if len(str(column)) <= MAX_COLUMN_LENGTH:
                self._columns_by_name.setdefault(normalize_name(column), []).append(column)

    def __missing__(self, names: tuple[str, ...]) -> tuple[str, ...]:
        self[names] = matches = tuple(
            column
            for name in dict.fromkeys(names)
            for column in sorted(self._columns_by_name.get(name, ()), key=lambda c: c != name)
        )
        return matches


_get_column_index = cache_by_columns(_ColumnIndex)


@cache_by_columns
def index_columns(columns: tuple[str, ...]) -> Mapping[str, tuple[str, ...]]:
    """Maps each field that is present to its columns, in order of precedence."""
    column_index = _get_column_index(columns)
    index = {field: column_index[field, *aliases] for field, aliases in FIELDS.items()}
    return {field: matches for field, matches in index.items() if matches}


def get_field(row: Mapping[str, Any], field: str) -> Any:
    """Returns the first value other than None among the field's columns."""
    for column in index_columns(tuple(row)).get(field, ()):
        if row[column] is not None:
            return row[column]
    return None


def get_nonempty_value(row: Mapping[str, Any], *names: str) -> Any:
    for column in find_columns(row, *names):
        if not is_empty(row[column]):
            return row[column]
    return None


def is_empty(value: Any) -> bool:
    """Whether `value` is one of the ways in which tables mark a missing value."""
    if isinstance(value, str):
        return strip_padding(value) in _MISSING_TEXTS
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, list | tuple | dict):
        return not value
    return value is None or getattr(value, "shape", None) == (0,)  # an empty NumPy array


def strip_padding(text: str) -> str:
    """Strips white space and a byte-order mark."""
    return text.lstrip("\ufeff \t\r\n").rstrip()
