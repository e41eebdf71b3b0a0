"""Means with 95% confidence intervals.

The unit is always the record: its responses and items share a prompt and a rubric, so treating
them as independent would make an interval too narrow.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Z_95 = 1.959964


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]
    sample_size: int
    # A breakdown of `sample_size`, such as the number of failures, by JSON key.
    counts: dict[str, int] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        interval = list(self.interval)
        return {"value": self.value, "interval": interval, "n": self.sample_size, **self.counts}


class Stratum(NamedTuple):
    """One term of a weighted mean of proportions."""

    weight: float
    value: float
    record_count: int


class Mean:
    """A ratio of two sums over records, such as items agreed on over items labelled."""

    def __init__(self) -> None:
        self.record_count = 0
        self.count = 0
        self.total = 0.0
        self._total_squares = self._cross_products = self._count_squares = 0.0

    def add(self, total: float, count: int = 1) -> None:
        """Adds one record, which has `count` values that sum to `total`."""
        if count:
            self.record_count += 1
            self.count += count
            self.total += total
            self._total_squares += total * total
            self._cross_products += total * count
            self._count_squares += count * count

    @property
    def value(self) -> float:
        return self.total / self.count

    def to_stratum(self, weight: float = 1.0) -> Stratum:
        return Stratum(weight, self.value, self.record_count)

    def estimate_proportion(self) -> Estimate:
        """For boolean values. The interval is Wilson's, at the effective sample size."""
        value, variance = self.value, self._compute_variance()
        size = min(value * (1 - value) / variance, self.count) if variance else self.record_count
        return Estimate(value, compute_wilson_interval(value, size), self.count)

    def estimate_clipped_mean(self) -> Estimate:
        """For scores. As in HealthBench, only their mean is clipped to [0, 1]."""
        value = self.value
        if half_width := self._compute_half_width():
            interval = _clip_to_unit(value - half_width), _clip_to_unit(value + half_width)
        else:  # a few equal scores do not imply that the population has no variance
            interval = compute_wilson_interval(value, self.record_count)
        return Estimate(_clip_to_unit(value), interval, self.count)

    def compute_positive_interval(self) -> tuple[float, float]:
        """For variances. It is never narrower than for `count` squares of normal values."""
        half_width = max(self._compute_half_width(), Z_95 * self.value * math.sqrt(2 / self.count))
        return max(self.value - half_width, 0.0), self.value + half_width

    def _compute_half_width(self) -> float:
        """Of Student's t interval. 0 if the records give no estimate of the variance."""
        if not (degrees := self.record_count - 1):
            return 0.0
        # Student's t at 97.5%, to within 2%.
        t_quantile = Z_95 + 2.4 / degrees + 3 / degrees**2 + 5.3 / degrees**4
        return t_quantile * math.sqrt(self._compute_variance() * self.record_count / degrees)

    def _compute_variance(self) -> float:
        value = self.value
        residual_squares = (
            self._total_squares
            - 2 * value * self._cross_products
            + value * value * self._count_squares
        )
        if residual_squares <= 1e-9 * self._total_squares:  # rounding error
            return 0.0
        return residual_squares / self.count**2


def compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    proportion, correction = _clip_to_unit(proportion), Z_95 * Z_95 / sample_size
    center = proportion + correction / 2
    half_width = math.sqrt(correction * (proportion * (1 - proportion) + correction / 4))
    low, high = (center - half_width) / (1 + correction), (center + half_width) / (1 + correction)
    # The bounds are exact at 0 and 1, despite rounding.
    return _clip_to_unit(min(low, proportion)), _clip_to_unit(max(high, proportion))


def estimate_weighted_mean(strata: Iterable[Stratum]) -> Estimate:
    """The interval is Wilson's, at Kish's effective sample size."""
    strata = list(strata)
    total_weight = sum(stratum.weight for stratum in strata)
    value = sum(stratum.weight * stratum.value for stratum in strata) / total_weight
    size = total_weight**2 / sum(stratum.weight**2 / stratum.record_count for stratum in strata)
    low, high = compute_wilson_interval(value, size)
    return Estimate(value, (low, max(high, value)), sum(stratum.record_count for stratum in strata))


def _clip_to_unit(value: float) -> float:
    return min(max(value, 0.0), 1.0)
