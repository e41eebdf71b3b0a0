"""The reward function for ms-swift, registered as `rubricd`. See docs/trainers/ms-swift.md."""

import inspect
from collections.abc import Sequence
from typing import Any

from swift.rewards import ORM, orms  # type: ignore[import-not-found]

from rubricd.client.reward.batches import score_batch
from rubricd.client.reward.hook_checks import require_attributes
from rubricd.client.reward.metrics import average_metrics
from rubricd.client.reward.reward_client import RewardClient
from rubricd.client.reward.tasks import Step, get_transformers_step
from rubricd.client.reward.tokenizer_text import EMPTY_THINKING, Answer, replace_media
from rubricd.rubrics.errors import InvalidError
from rubricd.rubrics.rows import Row

_MEDIA_COLUMNS = ("images", "videos", "audios")


class RubricReward(ORM):  # type: ignore[misc]
    """ms-swift passes only `args`. Bind settings with `functools.partial`, or use variables."""

    def __init__(self, args: Any = None, **settings: Any) -> None:
        super().__init__(args)
        self._client = RewardClient(**settings)
        self._client.config.require_thinking()
        self._client.config.reject_mask("ms-swift counts a missing reward as 0")

    def __call__(self, completions: Sequence[Any], **arguments: Any) -> list[float | None]:
        state, step = arguments.get("trainer_state"), Step()
        if trainer := _find_trainer(state):
            require_attributes(trainer, "_metrics")
            [model, *_] = getattr(trainer, "unwrapped_models", None) or [trainer.model]  # Megatron
            step = get_transformers_step(state, model)
        arguments["completions"] = list(completions)
        batch = score_batch(self._client, arguments, _build_row, self._extract_answer, step)
        if trainer:
            metrics = average_metrics(reward.metrics for reward in batch.rewards.values())
            for name, value in metrics.items():
                trainer._metrics["eval" if step.is_evaluation else "train"][name].append(value)
        return batch.scores

    def _extract_answer(self, row: Row) -> Answer | None:
        for column in _MEDIA_COLUMNS:
            if row.get(column) and column not in (row.get("rollout_infos") or {}):
                raise InvalidError(column, "is part of the prompt, and the judges read only text")
        messages = [dict(replace_media(message)) for message in row["completions"]]
        if not self._client.config.thinking:  # ms-swift prepends the template's empty block
            for message in messages:
                if message["role"] == "assistant" and message["content"]:
                    message["content"] = EMPTY_THINKING.sub("", message["content"])
        return self._client.extract_answer(messages)


orms["rubricd"] = RubricReward


def _build_row(columns: Row) -> Row:
    """Splits `messages` before the policy's first turn, since an environment may reply as user."""
    row = dict(columns)
    messages = row.pop("messages")
    turn_count = (row.get("rollout_infos") or {}).get("num_turns") or 1
    assistant_indexes = [i for i, turn in enumerate(messages) if turn["role"] == "assistant"]
    start = assistant_indexes[-turn_count:][0]
    return row | {"prompt": messages[:start], "completions": messages[start:]}


def _find_trainer(trainer_state: Any) -> Any:
    """The caller that owns `trainer_state`, or None. Only it knows whether this is evaluation."""
    frame = inspect.currentframe()
    while frame and trainer_state is not None:
        if getattr(owner := frame.f_locals.get("self"), "state", None) is trainer_state:
            return owner
        frame = frame.f_back
    return None
