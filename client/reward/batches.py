"""Scores a batch that a trainer passes as one list for each column, as TRL and ms-swift do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rubricd.client.reward.errors import abort_on_invalid
from rubricd.client.reward.event_loop import gather_or_cancel, run_sync
from rubricd.client.reward.reward_client import Reward, RewardClient
from rubricd.client.reward.tasks import Step, Task, parse_task
from rubricd.client.reward.tokenizer_text import Answer
from rubricd.rubrics.rows import Row


@dataclass(frozen=True)
class BatchRewards:
    # None for a masked rollout, and for a row that neither rubricd nor the fallback scores.
    scores: list[float | None]
    # By row index, for the rows that rubricd scores.
    rewards: dict[int, Reward]
    # The indexes of consecutive rows that have the same task.
    groups: list[list[int]]


@abort_on_invalid()
def score_batch(
    client: RewardClient,
    arguments: dict[str, Any],
    build_row: Callable[[Row], Row],
    extract_answer: Callable[[Row], Answer | None],
    step: Step,
) -> BatchRewards:
    """`arguments` are the reward function's, with `completions`. The fallback gets them too."""
    row_count = len(arguments["completions"])
    columns = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, list) and len(value) == row_count
    }
    tasks: list[Task] = []
    groups: list[list[int]] = []
    answers = {}
    for index in range(row_count):
        row = build_row({name: column[index] for name, column in columns.items()})
        if client.matches_row_filter(row):
            if (task := parse_task(row)) not in tasks[-1:]:
                tasks.append(task)
                groups.append([])
            groups[-1].append(index)
            answers[index] = extract_answer(row)
    group_rewards = run_sync(
        gather_or_cancel(
            client.score_answers(task, [answers[index] for index in group], step)
            for task, group in zip(tasks, groups, strict=True)
        )
    )
    rewards = dict(zip(answers, (r for group in group_rewards for r in group), strict=True))
    scores = {i: None if reward.is_masked else reward.score for i, reward in rewards.items()}
    fallback_indexes = [index for index in range(row_count) if index not in rewards]
    if fallback_indexes and client.config.fallback:
        fallback_columns = {
            name: [column[index] for index in fallback_indexes] for name, column in columns.items()
        }
        fallback_scores = run_sync(client.call_fallback(**arguments | fallback_columns))
        scores |= zip(fallback_indexes, fallback_scores, strict=True)
    return BatchRewards([scores.get(index) for index in range(row_count)], rewards, groups)
