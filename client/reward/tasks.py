"""What a group of rollouts has in common: its task, and the trainer's step."""

from typing import Any, NamedTuple

from rubricd.rubrics.rows import Row, find_prompt, find_reference, find_rubric


class Task(NamedTuple):
    prompt: Any
    # None selects the prompt's generated rubric.
    rubric: Any
    reference: str = ""


class Step(NamedTuple):
    # As the trainer numbers it in its own logs. None if it gives no number.
    number: int | None = None
    is_evaluation: bool = False


def parse_task(row: Row) -> Task:
    return Task(find_prompt(row), find_rubric(row), find_reference(row))


def get_transformers_step(trainer_state: Any, model: Any) -> Step:
    """`global_step` counts finished steps, so training rollouts belong to the next one."""
    if model.training:
        return Step(trainer_state.global_step + 1)
    return Step(trainer_state.global_step, is_evaluation=True)
