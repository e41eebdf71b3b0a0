"""Adaptive re-judging against fixed numbers of judgments: the real policy, a simulated judge.

Run it alone with `python -m benchmarks.ranking`.

A response's true score is what the judge would give it without noise. A judge's steady bias is
left out, since no number of judgments removes it. There are three judges:

Gaussian  The ReVeR paper's preference accuracy is 68.1% with one judgment and 73.5% with five.
          If quality and score are jointly normal with correlation c, accuracy is
          1/2 + asin(c)/pi, and the mean of k judgments has c^2 = ceiling / (1 + noise/k), where
          noise is a judgment's variance over that of the true scores. The two figures fix both
          unknowns: the noise has 0.90 times the true scores' standard deviation. (The ceiling
          scales every method's gain alike.) We set that deviation to 0.1, which matters only
          against the margin of a pair.
Flips     Three hard rules and two principles, near the paper's average rubric. Each prompt gives
          each rule a pass rate from 30% to 95%. A response's principles are worth 70 +- 15. The
          judge flips each rule 5% of the time, and misses each principle by +- 10. All of these
          are our assumptions.
Equal     The same judge, on responses that are all equally good. Every pair is spurious.

Best of 16: a method's gain is the true score of its pick minus the group's mean, summed over all
groups. Both methods see the same judgments, as far as both ask for them. The share of five-each's
gain comes with its 95% interval, and the target is met only if all of that is at least 99%.

Pairs of 8: the paper judges each response twice and keeps the best and the worst if they are more
than 0.05 apart. A pair is true if its true scores are that far apart, in that order, and otherwise
wrong or spurious. So that returning no pairs fails, we also require 90% as many true pairs.

The policy's constants were tuned on seeds below 100. The figures come from `SEED`.
"""

import math
import random
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.table import Row, render_table
from rubricd.rubrics.ranking import PAIR_MARGIN, AdaptiveRanker, Choice, select_by_mean

SEED = 1000


class Response(NamedTuple):
    true_score: float
    judge: Callable[[], float]


ResponseSampler = Callable[[random.Random, int], list[Response]]


def calibrate_noise(with_one: float = 0.681, with_five: float = 0.735) -> float:
    """Return the ratio of judgment noise to true-score deviation, from two accuracies."""
    r2_one, r2_five = (
        math.sin(math.pi * (accuracy - 0.5)) ** 2 for accuracy in (with_one, with_five)
    )
    return math.sqrt((r2_five - r2_one) / (r2_one - r2_five / 5))


def sample_gaussian_responses(rng: random.Random, count: int) -> list[Response]:
    score_stddev = 0.1
    noise = score_stddev * calibrate_noise()

    def make_response(true_score: float) -> Response:
        return Response(true_score, lambda: rng.gauss(true_score, noise))

    return [make_response(rng.gauss(0.5, score_stddev)) for _ in range(count)]


def sample_flip_responses(rng: random.Random, count: int) -> list[Response]:
    rates = [rng.uniform(0.3, 0.95) for _ in range(3)]

    def make_response() -> Response:
        rules = [rng.random() < rate for rate in rates]
        quality = _clamp_percent(rng.gauss(70, 15))

        def judge() -> float:
            met = sum(rule != (rng.random() < 0.05) for rule in rules)
            principles = _clamp_percent(rng.gauss(quality, 10)) + _clamp_percent(
                rng.gauss(quality, 10)
            )
            return _normalize_score(met, principles / 2)

        return Response(_normalize_score(sum(rules), quality), judge)

    return [make_response() for _ in range(count)]


def sample_equal_responses(rng: random.Random, count: int) -> list[Response]:
    return sample_flip_responses(rng, 1) * count


def _clamp_percent(value: float) -> float:
    return 0 if value < 0 else 100 if value > 100 else value


def _normalize_score(rules_met: int, principle: float) -> float:
    return (rules_met + principle / 101) / (3 + 100 / 101)


class Trial(NamedTuple):
    """One group of responses, ranked both ways."""

    truth: list[float]
    fixed: Choice
    adaptive: Choice
    # The cost of the adaptive ranking.
    judgments: int
    rounds: int


def run_trials(
    sampler: ResponseSampler, count: int, samples: int, pairs: bool, groups: int, seed: int
) -> Iterator[Trial]:
    rng = random.Random(seed)
    for _ in range(groups):
        responses = sampler(rng, count)
        sampled_scores = {
            i: [response.judge() for _ in range(samples)] for i, response in enumerate(responses)
        }
        scores = {i: values[:1] for i, values in sampled_scores.items()}
        ranker, rounds = AdaptiveRanker(scores, pairs), 1
        for indexes in ranker.iterate_rounds():
            rounds += 1
            for i in indexes:
                number = len(scores[i])
                scores[i].append(
                    sampled_scores[i][number] if number < samples else responses[i].judge()
                )
        truth = [response.true_score for response in responses]
        judgment_count = sum(map(len, scores.values()))
        yield Trial(
            truth, select_by_mean(sampled_scores, pairs), ranker.choice, judgment_count, rounds
        )


def measure_best_of_n(
    name: str, sampler: ResponseSampler, groups: int, seed: int = SEED, count: int = 16
) -> Row:
    fixed_gains, adaptive_gains, judgments, rounds = [], [], 0, 0
    for trial in run_trials(sampler, count, 5, False, groups, seed):
        assert trial.fixed.best is not None and trial.adaptive.best is not None
        average = statistics.fmean(trial.truth)
        fixed_gains.append(trial.truth[trial.fixed.best] - average)
        adaptive_gains.append(trial.truth[trial.adaptive.best] - average)
        judgments += trial.judgments
        rounds += trial.rounds
    ratio = sum(adaptive_gains) / sum(fixed_gains)
    residuals = [
        adaptive - ratio * fixed
        for adaptive, fixed in zip(adaptive_gains, fixed_gains, strict=True)
    ]
    error = 1.96 * math.hypot(*residuals) / sum(fixed_gains)
    per_response = judgments / groups / count
    return Row(
        f"Judgments to pick the best of {count}, against five each: {name}",
        "2x fewer (aim: 2.5x) with 99% of the true gain",
        f"{5 / per_response:.2f}x fewer ({per_response:.2f} each, "
        f"in {rounds / groups:.1f} rounds) with {ratio:.1%} ± {error:.1%} of the gain",
        met=5 / per_response >= 2 and ratio - error >= 0.99,
        simulated=True,
    )


def measure_pairs(
    name: str, sampler: ResponseSampler, groups: int, seed: int = SEED, count: int = 8
) -> Row:
    fixed_gaps: list[float] = []
    adaptive_gaps: list[float] = []
    judgments = 0
    for trial in run_trials(sampler, count, 2, True, groups, seed):
        for gaps, pair in ((fixed_gaps, trial.fixed.pair), (adaptive_gaps, trial.adaptive.pair)):
            if pair:
                gaps.append(trial.truth[pair.chosen] - trial.truth[pair.rejected])
        judgments += trial.judgments
    fixed_true, adaptive_true = (
        sum(gap > PAIR_MARGIN for gap in gaps) for gaps in (fixed_gaps, adaptive_gaps)
    )
    fixed_false, adaptive_false = len(fixed_gaps) - fixed_true, len(adaptive_gaps) - adaptive_true
    cost = judgments / groups / count / 2
    return Row(
        f"Wrong or spurious pairs from {count} responses, against the paper's recipe: {name}",
        "half as many, for at most 1.5x the judgments",
        f"{adaptive_false / max(fixed_false, 1):.2f}x as many "
        f"({adaptive_false / groups:.1%} of prompts against {fixed_false / groups:.1%}) "
        f"for {cost:.2f}x the judgments; "
        f"true pairs {adaptive_true / groups:.1%} against {fixed_true / groups:.1%}",
        met=2 * adaptive_false <= fixed_false and cost <= 1.5 and adaptive_true >= 0.9 * fixed_true,
        simulated=True,
    )


def measure(quick: bool = False) -> list[Row]:
    """A quick run has a tenth of the groups, which may be too few to resolve the 99%."""
    group_count = 500 if quick else 5000
    return [
        measure_best_of_n("Gaussian noise", sample_gaussian_responses, 10 * group_count),
        measure_best_of_n("5% of hard rules flipped", sample_flip_responses, 3 * group_count),
        measure_pairs("Gaussian noise", sample_gaussian_responses, 3 * group_count),
        measure_pairs("5% of hard rules flipped", sample_flip_responses, 3 * group_count),
        measure_pairs("equally good responses", sample_equal_responses, group_count),
    ]


if __name__ == "__main__":
    print(render_table(measure()))
