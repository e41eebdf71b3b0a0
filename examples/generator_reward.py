"""A TRL reward function for training a rubric generator, as ReVeR's was trained.

A rubric earns 1 if it is well formed, both responses get a valid judgment under it, and the
preferred one scores strictly higher. Otherwise it earns 0. See docs/recipes.md.
"""

from rubricd.client import RewardClient
from rubricd.client.reward.config import RewardConfig
from rubricd.client.reward.event_loop import gather_or_cancel, run_sync
from rubricd.rubrics.errors import ModelOutputError
from rubricd.rubrics.items import format_labelled_item
from rubricd.rubrics.parse_rubric import parse_rubric
from rubricd.rubrics.rows import extract_completion_answer


class GeneratorReward:
    """Rows have `instruction`, `chosen` and `rejected`. `thinking` is about the generator."""

    def __init__(self, address=None, thinking=None, **settings):
        self.generator_config = RewardConfig.pop_from_arguments({"thinking": thinking})
        self.generator_config.require_thinking()
        self.client = RewardClient(address, thinking=False, on_failure="stop", **settings)

    def __call__(self, completions, instruction, chosen, rejected, **_):
        rows = zip(completions, instruction, chosen, rejected, strict=True)
        return run_sync(gather_or_cancel(self.score_rubric(*row) for row in rows))

    async def score_rubric(self, completion, instruction, chosen, rejected):
        answer = extract_completion_answer(completion, self.generator_config.thinking)
        try:
            rubric = parse_rubric(answer or "")
        except ModelOutputError:
            return 0.0
        row = {"prompt": instruction, "rubrics": [format_labelled_item(item) for item in rubric]}
        chosen_reward, rejected_reward = await self.client.score_async(row, [chosen, rejected])
        is_valid = chosen_reward.result.status == rejected_reward.result.status == "ok"
        return float(is_valid and chosen_reward.score > rejected_reward.score)
