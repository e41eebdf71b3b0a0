"""The judge's noise in score units, and the spread within groups that it must be read against."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rubricd.batch.evaluation.intervals import Estimate, Mean


@dataclass(frozen=True)
class ScoreNoise:
    # The standard deviation of the judgments of one response, pooled over responses.
    deviation: Estimate
    # The same over one judgment of each response to a prompt, so it includes the noise. None if no
    # prompt has two responses.
    spread: float | None

    def to_dict(self) -> dict[str, Any]:
        return {**self.deviation.to_dict(), "spread": self.spread}


class ScoreNoiseAccumulator:
    def __init__(self) -> None:
        self._noise_variance, self._group_variance = Mean(), Mean()

    def add_group(self, sample_scores: Iterable[Sequence[float]]) -> None:
        """`sample_scores` has the scores of each response's samples, for one prompt."""
        repeated = [scores for scores in sample_scores if len(scores) > 1]
        self._noise_variance.add(sum(map(_compute_variance, repeated)), len(repeated))
        if degrees := max(len(repeated) - 1, 0):
            variances = [_compute_variance(scores) for scores in zip(*repeated, strict=False)]
            self._group_variance.add(degrees * sum(variances) / len(variances), degrees)

    def compute_result(self) -> ScoreNoise | None:
        noise, groups = self._noise_variance, self._group_variance
        if not noise.count:
            return None
        low, high = noise.compute_positive_interval()
        deviation = Estimate(math.sqrt(noise.value), (math.sqrt(low), math.sqrt(high)), noise.count)
        return ScoreNoise(deviation, math.sqrt(groups.value) if groups.count else None)


def _compute_variance(values: Sequence[float]) -> float:
    offsets = [value - values[0] for value in values]  # equal values give exactly 0
    mean = sum(offsets) / len(offsets)
    return sum((offset - mean) ** 2 for offset in offsets) / (len(offsets) - 1)
