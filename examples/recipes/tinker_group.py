"""A single-turn group builder for the Tinker cookbook. See docs/trainers/reward-client.md."""

from collections.abc import Callable
from dataclasses import dataclass

from tinker_cookbook.rl.types import Env, EnvGroupBuilder
from tinker_cookbook.tokenizer_utils import get_tokenizer

from rubricd.client import RewardClient

# A group's rewards cannot omit a rollout. The other settings come from RUBRICD_* variables.
client = RewardClient(on_failure="stop")


@dataclass(frozen=True)
class RubricGroupBuilder(EnvGroupBuilder):
    """`make_env` returns an environment that presents `row`'s prompt, and gives no step reward."""

    row: dict
    make_env: Callable[[], Env]
    group_size: int
    model_name: str
    step: int | None = None

    async def make_envs(self):
        return [self.make_env() for _ in range(self.group_size)]

    async def compute_group_rewards(self, trajectory_group, env_group):
        tokenizer = get_tokenizer(self.model_name)
        actions = [trajectory.transitions[-1].ac for trajectory in trajectory_group]
        completions = [tokenizer.decode(action.tokens) for action in actions]
        rewards = await client.score_async(self.row, completions, step=self.step)
        return [(reward.score, reward.metrics) for reward in rewards]
