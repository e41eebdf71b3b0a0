"""Convert a record's values to a request's fields: texts, chat messages and rubric items.

A value of the wrong shape raises `invalid` with its field. NumPy arrays count as lists, because
trainers and data frames supply them. `rows` finds these values in a record.
"""

import contextlib
import json
import numbers
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import items
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.fields import cache_by_columns, find_columns, normalize_name, strip_padding
from rubricd.rubrics.thinking import replace_lone_surrogates

# Levels of lists and objects in one value. Far below Python's recursion limit.
MAX_NESTING_DEPTH = 100
# In one JSON text. Each value costs far more time and memory than its few bytes suggest.
MAX_JSON_VALUES = 250_000

# Matches if over MAX_JSON_VALUES commas and opening brackets lie outside of strings.
_TOO_MANY_VALUES = re.compile(
    r'(?:(?:[^"\[{,]++|"(?:[^"\\]++|\\.)*+")*+[\[{,])' + f"{{{MAX_JSON_VALUES + 1}}}+", re.DOTALL
)

# Concrete types come first, because `isinstance` is slow for an abstract one.
_MAPPING_TYPES = (dict, Mapping)
_NUMBER_TYPES = (int, float, numbers.Real)

# Message layouts: OpenAI's, ShareGPT's and Gemini's. Keys are in order of precedence.
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_ROLE_ALIASES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
# For each type of content part, the key of its text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}

# Rubric item layouts. `point` is the criterion if it is text, and the points if it is a number.
CRITERION_KEYS = ("criterion", "description", "requirement", "criteria", "point", "text")
POINTS_KEYS = ("points", "weight", "point")


def check_nesting(value: Any, field: str) -> None:
    """Raises `invalid` for a value that recursive code could not walk, such as a cyclic one."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    raise make_nesting_error(field)


def make_nesting_error(field: str) -> StatusError:
    return InvalidError(field, f"is nested more than {MAX_NESTING_DEPTH} levels deep")


def has_too_many_values(source: str) -> bool:
    """Whether the JSON text `source` exceeds MAX_JSON_VALUES, without decoding it."""
    upper_bound = sum(map(source.count, "[{,"))
    return upper_bound > MAX_JSON_VALUES and bool(_TOO_MANY_VALUES.match(source))


def parse_json(source: str, field: str) -> Any:
    """Raises `ValueError` for bad syntax, and `invalid` for nesting or values above the limit."""
    if has_too_many_values(source):
        raise InvalidError(field, f"has more than {MAX_JSON_VALUES:,} JSON values")
    try:
        value = json.loads(source, strict=False)
    except RecursionError:
        raise make_nesting_error(field) from None
    check_nesting(value, field)
    return value


def make_type_error(value: Any, field: str, expected: str) -> StatusError:
    if value is None:
        return InvalidError(field, "is missing")
    return InvalidError(field, f"must be {expected}, not {type(value).__name__}")


def decode_list(value: Any, field: str) -> Any:
    """Converts a tuple, a NumPy array or a JSON array's text to a list. Returns others as is."""
    if isinstance(value, str):
        if strip_padding(value).startswith("["):
            with contextlib.suppress(ValueError):
                return parse_json(strip_padding(value), field)
        return value
    return list(value) if isinstance(value, tuple) or getattr(value, "ndim", 0) > 0 else value


def require_list(value: Any, field: str, expected: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise make_type_error(value, field, expected)
    return list(value)


def require_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise make_type_error(value, field, "text")
    return replace_lone_surrogates(value)


def get_role(turn: Any) -> str | None:
    """Returns a message's role under its standard name, or None if it has none."""
    role = turn.get("role") or turn.get("from") if isinstance(turn, _MAPPING_TYPES) else None
    return _ROLE_ALIASES.get(role.lower(), role.lower()) if isinstance(role, str) else None


def get_content(turn: Mapping[str, Any]) -> Any:
    """Returns the first content that is not empty, else "" if there is one, else None."""
    empty_content = None
    for key in CONTENT_KEYS:
        content = turn.get(key)
        if isinstance(content, str | list) and not content:
            empty_content = ""
        elif content is not None:
            return content
    return empty_content


def parse_messages(prompt: Any) -> list[api.Message]:
    if isinstance(prompt, str):
        return [api.Message(role="user", content=replace_lone_surrogates(prompt))]
    turns = require_list(prompt, "prompt", "text or a list of chat messages")
    return [parse_message(turn, f"prompt[{i}]") for i, turn in enumerate(turns)]


def parse_message(turn: Any, field: str) -> api.Message:
    """The value of a `role` key is kept verbatim, because a stored rubric's key includes it."""
    if not isinstance(turn, _MAPPING_TYPES):
        raise make_type_error(turn, field, "a chat message with a role and content")
    if not all(isinstance(value, str) for value in turn.values()):
        check_nesting(turn, field)
    role = turn.get("role")
    role = require_text(get_role(turn) if role is None else role, f"{field}.role")
    content, calls = get_content(turn), turn.get("tool_calls")
    calls = [] if calls is None else require_list(calls, f"{field}.tool_calls", "a list")
    parts = [] if content is None and calls else [_parse_content(content, f"{field}.content")]
    for call in calls:
        function = call.get("function", call) if isinstance(call, Mapping) else call
        parts.append("Tool call: " + json.dumps(function, ensure_ascii=False, default=str))
    return api.Message(role=role, content=replace_lone_surrogates("\n".join(filter(None, parts))))


def _parse_content(content: Any, field: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for i, part in enumerate(require_list(content, field, "text")):
        part_type = part.get("type", "text") if isinstance(part, Mapping) else None
        if not (key := _TEXT_PARTS.get(str(part_type))):
            raise InvalidError(f"{field}[{i}]", "is not text, and the judges read nothing else")
        texts.append(require_text(part.get(key), f"{field}[{i}].{key}"))
    return "".join(texts)


def list_rubric_entries(value: Any) -> list[Any]:
    """Returns a rubric's items as the record has them.

    `value` is a list, an object of parallel lists, either as JSON text, or text with one labelled
    criterion per line.
    """
    if isinstance(value, str):
        value = _decode_rubric_text(strip_padding(value))
    if isinstance(value, Mapping):
        return _transpose_rubric_columns(value)
    return require_list(value, "rubrics", "a list of criteria")


def _decode_rubric_text(text: str) -> Any:
    if text.startswith(("[", "{")):
        try:
            return parse_json(text, "rubrics")
        except ValueError as error:
            problem = f"is not JSON: {error}; write a list with double quotes"
            raise InvalidError("rubrics", problem) from None
    if text and not items.KIND_LABEL.search(text):
        expected = "a JSON list nor lines that end in [Hard Rule] or [Principle]"
        raise InvalidError("rubrics", f"is text, but neither {expected}")
    return [line for line in text.splitlines() if line.strip()]


def _transpose_rubric_columns(table: Mapping[str, Any]) -> list[Any]:
    """Hugging Face `datasets` stores a sequence of objects as an object of lists."""
    columns = {key: decode_list(value, "rubrics") for key, value in table.items()}
    columns = {key: column for key, column in columns.items() if isinstance(column, list)}
    if not find_columns(columns, *CRITERION_KEYS):
        problem = f"must be a list of criteria, not an object with the keys {_format_keys(table)}"
        raise InvalidError("rubrics", problem)
    if len({len(column) for column in columns.values()}) > 1:
        raise InvalidError("rubrics", f"has lists of different lengths: {_format_keys(columns)}")
    if len(columns) == 1:  # a wrapper, such as {"criteria": [...]}
        return list(*columns.values())
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def normalize_item(entry: Any, field: str) -> Any:
    """Returns an item that is an object with only the keys `criterion`, `points` and `kind`."""
    if not isinstance(entry, _MAPPING_TYPES):
        if isinstance(entry, str) and entry.startswith("{") and entry.endswith("}"):
            raise InvalidError(field, "is an object encoded as text; give the object itself")
        return entry
    criterion_keys, points_keys, kind_keys = _index_item_keys(tuple(entry))
    criterion_key = points_key = None
    for key in criterion_keys:
        if entry[key] is not None and (isinstance(entry[key], str) or key.lower() != "point"):
            criterion_key = key
            break
    if criterion_key is None:
        expected = ", ".join(CRITERION_KEYS)
        problem = f"is missing: the item has the keys {_format_keys(entry)}; expected one of"
        raise InvalidError(f"{field}.criterion", f"{problem} {expected}")
    item = {"criterion": entry[criterion_key]}
    for key in points_keys:
        if entry[key] is not None and key != criterion_key:
            points_key, item["points"] = key, _decode_number(entry[key])
            break
    for key in kind_keys:
        if entry[key] is not None:
            item["kind"] = entry[key]
    if "kind" not in item and points_key != "points" and isinstance(item["criterion"], str):
        _check_implicit_kind(entry, item["criterion"], points_key, field)
    return item


@cache_by_columns
def _index_item_keys(keys: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [find_columns(keys, *names) for names in (CRITERION_KEYS, POINTS_KEYS, ("kind",))]


def _check_implicit_kind(
    entry: Mapping[str, Any], criterion: str, points_key: str | None, field: str
) -> None:
    """Rejects a weight that scoring would ignore, and points that may be under an unknown key."""
    if items.parse_labelled_item(criterion):
        if points_key and normalize_name(points_key) == "weight":
            raise InvalidError(field, "has both a weight and a [Hard Rule] or [Principle] label")
    elif not points_key:
        keys = _format_keys({key: value for key, value in entry.items() if value is not None})
        problem = f"needs points, a weight or a kind, but has the keys {keys}"
        raise InvalidError(field, problem)


def parse_rubric_items(entries: Iterable[Any] | None) -> list[api.RubricItem]:
    """`entries` are texts or the results of `normalize_item`. None means no rubric."""
    if entries is None:
        return []
    rubric = [_parse_item(entry, f"rubrics[{i}]") for i, entry in enumerate(entries)]
    if not rubric:
        raise InvalidError("rubrics", "is empty; leave it out to have a rubric generated")
    return rubric


def _parse_item(entry: Any, field: str) -> api.RubricItem:
    if isinstance(entry, str):
        return api.RubricItem(criterion=replace_lone_surrogates(entry))
    if not isinstance(entry, _MAPPING_TYPES):
        raise make_type_error(entry, field, "text, or an object with a criterion")
    item = api.RubricItem(criterion=require_text(entry.get("criterion"), f"{field}.criterion"))
    if (points := entry.get("points")) is not None:
        if not _is_number(points):
            raise make_type_error(points, f"{field}.points", "a number")
        try:
            item.points = float(points)
        except OverflowError:
            raise InvalidError(f"{field}.points", "is too large") from None
    if (kind := entry.get("kind")) is not None:
        name = normalize_name(require_text(kind, f"{field}.kind"))
        if name not in items.KINDS:
            raise InvalidError(f"{field}.kind", "must be hard_rule or principle")
        item.kind = items.KINDS[name]
    return item


def _decode_number(value: Any) -> Any:
    if isinstance(value, (str, Decimal)):
        with contextlib.suppress(ValueError):
            return float(value)
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMBER_TYPES) and not isinstance(value, bool)


def _format_keys(mapping: Mapping[str, Any]) -> str:
    return ", ".join(f"{key!r:.40}" for key in list(mapping)[:20]) or "(none)"
