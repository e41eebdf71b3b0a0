"""Compare the mean, the spread and the order of the scores.

Every figure is for a single judgment, so files with different numbers of samples are comparable.
"""

from dataclasses import dataclass

import numpy as np

from rubricd.batch.comparison.equivalence import (
    Check,
    Floats,
    Statistic,
    divide_or_zero,
    estimate_statistic,
    select_worst_check,
    sum_by_group,
)
from rubricd.batch.comparison.pairing import Pairing, Side

# In units of the spread within groups.
SCORE_MARGIN = 0.2
# In units of Kendall's tau.
ORDER_MARGIN = 0.15
# The least tau that is attributed to unmeasured noise. Unrelated scores have 0.
MIN_ASSUMED_TAU = 0.2
# Keeps the margin above zero when all responses of each group tie.
MIN_SPREAD = 0.01
# A response is compared with at most this many later ones in its group, so that time is linear.
_MAX_PAIR_DISTANCE = 15
# Scores closer than this differ by rounding only.
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class ScoreComparison:
    means: tuple[float, float]
    spreads: tuple[float, float]
    spread: float
    # B minus A, in score units.
    difference: Statistic
    checks: list[Check]


@dataclass(frozen=True)
class OrderComparison:
    # Kendall's tau within groups: between the files, and between the samples of each.
    agreement: Statistic
    self_agreements: tuple[float | None, float | None]
    # All disagreement counts in `total`. `excess` is None without repeated samples.
    total: Check
    excess: Check | None
    assumed: Check


def compare_scores(pairing: Pairing) -> ScoreComparison:
    sizes = _sum_responses(pairing, np.ones(len(pairing.keys)))
    degrees = sizes - 1
    squares_a, squares_b = (_sum_squares(pairing, side, sizes) for side in (pairing.a, pairing.b))
    differences = _sum_responses(pairing, pairing.b.scores.mean(1) - pairing.a.scores.mean(1))

    def compute_deviation(squares: Floats, degrees: Floats) -> Floats:
        return np.sqrt(divide_or_zero(np.maximum(squares, 0), degrees))

    def compute_spread(a: Floats, b: Floats, degrees: Floats) -> Floats:
        return np.maximum(compute_deviation((a + b) / 2, degrees), MIN_SPREAD)

    def compute_mean_shift(a: Floats, b: Floats, degrees: Floats, *totals: Floats) -> Floats:
        return divide_or_zero(*totals) / compute_spread(a, b, degrees)

    def compute_spread_shift(a: Floats, b: Floats, degrees: Floats) -> Floats:
        shift = compute_deviation(b, degrees) - compute_deviation(a, degrees)
        return shift / compute_spread(a, b, degrees)

    totals, trial_count = (squares_a, squares_b, degrees), len(pairing.keys)
    mean_shift = estimate_statistic(
        compute_mean_shift, *totals, differences, sizes, trial_count=trial_count
    )
    spread_shift = estimate_statistic(compute_spread_shift, *totals, trial_count=trial_count)
    return ScoreComparison(
        means=(float(pairing.a.scores.mean()), float(pairing.b.scores.mean())),
        spreads=(
            estimate_statistic(compute_deviation, squares_a, degrees).value,
            estimate_statistic(compute_deviation, squares_b, degrees).value,
        ),
        spread=estimate_statistic(compute_spread, *totals).value,
        difference=estimate_statistic(divide_or_zero, differences, sizes),
        checks=[
            Check("mean", mean_shift, SCORE_MARGIN),
            Check("spread", spread_shift, SCORE_MARGIN),
        ],
    )


def compare_order(pairing: Pairing) -> OrderComparison | None:
    """Returns None if no two responses of a group differ in either file."""
    sides, groups, group_count = (pairing.a, pairing.b), pairing.groups, pairing.group_count
    # By group: sums over pairs of responses, of the product of the signs of two judgments.
    cross_products = np.zeros(group_count)
    self_products, untied_counts = np.zeros((2, 2, group_count))
    for distance in range(1, _MAX_PAIR_DISTANCE + 1):
        firsts = np.flatnonzero(groups[:-distance] == groups[distance:])
        mean_signs = []
        for side_index, side in enumerate(sides):
            gaps = side.scores[firsts + distance] - side.scores[firsts]
            signs = np.sign(gaps) * (np.abs(gaps) > _TIE_TOLERANCE)
            mean_signs.append(signs.mean(1))
            untied = np.abs(signs).mean(1)
            untied_counts[side_index] += sum_by_group(groups[firsts], untied, group_count)
            if (count := side.sample_count) > 1:
                products = (count * mean_signs[-1] ** 2 - untied) / (count - 1)
                self_products[side_index] += sum_by_group(groups[firsts], products, group_count)
        cross_products += sum_by_group(groups[firsts], mean_signs[0] * mean_signs[1], group_count)
    if not untied_counts.any():
        return None

    # Groups that tie in both files agree, so they count towards the minimum number of groups.
    degrees = np.bincount(groups) - 1.0
    untied_mean, trial_count = untied_counts.mean(0), len(pairing.keys)

    def compute_tau(products: Floats, untied: Floats, _: Floats) -> Floats:
        return 1 - divide_or_zero(untied - products, untied)

    def compute_discord(*totals: Floats) -> Floats:
        return 1 - compute_tau(*totals)

    def compute_excess(products: Floats, untied: Floats, *cross_totals: Floats) -> Floats:
        return compute_tau(products, untied, cross_totals[-1]) - compute_tau(*cross_totals)

    def compute_inferred_excess(products: Floats, untied: Floats, *cross_totals: Floats) -> Floats:
        # The excess of a noisier B understates its loss. If B has A's signal, then A's own tau is
        # tau(A, B)^2 / tau(B, B), and the loss against that is this multiple of the excess.
        own_tau = np.maximum(compute_tau(products, untied, cross_totals[-1]), MIN_ASSUMED_TAU**2)
        factor = np.maximum(compute_tau(*cross_totals) / own_tau, 1)
        return factor * compute_excess(products, untied, *cross_totals)

    totals = cross_products, untied_mean, degrees
    is_a_sampled = pairing.a.sample_count > 1
    self_agreements: list[float | None] = [None, None]
    excess_checks = []
    for side_index, side in enumerate(sides):
        if side.sample_count > 1:
            own = self_products[side_index], untied_counts[side_index]
            self_agreements[side_index] = estimate_statistic(compute_tau, *own, degrees).value
            function = compute_excess if is_a_sampled else compute_inferred_excess
            excess = estimate_statistic(function, *own, *totals, trial_count=trial_count)
            excess_checks.append(Check("order", excess, ORDER_MARGIN, "measured"))
    discord = estimate_statistic(compute_discord, *totals, trial_count=trial_count)
    assumed = Check("order", discord, 1 - MIN_ASSUMED_TAU, "assumed", null_limit=1)
    # A B that scores at random agrees with A as well as with itself, so its excess is 0.
    if excess_checks and not is_a_sampled and assumed.outcome != "equivalent":
        excess_checks.append(assumed)
    return OrderComparison(
        agreement=estimate_statistic(compute_tau, *totals),
        self_agreements=(self_agreements[0], self_agreements[1]),
        total=Check("order", discord, ORDER_MARGIN),
        excess=select_worst_check(excess_checks) if excess_checks else None,
        assumed=assumed,
    )


def _sum_responses(pairing: Pairing, values: Floats) -> Floats:
    return sum_by_group(pairing.groups, values, pairing.group_count)


def _sum_squares(pairing: Pairing, side: Side, sizes: Floats) -> Floats:
    """For each group, the squared deviations from its mean, averaged over the samples."""
    squares = np.zeros(pairing.group_count)
    for scores in side.scores.T:
        deviations = scores - (_sum_responses(pairing, scores) / sizes)[pairing.groups]
        squares += _sum_responses(pairing, deviations**2)
    return squares / side.sample_count
