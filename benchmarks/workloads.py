"""Benchmark workloads: generated text, or the prompts and responses of a file."""

import contextlib
import math
import random
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rubricd.batch.dataset.config import DatasetConfig
from rubricd.batch.dataset.dataset import Dataset
from rubricd.rubrics import records
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.thinking import extract_answer
from rubricd.rubrics.transcripts import format_instruction

Record = dict[str, Any]
# A prompt and its responses.
Group = tuple[str, list[str]]

_rng = random.Random(0)
_WORDS = ["".join(_rng.choices(string.ascii_lowercase, k=1 + n % 8)) for n in range(2000)]


class Workload(NamedTuple):
    name: str
    judge: str
    prompts: int
    responses: int
    # The median lengths of generated text, in characters.
    prompt_length: int
    response_length: int
    prefetched: bool = True

    @property
    def size(self) -> int:
        return self.prompts * self.responses

    def __str__(self) -> str:
        return f"{self.name}, {self.prompts} x {self.responses}"

    def resize(self, factor: float) -> Workload:
        return self._replace(prompts=max(round(self.prompts * factor), 1))


GRPO = Workload("ReVeR step", "rever", 40, 6, 600, 1500)
ONEPO = Workload("OnePO step", "huatuo", 128, 8, 800, 3000)
BEST_OF_16 = Workload("Best of 16", "rever", 1, 16, 600, 1500, prefetched=False)


def generate_text(rng: random.Random, length: float) -> str:
    words = rng.choices(_WORDS, k=int(length / 5) + 8)
    sentences = (" ".join(words[start : start + 14]) for start in range(0, len(words), 14))
    return ". ".join(sentences)[: max(int(length), 2) - 1] + "."


def generate_typed_rubric(rng: random.Random) -> list[str]:
    """Return a rubric with 4.9 items on average, 56% of them hard rules."""
    count = 3 + sum(rng.random() < 0.38 for _ in range(5))
    labels = ("Hard Rule" if rng.random() < 0.56 else "Principle" for _ in range(count))
    return [f"The response {generate_text(rng, 110)} [{label}]" for label in labels]


def generate_points_rubric(rng: random.Random) -> list[Record]:
    points = [5, *rng.choices([-6, -3, 2, 4, 5, 8], k=rng.randint(4, 14))]
    return [{"criterion": generate_text(rng, 140), "points": value} for value in points]


def read_groups(path: Path) -> list[Group]:
    """Read a file that `rubricd score` accepts. Raise `StatusError` for an invalid record."""
    groups = []
    with contextlib.ExitStack() as stack:
        for example in Dataset(str(path), DatasetConfig(), stack, rereads=False):
            record = example.build_record()
            if isinstance(record, StatusError):
                raise record
            prompt = records.parse_messages(record["prompt"])
            texts = [records.require_text(response, "response") for response in record["responses"]]
            groups.append(
                (format_instruction(prompt), [extract_answer(text, None) for text in texts])
            )
    return groups


def make_batch(workload: Workload, seed: int, groups: Sequence[Group] = ()) -> list[Record]:
    """Return records with unique prompts and responses, so that deduplication has no effect."""
    batch_records = []
    for index in range(workload.prompts):
        rng = random.Random(f"{workload.name} {seed} {index}")
        if groups:
            prompt, responses = _select_group(groups, seed * workload.prompts + index, workload)
        else:
            prompt = _generate_lognormal_text(rng, workload.prompt_length)
            responses = [
                _generate_lognormal_text(rng, workload.response_length)
                for _ in range(workload.responses)
            ]
        record: Record = {
            "prompt": f"({seed}.{index}) {prompt}",
            "responses": [f"({seed}.{index}.{i}) {text}" for i, text in enumerate(responses)],
        }
        if workload.judge == "huatuo":
            record["rubrics"] = generate_points_rubric(rng)
        batch_records.append(record)
    return batch_records


def add_rubrics(batch_records: list[Record]) -> list[Record]:
    """Add a typed rubric to each record that has none, so that no generator is needed."""
    return [
        {"rubrics": generate_typed_rubric(random.Random(record["prompt"])), **record}
        for record in batch_records
    ]


def _generate_lognormal_text(rng: random.Random, median: int) -> str:
    return generate_text(rng, rng.lognormvariate(math.log(median), 0.5))


def _select_group(groups: Sequence[Group], index: int, workload: Workload) -> Group:
    """Return group `index`, padded with responses of the following groups if it has too few."""
    responses: list[str] = []
    next_index = index
    while len(responses) < workload.responses:
        responses += groups[next_index % len(groups)][1]
        next_index += 1
    return groups[index % len(groups)][0], responses[: workload.responses]
