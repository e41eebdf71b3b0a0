"""The reward function for TRL's GRPO and RLOO trainers. See docs/trainers/trl.md."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from rubricd.client.reward.batches import score_batch
from rubricd.client.reward.errors import HookError, TrainingAbortError
from rubricd.client.reward.hook_checks import require_attributes
from rubricd.client.reward.metrics import has_zero_variance, log_zero_variance_groups
from rubricd.client.reward.reward_client import Reward, RewardClient
from rubricd.client.reward.tasks import Step, get_transformers_step
from rubricd.client.reward.tokenizer_text import Answer, decode_rollout, replace_media
from rubricd.rubrics.rows import Row


class RubricReward:
    """`GRPOTrainer(reward_funcs=[RubricReward("127.0.0.1:50051", thinking=True)])`"""

    def __init__(self, address: str | Sequence[str] | None = None, **settings: Any) -> None:
        self._client = RewardClient(address, **settings)
        self._client.config.require_thinking()

    def prefetch(self, dataset: Iterable[Row]) -> Future[int]:
        """Generate the data set's rubrics in the background. Only rank 0 sends requests."""
        rows = dataset if os.environ.get("RANK", "0") == "0" else []
        return self._client.prefetch(rows)

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **arguments: Any
    ) -> list[float | None]:
        arguments |= {"prompts": list(prompts), "completions": list(completions)}
        trainer = _get_trainer(arguments)
        self._check_mask(trainer)
        batch = score_batch(
            self._client,
            arguments,
            lambda columns: {**columns, "prompt": columns["prompts"]},
            lambda row: self._extract_answer(row, trainer),
            get_transformers_step(arguments["trainer_state"], trainer.model) if trainer else Step(),
        )
        group_size = trainer.num_generations if trainer else 2
        _log_rewards(
            batch.rewards,
            [group for group in batch.groups if len(group) >= group_size],
            len(completions),
            arguments.get("log_metric"),
            arguments.get("log_extra"),
        )
        return batch.scores

    def _check_mask(self, trainer: Any) -> None:
        has_other_rewards = trainer and len(trainer.reward_funcs) > 1
        if has_other_rewards and self._client.config.on_failure == "mask":
            raise TrainingAbortError(
                "with on_failure='mask', rubricd must be the only reward function: with several, "
                "TRL counts a masked reward as 0. Add the rewards up in one function."
            )

    def _extract_answer(self, row: Row, trainer: Any) -> Answer | None:
        completion, thinking = row["completions"], self._client.config.thinking
        messages = [] if isinstance(completion, str) else list(map(replace_media, completion))
        if not trainer:
            return self._client.extract_answer(messages or completion)
        # TRL's own text is incomplete: it lacks thinking tags that are special tokens, and its
        # parser keeps only the last piece of content between thinking blocks and tool calls.
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        turn_count = sum(message["role"] == "assistant" for message in messages) or 1
        return decode_rollout(tokenizer, row["completion_ids"], turn_count, thinking)


def rubric_reward(*args: Any, **arguments: Any) -> list[float | None]:
    """For TRL's command line, which passes no settings: they come from the environment."""
    return _get_default_reward()(*args, **arguments)


_get_default_reward = functools.cache(RubricReward)


def _get_trainer(arguments: dict[str, Any]) -> Any:
    """The trainer whose method `log_metric` is. `AsyncGRPOTrainer` passes none."""
    if not {"log_metric", "trainer_state"} <= arguments.keys():
        return None
    require_attributes(arguments["log_metric"], "__self__")
    trainer = arguments["log_metric"].__self__
    require_attributes(trainer, "processing_class", "reward_funcs", "num_generations", "model")
    if "completion_ids" not in arguments:
        raise HookError("the reward function was called without completion_ids")
    return trainer


def _log_rewards(
    rewards: dict[int, Reward],
    complete_groups: list[list[int]],
    row_count: int,
    log_metric: Callable[[str, float], None] | None,
    log_extra: Callable[[str, list[Any]], None] | None,
) -> None:
    results = {i: reward.result for i, reward in rewards.items()}
    zero_variance_groups = [
        group for group in complete_groups if has_zero_variance([results[i].score for i in group])
    ]
    log_zero_variance_groups([str(results[group[0]].rubric_key) for group in zero_variance_groups])
    if log_metric:  # one value per rollout, so that TRL's mean over ranks weights them equally
        for reward in rewards.values():
            for name, value in reward.metrics.items():
                log_metric(name, value)
    if log_extra:
        log_extra(
            "rubric_key", [getattr(results.get(i), "rubric_key", None) for i in range(row_count)]
        )
        log_extra(
            "rubric_status", [getattr(results.get(i), "status", None) for i in range(row_count)]
        )
