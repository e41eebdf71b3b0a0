"""Compare the verdicts on hard rules and points items.

Suppose that B is A's judge with a share f of its verdicts flipped at random. There are three
estimates of f:

total     The share of verdicts on which the files differ. It includes the noise, so it is an upper
          bound.
excess    If two samples of A differ with probability d, then A and B differ with probability
          d + f (1 - 2d). This needs repeated samples in one file, and it also detects a judge that
          differs systematically.
assumed   Random flips shrink the covariance of B's verdicts with any predictor by 1 - 2f, and leave
          A's unchanged. The predictor is the consensus of the group's other responses on the item.
          It is symmetric in A and B, so two runs of one judge give 0 however noisy the judge is. So
          do two judges that differ but are equally predictable. It does not apply if an item's
          verdicts flip in one direction throughout a group, which noise does not cause.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from rubricd.batch.comparison.equivalence import (
    Check,
    Floats,
    Indexes,
    Statistic,
    divide_or_zero,
    estimate_statistic,
    select_worst_check,
    sum_by_group,
)
from rubricd.batch.comparison.pairing import Pairing, Side
from rubricd.rubrics.items import KINDS

# As a share of all verdicts.
VERDICT_MARGIN = 0.04
MAX_LISTED_CRITERIA = 100
# Standard deviations from which flips count as systematic.
_SYSTEMATIC_THRESHOLD = 3


@dataclass(frozen=True)
class FlipRates:
    """The verdicts on one criterion, or on all of one kind, as shares of `verdict_count`."""

    kind: str
    criterion: str | None
    verdict_count: int
    only_a_met: float
    only_b_met: float
    # How often two samples of each file differ. None without repeated samples.
    noise: tuple[float | None, float | None]

    @property
    def flipped(self) -> float:
        return self.only_a_met + self.only_b_met

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            **({} if self.criterion is None else {"criterion": self.criterion}),
            "n": self.verdict_count,
            "flipped": self.flipped,
            "only_a_met": self.only_a_met,
            "only_b_met": self.only_b_met,
            "noise_a": self.noise[0],
            "noise_b": self.noise[1],
        }


@dataclass(frozen=True)
class VerdictChecks:
    total: Check
    excess: Check | None
    # None if the flips are not random, or if no verdict can be predicted.
    assumed: Check | None


def compare_verdicts(pairing: Pairing) -> VerdictChecks | None:
    """Returns None if every item is a principle, whose score is not a binary verdict."""
    is_binary = np.array([criterion.kind != "principle" for criterion in pairing.criteria])
    cells = np.flatnonzero(is_binary[pairing.cell_criteria])
    if not len(cells):
        return None
    a, b = pairing.a.met_shares[cells], pairing.b.met_shares[cells]
    responses = pairing.cell_responses[cells]
    groups = pairing.groups[responses]
    trial_count = min(len(pairing.keys), len(cells))

    def sum_cells(values: Floats) -> Floats:
        return sum_by_group(groups, values, pairing.group_count)

    def estimate_ratio(numerators: Floats, denominators: Floats) -> Statistic:
        return estimate_statistic(
            # A denominator that chance has made small must widen the interval, not zero the ratio.
            lambda numerator, denominator, _: numerator / np.maximum(denominator, 1e-3),
            sum_cells(numerators),
            sum_cells(denominators),
            sum_cells(np.ones(len(cells))),
            trial_count=trial_count,
        )

    flips = a * (1 - b) + b * (1 - a)
    excess_checks = [
        Check("verdicts", estimate_ratio(flips - noise, 1 - 2 * noise), VERDICT_MARGIN, "measured")
        for side in (pairing.a, pairing.b)
        if side.sample_count > 1
        for noise in [_compute_noise(side)[cells]]
    ]
    items = pairing.cell_items[cells]
    predictor = _compute_predictor(a + b - 1, flips, items)
    asymmetry = estimate_ratio((a - b) * predictor, (a + b - 1) * predictor)
    total = Check("verdicts", estimate_ratio(flips, np.ones(len(cells))), VERDICT_MARGIN)
    assumed = Check("verdicts", asymmetry, VERDICT_MARGIN, "assumed")
    is_systematic = _are_changes_systematic(b - a, responses, items)
    is_applicable = assumed.outcome == "different" or (np.any(predictor) and not is_systematic)
    return VerdictChecks(
        total,
        select_worst_check(excess_checks) if excess_checks else None,
        assumed if is_applicable else None,
    )


def count_flips(pairing: Pairing) -> tuple[list[FlipRates], list[FlipRates]]:
    """Returns the rates of each kind, and of the criteria with the most flips beyond the noise."""
    a, b = pairing.a.met_shares, pairing.b.met_shares
    cell_values = np.ones(len(a)), a * (1 - b), b * (1 - a)
    noise_values = (_compute_noise(side) for side in (pairing.a, pairing.b))
    totals = np.array(
        [
            sum_by_group(pairing.cell_criteria, values, len(pairing.criteria))
            for values in (*cell_values, *noise_values)
        ]
    )
    has_noise = pairing.a.sample_count > 1, pairing.b.sample_count > 1

    def build_rates(column: Floats, kind: str, criterion: str | None = None) -> FlipRates:
        only_a, only_b, noise_a, noise_b = (column[1:] / column[0]).tolist()
        noise = noise_a if has_noise[0] else None, noise_b if has_noise[1] else None
        return FlipRates(kind, criterion, int(column[0]), only_a, only_b, noise)

    kinds = np.array([criterion.kind for criterion in pairing.criteria])
    kind_totals = {kind: totals[:, kinds == kind].sum(1) for kind in KINDS}
    excess_flips = totals[1] + totals[2] - (totals[3] + totals[4]) / max(sum(has_noise), 1)
    listed = np.argsort(-excess_flips, kind="stable")[:MAX_LISTED_CRITERIA]
    return (
        [build_rates(column, kind) for kind, column in kind_totals.items() if column[0]],
        [
            build_rates(totals[:, i], *pairing.criteria[i])
            for i in listed.tolist()
            if excess_flips[i] > 1e-9
        ],
    )


def _compute_noise(side: Side) -> Floats:
    """For each cell, the share of pairs of samples that differ. 0 with one sample."""
    count = side.sample_count
    return 2 * side.met_shares * (1 - side.met_shares) * count / max(count - 1, 1)


def _are_changes_systematic(changes: Floats, responses: Indexes, items: Indexes) -> bool:
    """Whether different responses change in the same direction on the same items.

    The statistic is the sum of the dot products of all pairs of responses' changes. In a rerun,
    swapping A and B for any response is equally likely, which gives its mean, 0, and its variance.
    """
    matrix = csr_array((changes, (responses, items)))
    matrix.eliminate_zeros()
    squared_norms = np.bincount(responses, changes**2)
    total = np.sum(np.bincount(items, changes) ** 2) - squared_norms.sum()
    variance = 2 * (np.sum((matrix.T @ matrix).data ** 2) - np.sum(squared_norms**2))
    return bool(total > _SYSTEMATIC_THRESHOLD * math.sqrt(max(variance, 1)))


def _compute_predictor(signs: Floats, flips: Floats, items: Indexes) -> Floats:
    """`signs` is 1 where both files find a cell met, -1 where neither does, and otherwise 0."""
    # The mean of all cells counts as one more response, for groups that have no others.
    overall = signs.mean()
    consensus = (np.bincount(items, signs)[items] - signs + overall) / np.bincount(items)[items]
    # Inverse-variance weights: noise is usually rarest where the group is unanimous.
    strength = consensus**2 - np.mean(consensus**2)
    slope = divide_or_zero(np.array([strength @ flips]), np.array([strength @ strength]))
    variance = np.maximum(flips.mean() + slope * strength, flips.mean() / 4 + 1e-9)
    predictor: Floats = consensus * variance.min() / variance
    return predictor
