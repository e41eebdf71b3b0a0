"""A single-turn SkyRL environment. See docs/trainers/reward-client.md."""

import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput

from rubricd.client import RewardClient

# SkyRL has no mask. The other settings come from RUBRICD_* variables.
client = RewardClient(on_failure="stop")


class RubricEnv(BaseTextEnv):
    def __init__(self, env_config=None, extras=None):
        super().__init__()
        self.row, self.metrics = dict(extras or {}), {}

    def init(self, prompt):
        self.row["prompt"] = list(prompt)
        return prompt, {}

    def step(self, action):
        [reward] = client.score(self.row, [action])
        self.metrics = reward.metrics
        return BaseTextEnvStepOutput(observations=[], reward=reward.score, done=True, metadata={})

    def get_metrics(self):
        return self.metrics


skyrl_gym.register("rubricd", entry_point=RubricEnv)
