"""Rename a file's columns to the parser's fields, apply --column, and decode CSV cells."""

import re
from collections.abc import Mapping
from typing import Any

from rubricd.rubrics import rows
from rubricd.rubrics.errors import InvalidError
from rubricd.rubrics.fields import (
    PAIR_FIELDS,
    PLAIN_RESPONSE_FIELDS,
    RESPONSE_LAYOUTS,
    SIDE_FIELDS,
    find_columns,
    index_columns,
)
from rubricd.rubrics.records import decode_list, get_role, parse_json

_SINGLE_RESPONSE_FIELDS = (
    "response",
    *SIDE_FIELDS,
    *(name for pair in PAIR_FIELDS for name in pair),
)
_CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")

# For each field, the columns that --column names for it.
ColumnMapping = Mapping[str, list[str]]


def rename_columns(row: dict[str, Any], mapping: ColumnMapping, is_csv: bool) -> dict[str, Any]:
    """Returns the row with each alias renamed to its field, and its other columns unchanged.

    Columns that --column overrides are renamed too, so that the result needs no --column.
    """
    fields = dict(row)
    overridden = set(mapping)
    if mapped_layouts := [layout for layout in RESPONSE_LAYOUTS if overridden.intersection(layout)]:
        # Mapped responses replace any others that the file has.
        overridden.update(PLAIN_RESPONSE_FIELDS)
        overridden.update(*(layout for layout in RESPONSE_LAYOUTS if layout not in mapped_layouts))
    for field, names in index_columns(tuple(row)).items():
        if field in overridden:
            for name in names:
                if [name.lower()] != [path.lower() for path in mapping.get(field, [])]:
                    rename_conflicting_column(fields, name)
            continue
        present = [name for name in names if _has_value(row[name], field, is_csv)]
        value = fields.pop(present[0] if present else names[0])
        fields[field] = value if present else None
    for field, paths in mapping.items():
        values = [get_path_value(row, path) for path in paths]
        if len(values) > 1:
            fields["responses"] = values
        else:
            fields[field] = values[0] if _has_value(values[0], field, is_csv) else None
    if "rubrics" in mapping:  # the only column that takes precedence over `rubrics`
        for name in find_columns(fields, rows.REWARD_MODEL_COLUMN):
            rename_conflicting_column(fields, name)
    if "prompt" not in mapping and (prompt := rows.join_instruction_and_input(row)) is not None:
        fields["prompt"] = prompt
        for name in find_columns(fields, "input"):
            rename_conflicting_column(fields, name)
    return fields


def rename_conflicting_column(fields: dict[str, Any], name: str) -> None:
    """Prefixes a column's name with `input_`, so that the parser ignores it."""
    new_name = name
    while new_name in fields:
        new_name = f"input_{new_name}"
    fields[new_name] = fields.pop(name)


def decode_csv_cells(fields: dict[str, Any]) -> None:
    """Decodes the cells that contain a chat or a list of responses."""
    for field in ("prompt", *_SINGLE_RESPONSE_FIELDS):
        if not isinstance(value := fields.get(field), str):
            continue
        # Only RewardBench 2 has `num_correct`. Elsewhere, [1, 2] may be an answer.
        is_response_list = field in SIDE_FIELDS and "num_correct" in fields
        if is_response_list or (field == "prompt" and _CHAT_START.match(value)):
            fields[field] = require_json_list(value, field)
        elif _CHAT_START.match(value):
            fields[field] = _decode_response_cell(value, field)


def _decode_response_cell(value: str, field: str) -> Any:
    """An answer may itself be JSON. It is a chat only if it ends with a rollout's turn."""
    if value.lstrip().startswith("[{'") and "'role': 'assistant'" in value:
        return require_json_list(value, field)  # rejects Python's syntax, with advice
    try:
        turns = parse_json(value, field)
    except ValueError:
        return value
    return turns if get_role(turns[-1]) in ("assistant", "tool") else value


def get_path_value(row: Any, path: str) -> Any:
    """`path` is a column in any letter case, or a dotted path such as `choices.0.text`."""
    if isinstance(row, list):
        row = {str(index): value for index, value in enumerate(row)}
    if not isinstance(row, dict):
        return None
    if path in row:
        return row[path]
    values = {name.strip().lower(): value for name, value in row.items()}
    head, separator, tail = path.lower().partition(".")
    if path.lower() in values or not separator:
        return values.get(path.lower())
    return get_path_value(values.get(head), tail)


def require_json_list(value: Any, field: str) -> Any:
    """Decodes text, which is how tables store lists. Returns any other value as is."""
    if isinstance(value, str) and not isinstance(value := decode_list(value, field), list):
        problem = "must be a list; in a table, write it as JSON, with double quotes"
        raise InvalidError(field, problem)
    return value


def _has_value(value: Any, field: str, is_csv: bool) -> bool:
    """An empty CSV cell is a missing value, unless it is an empty answer."""
    if is_csv and isinstance(value, str) and field not in _SINGLE_RESPONSE_FIELDS:
        return bool(value.strip())
    return value is not None
