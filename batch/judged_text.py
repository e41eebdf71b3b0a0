"""The part of an example's response that a judge sees."""

from typing import NamedTuple

from rubricd.batch.dataset.examples import Example
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.logged_records import get_thinking
from rubricd.rubrics.rollouts import parse_rollout
from rubricd.rubrics.thinking import extract_answer


class JudgedText(NamedTuple):
    steps: list[api.Message]
    # With its thinking, and without.
    last_turn: str
    answer: str


def read_judged_text(example: Example, index: int, thinking: bool | None) -> JudgedText:
    """Raises the `StatusError` of a response that never reaches a judge."""
    thinking = get_thinking(example.fields, thinking)
    response = example.get_response(index, thinking)
    if isinstance(response, StatusError):
        raise response
    steps, last_turn = parse_rollout(response, thinking, "response")
    return JudgedText(steps, last_turn, extract_answer(last_turn, thinking))
