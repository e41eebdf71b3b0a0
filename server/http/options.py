"""A request's options, from its query string and from the fields beside its record."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rubricd.environment import parse_boolean
from rubricd.rubrics import limits
from rubricd.rubrics.errors import InvalidError

# The fields of `RequestOptions` that a caller sets, as JSON Schema. This module checks their
# types, and the record parser their ranges.
OPTION_SCHEMAS: dict[str, dict[str, Any]] = {
    "thinking": {"type": "boolean", "description": "Whether responses start with thinking."},
    "samples": {
        "type": "integer",
        "minimum": 1,
        "maximum": limits.MAX_SAMPLES,
        "description": "Judgments per response.",
    },
    "namespace": {"type": "string", "description": "The set of stored rubrics to use."},
    "timeout": {"type": "number", "exclusiveMinimum": 0, "description": "Seconds from arrival."},
    "judge": {"type": "string", "description": "The name of a judge."},
    "run": {"type": "string", "description": "The training run, for the reward log."},
    "step": {"type": "integer", "minimum": 0, "description": "The step of that run."},
}


class _OptionType(NamedTuple):
    description: str
    python_types: tuple[type, ...]
    # Converts a query parameter. Returns None or raises `ValueError` for a malformed one.
    parse_text: Callable[[str], Any]


_OPTION_TYPES = {
    "boolean": _OptionType("true or false", (bool,), parse_boolean),
    "integer": _OptionType("an integer", (int,), int),
    "number": _OptionType("a number", (int, float), float),
    "string": _OptionType("text", (str,), str),
}


def parse_options(record: dict[str, Any], query: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Raises `invalid` for a wrong type, an unknown query parameter or conflicting values."""
    values = [(name, record[name]) for name in OPTION_SCHEMAS if record.get(name) is not None]
    values += [(name, _parse_query_value(name, text)) for name, text in query]
    options: dict[str, Any] = {}
    for name, value in values:
        option_type = _OPTION_TYPES[OPTION_SCHEMAS[name]["type"]]
        if type(value) not in option_type.python_types:
            raise InvalidError(name, f"must be {option_type.description}")
        if isinstance(value, int) and value.bit_length() > 63:
            raise InvalidError(name, "must fit in 64 bits")
        if name in options and options[name] != value:
            raise InvalidError(name, "is set twice, to different values")
        options[name] = value
    return options


def _parse_query_value(name: str, text: str) -> Any:
    if name not in OPTION_SCHEMAS:
        known_names = ", ".join(OPTION_SCHEMAS)
        raise InvalidError("query", f"has the unknown parameter {name!r}; use {known_names}")
    try:
        return _OPTION_TYPES[OPTION_SCHEMAS[name]["type"]].parse_text(text)
    except ValueError:
        return None
