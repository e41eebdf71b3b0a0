"""Runs verifiers' environment as a prime-rl worker does, and prints each episode's reward."""

import asyncio
import tomllib
from pathlib import Path

from prime_rl.env.worker import run_task
from prime_rl.orchestrator.dispatcher import check_task_key
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.cli.run import RunnerConfig
from verifiers.v1.utils.loaders import load_environment


async def main():
    config = RunnerConfig(**tomllib.loads(Path("eval.toml").read_text()))
    env = load_environment(config.env)
    context = ModelContext(client=config.client, model=config.model, sampling=config.sampling)
    async with env.serving():
        for task in env.taskset.select(config.select):
            head = await run_task(env, task, context)
            check_task_key(head, task)
            print("reward", head.traces[0].reward, flush=True)


asyncio.run(main())
