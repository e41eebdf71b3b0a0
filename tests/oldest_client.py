"""Runs on the client's oldest Python: `python oldest_client.py ADDRESS`.

It uses the installed client against the service at ADDRESS, and prints a JSON report.
"""

import asyncio
import importlib
import json
import pkgutil
import sys
from importlib.metadata import version

import rubricd
from rubricd.client.trl import RubricReward

RUBRIC = ["Quality. [Principle]"]
RESPONSES = ["Oldest client. [[scores 20]]", "Oldest client. [[scores 90]]"]
# Some plug-ins import their trainer, and the trainers' own suites cover those.
TRAINERS = {"nemo_gym", "openrlhf", "swift", "torch", "transfer_queue", "verifiers", "verl"}


def import_client_modules():
    for package in "rubricd.client", "rubricd.protos", "rubricd.rubrics":
        path = importlib.import_module(package).__path__
        for module in pkgutil.walk_packages(path, f"{package}."):
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if error.name not in TRAINERS:
                    raise


async def score_async(address):
    async with rubricd.AsyncClient(address) as client:
        return await client.score("Async.", RESPONSES, rubric=RUBRIC)


def main(address):
    import_client_modules()
    with rubricd.Client(address) as client:
        results = client.score("Sync.", RESPONSES, rubric=RUBRIC)
    reward = RubricReward(address, thinking=False)
    report = {
        "python": "{}.{}".format(*sys.version_info),
        "versions": {name: version(name) for name in ("grpcio", "protobuf")},
        "sync": [result.score for result in results],
        "async": [result.score for result in asyncio.run(score_async(address))],
        "trl": reward(prompts=["TRL."] * 2, completions=RESPONSES, rubric=[RUBRIC] * 2),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
