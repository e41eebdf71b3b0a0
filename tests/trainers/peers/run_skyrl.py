"""The SkyRL recipe, created and stepped as SkyRL's generator does."""

import json
import runpy
import sys
from pathlib import Path

import skyrl_gym

from rubricd.client import TrainingAbortError

job, rewards = json.load(sys.stdin), []
runpy.run_path(job["recipe"])
for completion in job["completions"]:
    env = skyrl_gym.make("rubricd", env_config={}, extras=job["columns"] | {"max_turns": 1})
    env.init(job["prompt"])
    try:
        rewards.append(env.step(completion)["reward"])
    except TrainingAbortError as error:
        rewards.append(str(error))
Path("report.json").write_text(json.dumps(rewards))
