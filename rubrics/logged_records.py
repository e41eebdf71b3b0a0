"""What the record parser knows about a line of the reward log, as in docs/reward-log.md.

A line holds text that has been parsed once already. It must reach a judge unchanged, so it carries
its own `thinking` setting, and its `steps` apart from its answer.
"""

from collections.abc import Mapping
from typing import Any

from rubricd.rubrics import records
from rubricd.rubrics.errors import InvalidError

FORMAT_FIELD = "reward_log_format"
FORMAT_VERSION = 1


class LoggedRollout(list[Any]):
    """Chat messages that are known to contain no turn of the prompt, whatever their roles."""


def is_logged(row: Mapping[str, Any]) -> bool:
    """Raises `invalid` for a line of another format version."""
    if (version := row.get(FORMAT_FIELD)) is None:
        return False
    if str(version).removesuffix(".0") != str(FORMAT_VERSION):
        problem = f"is {version!r:.40}, and this rubricd reads format {FORMAT_VERSION}"
        raise InvalidError(FORMAT_FIELD, problem)
    return True


def get_thinking(row: Mapping[str, Any], thinking: bool | None) -> bool | None:
    """Returns a logged row's own setting, and `thinking` for any other row."""
    if row.get(FORMAT_FIELD) is None:
        return thinking
    return str(row.get("thinking")).lower() == "true"  # it is text in a CSV file


def copy_thinking(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that give another record the same result from `get_thinking`."""
    return {name: row.get(name) for name in (FORMAT_FIELD, "thinking") if FORMAT_FIELD in row}


def join_steps(row: Mapping[str, Any], response: Any) -> Any:
    """Returns a logged row's steps and `response` as one rollout, or else `response`."""
    steps = records.decode_list(row.get("steps"), "steps") if is_logged(row) else None
    if not (steps and isinstance(steps, list)):
        return response
    return LoggedRollout([*steps, {"role": "assistant", "content": response}])
