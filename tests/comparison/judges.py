"""Seeded simulated judges, whose verdicts go through the service's own scoring.

A response has a true verdict on each item, and a judge reports it with noise:

uniform     `benchmarks/ranking.py`'s judge. Each hard rule has a pass rate from 30% to 95%, every
            verdict flips with probability 5%, and a principle is missed by +- 10.
borderline  A verdict is a threshold on the item's difficulty, the response's quality and noise, so
            flips concentrate on borderline responses. Part of the noise is shared by the items of
            one judgment. 82% of the hard rules are met, and two judgments differ on 9.4%.
precise     The same with a tenth of the noise, as from batching at temperature 0.
principles  Only principles, with the noise that the ReVeR paper's accuracies imply: 0.9 times the
            true deviation within a group.
points      Ten points items with the noise of `precise`, under the `huatuo` protocol.
"""

import json
from typing import NamedTuple

import numpy as np

from rubricd.batch.comparison.result_file import (
    Criterion,
    Judge,
    JudgedResponse,
    ResponseKey,
    ResultFile,
)
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.items import KINDS, validate_rubric
from rubricd.rubrics.results import convert_result
from rubricd.rubrics.scoring import ResultBuilder

NOISE_DEVIATIONS = {"borderline": 0.55, "precise": 0.055, "points": 0.055, "principles": 0.9}
JUDGES = ("uniform", *NOISE_DEVIATIONS)


class Run(NamedTuple):
    """Each array is by group, response, sample and item."""

    rules: np.ndarray
    principles: np.ndarray
    protocol: str

    @property
    def kinds(self):
        rule_kind = "points" if self.protocol == "huatuo" else "hard_rule"
        return [rule_kind] * self.rules.shape[-1] + ["principle"] * self.principles.shape[-1]

    @property
    def scores(self):
        if self.protocol == "huatuo":
            return self.rules.mean(-1)
        return self.rules.sum(-1) + self.principles.mean(-1) / 101


class Simulation:
    """One input, which `judge_input` scores with new noise on each call."""

    def __init__(self, judge, seed, group_count=75, group_size=8):
        self.judge = judge
        self.rng = rng = np.random.default_rng(seed)
        rule_count = {"principles": 0, "points": 10}.get(judge, 3)
        by_item, by_response = (group_count, 1, 1, rule_count), (group_count, group_size, 1, 1)
        by_cell = (group_count, group_size, 1, rule_count)
        self.quality = rng.normal(size=by_response)
        if judge == "uniform":
            self.latent = rng.uniform(0.3, 0.95, by_item) - rng.random(by_cell)
        else:
            ease = rng.normal(0.5 if judge == "points" else 1.6, 1.3, by_item)
            self.latent = ease + 0.6 * self.quality + 0.8 * rng.normal(size=by_cell)
        self.prompt_level = rng.normal(65, 8, (group_count, 1, 1, 1))

    def judge_input(self, samples=1, flip_rate=0.0):
        """`flip_rate` of the hard rules and points items are flipped after the noise."""
        rng, (group_count, group_size, _, rule_count) = self.rng, self.latent.shape
        shape = (group_count, group_size, samples)
        if self.judge == "uniform":
            rules = (self.latent > 0) ^ (rng.random((*shape, rule_count)) < 0.05)
            principles = 70 + 15 * self.quality + rng.normal(0, 10, (*shape, 2))
        else:
            deviation, shared = NOISE_DEVIATIONS[self.judge], rng.normal(size=(*shape, 1))
            own = rng.normal(size=(*shape, rule_count))
            rules = self.latent + deviation * (0.6 * shared + 0.8 * own) > 0
            noise = deviation * (0.9 * shared + 0.62 * rng.normal(size=(*shape, 2)))
            principles = self.prompt_level + 10 * (self.quality + noise)
        rules = rules ^ (rng.random(rules.shape) < flip_rate)
        if self.judge == "points":
            return Run(rules, principles[..., :0], "huatuo")
        return Run(rules, principles.clip(0, 100).round(), "rever")

    def shift_scores(self, run, spread_count):
        """Lowers the mean by that many spreads, through the principles or else the points items."""
        shift = spread_count * np.sqrt(run.scores.var(axis=1, ddof=1).mean())
        if run.protocol == "rever":
            return run._replace(principles=(run.principles - 101 * shift).clip(0, 100).round())
        is_lost = self.rng.random(run.rules.shape) < shift / run.rules.mean()
        return run._replace(rules=run.rules & ~is_lost)


def build_result_file(run, name="simulated"):
    """What reading `build_lines(run)` gives, at a small fraction of the cost."""
    file = ResultFile(name, judges={Judge(run.protocol, "judge", "", "")})
    verdicts = np.concatenate([run.rules, run.principles >= 50], axis=-1)
    for group, group_scores in enumerate(run.scores.tolist()):
        key = str(group)
        file.rubrics[key] = tuple(
            map(Criterion, run.kinds, _list_criteria(run, group), strict=True)
        )
        for index, scores in enumerate(group_scores):
            response = JudgedResponse("ok", 0, key, tuple(scores), verdicts[group, index].tobytes())
            file.responses[ResponseKey(f"q{group}", index, 0)] = response
    return file


def build_lines(run, model="judge"):
    """The lines that `rubricd score` would write."""
    lines, identity = [], queue.Model(protocol=run.protocol, name=model)
    item_scores = np.concatenate([run.rules, run.principles], axis=-1).astype(int).tolist()
    for group, responses in enumerate(item_scores):
        items = [
            api.RubricItem(criterion=text, kind=KINDS[kind], points=1 if kind == "points" else None)
            for kind, text in zip(run.kinds, _list_criteria(run, group), strict=True)
        ]
        builder = ResultBuilder(validate_rubric(items))
        for index, samples in enumerate(responses):
            outcomes = [
                queue.Outcome(
                    status=api.STATUS_OK,
                    scores=scores,
                    explanations=[f"The simulated judge gave {score:g}." for score in scores],
                    model=identity,
                )
                for scores in samples
            ]
            result = convert_result(builder.build_result(index, outcomes), f"q{group}", index)
            lines.append(result.to_dict())
    return lines


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def _list_criteria(run, group):
    return [f"Item {number} of prompt {group}." for number in range(1, len(run.kinds) + 1)]
