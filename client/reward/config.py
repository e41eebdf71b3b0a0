"""The settings of `RewardClient` and of every trainer plug-in."""

import json
import math
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rubricd.environment import parse_boolean
from rubricd.rubrics import limits

# RUBRICD_JUDGE is the command line's `--judge`, which names a protocol.
_VARIABLE_NAMES = {
    "judge": "RUBRICD_JUDGE_NAME",
    "evaluation_judge": "RUBRICD_EVALUATION_JUDGE_NAME",
}


@dataclass(frozen=True)
class RewardConfig:
    thinking: bool | None = None
    samples: int = 1
    namespace: str | None = None
    judge: str | None = None
    evaluation_judge: str | None = None
    run: str | None = None
    timeout: float = 3600
    outage_seconds: float = 600
    on_failure: str = "stop"
    max_unscorable_share: float = 0.1
    rows: Mapping[str, list[str]] | None = None
    fallback: Callable[..., Any] | None = None

    @classmethod
    def pop_from_arguments(cls, arguments: dict[str, Any]) -> "RewardConfig":
        """Pops this class's fields from `arguments`. None defaults to the RUBRICD_* variable."""
        fields = {}
        for name, (parse, expected) in _PARSERS.items():
            source, value = name, arguments.pop(name, None)
            if value is None:
                source = _VARIABLE_NAMES.get(name, f"RUBRICD_{name.upper()}")
                value = os.environ.get(source) or None
            if value is not None:
                try:
                    fields[name] = parse(value)
                except (ValueError, TypeError, LookupError, ImportError, AttributeError) as error:
                    raise ValueError(f"{source} must be {expected}, not {value!r}") from error
        return cls(**fields)

    def require_thinking(self) -> None:
        """For a plug-in that cannot see the rendered prompt."""
        if self.thinking is None:
            raise ValueError(
                "thinking is not set: pass thinking=True or "
                "thinking=False, or set RUBRICD_THINKING. A rollout that is cut off while "
                "thinking may have no tag at all, and would be graded as an answer."
            )

    def reject_mask(self, reason: str) -> None:
        """For a trainer that cannot leave a rollout out of its group's baseline."""
        if self.on_failure == "mask":
            raise ValueError(f"{reason}, so on_failure must be 'stop'")


def _require_boolean(value: Any) -> bool:
    if (boolean := parse_boolean(str(value))) is None:
        raise ValueError("not a boolean")
    return boolean


def _parse_number(value: Any, minimum: float, exclusive_maximum: float = math.inf) -> float:
    if not minimum <= (number := float(value)) < exclusive_maximum:
        raise ValueError("out of range")
    return number


def _parse_share(value: Any) -> float:
    if not 0 <= (share := float(value)) <= 1:
        raise ValueError("out of range")
    return share


def _parse_row_filter(value: Any) -> dict[str, list[str]]:
    """Values are compared as text, because a command line cannot tell 1 from "1"."""
    rows = {}
    for column, values in (json.loads(value) if isinstance(value, str) else value).items():
        is_collection = isinstance(values, Iterable) and not isinstance(values, str)
        rows[column] = list(map(str, values)) if is_collection else [str(values)]
    return rows


def _resolve_function(value: Any) -> Any:
    function = pkgutil.resolve_name(value) if isinstance(value, str) else value
    if not callable(function):
        raise TypeError("not callable")
    return function


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "thinking": (_require_boolean, "true or false"),
    "samples": (
        lambda value: int(_parse_number(int(str(value)), 1, limits.MAX_SAMPLES + 1)),
        f"an integer from 1 to {limits.MAX_SAMPLES}",
    ),
    "namespace": (str, "text"),
    "judge": (str, "text"),
    "evaluation_judge": (str, "text"),
    "run": (str, "text"),
    "timeout": (lambda value: _parse_number(value, 0.001), "a positive number of seconds"),
    "outage_seconds": (lambda value: _parse_number(value, 0), "a number of seconds"),
    "on_failure": ({"stop": "stop", "mask": "mask"}.__getitem__, "stop or mask"),
    "max_unscorable_share": (_parse_share, "a number from 0 to 1"),
    "rows": (_parse_row_filter, 'columns and their values, such as {"data_source": ["chat"]}'),
    "fallback": (_resolve_function, "a function, or the module:name of one that can be imported"),
}
