"""A role names one queue of jobs, and the model that serves it.

`generator` writes rubrics. `typed` and `points` judge the requests that name no judge, and
`NAME/typed` and `NAME/points` those that name one.
"""

import re

JUDGE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
JUDGE_NAME_RULE = "must be 1 to 64 ASCII letters, digits and characters of _.-"


def format_role(judge_name: str, kind: str) -> str:
    return f"{judge_name}/{kind}" if judge_name else kind


def parse_role(role: str) -> tuple[str, str]:
    """Returns the judge's name, which may be empty, and the rubric kind or `generator`."""
    judge_name, _, kind = role.rpartition("/")
    return judge_name, kind
