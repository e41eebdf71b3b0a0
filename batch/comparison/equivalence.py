"""One equivalence test: an estimate with a cluster-robust interval, against a margin.

Two one-sided tests at 5% are the same as a 90% interval inside the margin. The responses to one
prompt are not independent, so standard errors come from a jackknife that omits one group at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

type Floats = NDArray[np.float64]
type Indexes = NDArray[np.intp]
type Outcome = Literal["equivalent", "different", "cannot_tell"]

# With fewer groups, a jackknife's standard error is itself unreliable.
MIN_GROUP_COUNT = 20
# Standard errors between a true value and the margin at which 19 tests in 20 pass.
_PLANNING_QUANTILE = 1.645 + 1.96
# An event that occurs in none of n trials has a probability below 3 / n, with 95% confidence.
_ZERO_EVENT_BOUND = 3


@dataclass(frozen=True)
class Statistic:
    value: float
    standard_error: float
    group_count: int
    # The least half-width of its interval, since a few equal values do not imply zero variance.
    resolution: float

    def compute_half_width(self, quantile: float = 0.95) -> float:
        t_quantile = float(stdtrit(max(self.group_count - 1, 1), quantile))
        return max(t_quantile * self.standard_error, self.resolution)

    @cached_property
    def interval(self) -> tuple[float, float]:
        half_width = self.compute_half_width()
        return self.value - half_width, self.value + half_width

    def to_dict(self) -> dict[str, Any]:
        return {"value": self.value, "interval": list(self.interval)}


def estimate_statistic(
    function: Callable[..., Floats], *group_totals: Floats, trial_count: float = math.inf
) -> Statistic:
    """Applies `function` to the sum of each array in `group_totals`, which has one value per group.

    The last array is a weight, and groups where it is 0 do not count. `trial_count` is the number
    of responses behind the statistic, which limits its resolution.
    """
    group_count = int(np.count_nonzero(group_totals[-1]))
    value = function(*(totals.sum(keepdims=True) for totals in group_totals))[0]
    replicates = function(*(totals.sum() - totals for totals in group_totals))
    standard_error = math.sqrt((len(replicates) - 1) * replicates.var())
    return Statistic(float(value), standard_error, group_count, _ZERO_EVENT_BOUND / trial_count)


def divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    quotient: Floats = np.zeros_like(numerator, dtype=float)
    np.divide(numerator, denominator, out=quotient, where=np.abs(denominator) > 1e-12)
    return quotient


def sum_by_group(groups: Indexes, values: NDArray[Any], group_count: int) -> Floats:
    return np.bincount(groups, values, group_count).astype(float)


@dataclass(frozen=True)
class Check:
    name: Literal["mean", "spread", "order", "verdicts", "unscorable"]
    statistic: Statistic
    margin: float
    # How the judge's noise enters. none: all disagreement counts. measured: that of repeated
    # samples is subtracted. assumed: disagreement that favours neither file is taken to be noise.
    noise: Literal["none", "measured", "assumed"] = "none"
    # The largest magnitude that two runs of one judge can have in expectation.
    null_limit: float = 0.0

    @cached_property
    def outcome(self) -> Outcome:
        """`different` needs an estimate beyond the margin that chance explains 1 time in 1,000."""
        statistic, magnitude = self.statistic, abs(self.statistic.value)
        if statistic.group_count < MIN_GROUP_COUNT:
            return "cannot_tell"
        if magnitude + statistic.compute_half_width() < self.margin:
            return "equivalent"
        is_significant = magnitude - statistic.compute_half_width(0.9995) > self.null_limit
        return "different" if magnitude > self.margin and is_significant else "cannot_tell"

    def estimate_size_factor(self) -> float:
        """By how much the input must grow for a decision. Infinite if more rows cannot give one.

        It plans for the least difference that the interval allows, or for the estimate where
        even two runs of one judge disagree.
        """
        if self.outcome != "cannot_tell":
            return 1.0
        statistic, magnitude = self.statistic, abs(self.statistic.value)
        least_magnitude = max(magnitude - statistic.compute_half_width(), 0)
        if self.null_limit and statistic.group_count >= MIN_GROUP_COUNT:
            if magnitude >= self.margin:
                return math.inf
            least_magnitude = magnitude
        gap = max(self.margin - least_magnitude, self.margin / 4)
        return max(
            (_PLANNING_QUANTILE * statistic.standard_error / gap) ** 2,
            1.25 * statistic.resolution / gap,
            MIN_GROUP_COUNT / max(statistic.group_count, 1),
            1.25,
        )

    def to_dict(self) -> dict[str, Any]:
        fields = {"margin": self.margin, "noise": self.noise, "outcome": self.outcome}
        return self.statistic.to_dict() | fields


def select_worst_check(checks: list[Check]) -> Check:
    def rank_check(check: Check) -> tuple[bool, bool, float]:
        outcome = check.outcome
        return outcome == "different", outcome == "cannot_tell", abs(check.statistic.value)

    return max(checks, key=rank_check)
