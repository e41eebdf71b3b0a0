"""Scores are comparable only under one judge, so each run keeps the judge of its first result."""

from typing import NamedTuple

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import StatusError

JUDGE_CHANGED = "judge_changed"


class JudgeIdentity(NamedTuple):
    protocol: str
    model: str
    root: str
    prompt_hash: str

    def __str__(self) -> str:
        root = self.root or "unknown"
        return f"{self.model} ({self.protocol}, root {root}, prompt {self.prompt_hash})"


def make_judge_changed_error(first: JudgeIdentity, current: JudgeIdentity) -> StatusError:
    message = (
        f"the judge changed from {first} to {current}, and their scores are not comparable; "
        "serve the first judge again, or start a new run"
    )
    return StatusError(api.STATUS_INVALID, JUDGE_CHANGED, message, "judge")
