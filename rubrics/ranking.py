"""Selects the best response or a preference pair, and decides which responses to judge again.

A judgment is modelled as a response's true score plus noise. The noise variance is estimated from
repeated judgments, which gives a normal posterior for each true score. A response is judged again
while its expected improvement over the current leader exceeds a threshold. Every round considers
all responses, so one that was skipped can become a candidate again.

The posteriors only allocate judgments. The selection uses plain means, which the caller can check.
"""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from rubricd.rubrics.results import Pair

# A pair's normalized scores must differ by more than this, as in the ReVeR paper.
PAIR_MARGIN = 0.05

# Samples per candidate in each round after the first, for each goal.
BEST_ROUND_SAMPLES = (1, 2, 2)
PAIR_ROUND_SAMPLES = (1,)
# The maximum mean number of samples per response, over those rounds and the first.
MAX_MEAN_SAMPLES = 4
# New samples for each response of a pair, per round. The second round runs only if the gap exceeds
# PAIR_MARGIN by less than CONFIRM_STANDARD_ERRORS.
CONFIRM_ROUND_SAMPLES = (3, 3)
CONFIRM_STANDARD_ERRORS = 1.0

# The expected improvement that justifies a sample, in standard deviations of the first samples.
MIN_EXPECTED_IMPROVEMENT = 0.05
# A smaller group gives a poor variance estimate, so the threshold is lowered in proportion.
SMALL_GROUP_SIZE = 12
# The prior for the noise, as a fraction of the first samples' variance, and that prior's weight
# in repeated samples.
PRIOR_NOISE_FRACTION = 0.4
PRIOR_WEIGHT = 4
# The minimum fraction of that variance that is attributed to true differences.
MIN_SIGNAL_FRACTION = 0.3

# The normalized scores of each distinct response whose judgments are all valid, by index.
Scores = dict[int, list[float]]


class Choice(NamedTuple):
    best: int | None = None
    pair: Pair | None = None


def select_by_mean(scores: Scores, pairs: bool) -> Choice:
    """Selects by the mean of the existing `scores`. A tie goes to the lowest index."""
    if not scores:
        return Choice()
    means = {index: _round_score(fmean(scores[index])) for index in sorted(scores)}
    best, worst = max(means, key=means.__getitem__), min(means, key=means.__getitem__)
    return Choice(best, _build_pair(best, worst, scores) if pairs else None)


class AdaptiveRanker:
    """Adaptive re-judging of responses that have been judged once.

    For each list that `iterate_rounds` yields, judge one sample per occurrence of an index, and
    append the results to `scores`, or remove a response that is unscorable. After the last round,
    read `choice`.
    """

    def __init__(self, scores: Scores, pairs: bool) -> None:
        self.choice = Choice()
        self._scores = scores
        self._pairs = pairs
        first_scores = [values[0] for values in scores.values()]
        self._prior_mean = fmean(first_scores) if first_scores else 0.0
        self._variance = (
            _sum_squared_deviations(first_scores) / (len(first_scores) - 1)
            if len(first_scores) > 1
            else 0.0
        )

    def iterate_rounds(self) -> Iterator[list[int]]:
        yield from self._iterate_selection_rounds()
        self.choice = select_by_mean(self._scores, self._pairs)
        if self.choice.pair:
            yield from self._iterate_confirmation_rounds(
                self.choice.pair.chosen, self.choice.pair.rejected
            )

    def _iterate_selection_rounds(self) -> Iterator[list[int]]:
        remaining_samples = (MAX_MEAN_SAMPLES - 1) * len(self._scores)
        for sample_count in PAIR_ROUND_SAMPLES if self._pairs else BEST_ROUND_SAMPLES:
            candidates = self._select_candidates()[: remaining_samples // sample_count]
            if len(candidates) < 2:
                return
            remaining_samples -= sample_count * len(candidates)
            yield candidates * sample_count

    def _iterate_confirmation_rounds(self, chosen: int, rejected: int) -> Iterator[list[int]]:
        """Re-estimates the gap from new samples only, because selection biases the earlier ones."""
        previous_counts = {index: len(self._scores[index]) for index in (chosen, rejected)}
        for sample_count in CONFIRM_ROUND_SAMPLES:
            yield [chosen, rejected] * sample_count
            new_scores = {
                index: self._scores.get(index, [])[count:]
                for index, count in previous_counts.items()
            }
            pair = _build_pair(chosen, rejected, new_scores)
            if not pair:
                self.choice = select_by_mean(self._scores, pairs=False)
                return
            self.choice = Choice(chosen, pair)
            standard_error = math.sqrt(
                self._estimate_noise_variance()
                * (1 / pair.chosen_samples + 1 / pair.rejected_samples)
            )
            if (
                pair.chosen_score - pair.rejected_score
                >= PAIR_MARGIN + CONFIRM_STANDARD_ERRORS * standard_error
            ):
                return

    def _select_candidates(self) -> list[int]:
        """Returns the responses to judge again, in descending order of expected improvement."""
        noise_variance = self._estimate_noise_variance()
        if not (noise_variance and self._scores):
            return []
        signal_variance = max(self._variance - noise_variance, MIN_SIGNAL_FRACTION * self._variance)
        posteriors = {}
        for index, values in self._scores.items():
            reliability = signal_variance / (signal_variance + noise_variance / len(values))
            posteriors[index] = (
                reliability * (fmean(values) - self._prior_mean),
                signal_variance * (1 - reliability),
            )
        threshold = (
            MIN_EXPECTED_IMPROVEMENT
            * math.sqrt(self._variance)
            * min(1, len(posteriors) / SMALL_GROUP_SIZE)
        )
        improvements: dict[int, float] = {}
        for select_extreme in (max, min) if self._pairs else (max,):
            leader = select_extreme(posteriors, key=posteriors.__getitem__)
            leader_mean, leader_variance = posteriors[leader]
            for index, (mean, variance) in posteriors.items():
                improvement = _compute_expected_improvement(
                    abs(leader_mean - mean), variance + leader_variance
                )
                if improvement > threshold and index != leader:
                    improvements.setdefault(index, improvement)
                    improvements[leader] = math.inf
        return sorted(improvements, key=improvements.__getitem__, reverse=True)

    def _estimate_noise_variance(self) -> float:
        """Returns the variance of one judgment: 0 if all scores tie or enough repeats agree."""
        repeated = [values for values in self._scores.values() if len(values) > 1]
        repeat_count = sum(len(values) - 1 for values in repeated)
        sum_of_squares = sum(map(_sum_squared_deviations, repeated))
        if not _round_score(self._variance) or (
            repeat_count >= PRIOR_WEIGHT and not _round_score(sum_of_squares)
        ):
            return 0.0
        return (sum_of_squares + PRIOR_WEIGHT * PRIOR_NOISE_FRACTION * self._variance) / (
            repeat_count + PRIOR_WEIGHT
        )


def _build_pair(chosen: int, rejected: int, scores: Scores) -> Pair | None:
    chosen_scores, rejected_scores = scores[chosen], scores[rejected]
    if (
        chosen_scores
        and rejected_scores
        and _round_score(fmean(chosen_scores) - fmean(rejected_scores)) > PAIR_MARGIN
    ):
        return Pair(
            chosen,
            rejected,
            fmean(chosen_scores),
            fmean(rejected_scores),
            len(chosen_scores),
            len(rejected_scores),
        )
    return None


def _compute_expected_improvement(gap: float, variance: float) -> float:
    """Returns E[max(x, 0)] for a normal x with mean `-gap` and the given `variance`."""
    standard_deviation = math.sqrt(variance)
    z = gap / standard_deviation
    density = math.exp(-z * z / 2) / math.sqrt(math.tau)
    return standard_deviation * (density - z * math.erfc(z / math.sqrt(2)) / 2)


def _sum_squared_deviations(values: list[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)


def _round_score(value: float) -> float:
    """Rounds off floating-point error, which makes 0.55 - 0.5 exceed 0.05."""
    return round(value, 12)
