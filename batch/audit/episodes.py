"""Find the range of steps in which a figure is too high, and the step at which its rise began.

Every figure is a ratio: the sum of the observations' values over the sum of their weights. An
observation is usually a group, because the rollouts of one prompt are not independent.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]

# In standard errors. It is high because every range of steps is a candidate.
MIN_Z_SCORE = 4.0
# The onset is searched among these offsets from the step at which the figure crosses its threshold.
ONSET_OFFSETS = range(-40, 12)
RAMP_WIDTHS = (1, 3, 6, 12, 24)
FIT_RADIUS = 200
# How much a rise must reduce a straight line's squared residuals, in units of their variance.
MIN_ONSET_GAIN = 6.0


class Series(NamedTuple):
    """Sums over the observations of each step that has any, in the order of the steps."""

    counts: Array
    values: Array
    weights: Array
    value_squares: Array
    products: Array
    weight_squares: Array

    def estimate_ratio(self, start: int, end: int) -> tuple[float, float]:
        """Returns the figure of the steps `start` to `end - 1`, and its standard error."""
        ratio, variance = _estimate_ratios(np.array([column[start:end].sum() for column in self]))
        return float(ratio), float(np.sqrt(variance))


class Episode(NamedTuple):
    """Indexes of a `Series` that rises at `onset`, and is high from `start` to `end - 1`."""

    onset: int
    start: int
    end: int


def find_high_episode(
    series: Series, threshold: float, normal_level: float, min_z_score: float = MIN_Z_SCORE
) -> Episode | None:
    """Returns the range with the largest total excess over `threshold`.

    Returns None unless its figure is `min_z_score` standard errors above `normal_level`.
    """
    excess = np.concatenate([[0], np.cumsum(series.values - threshold * series.weights)])
    end = int(np.argmax(excess - np.minimum.accumulate(excess)))
    if not end:
        return None
    start = int(np.argmin(excess[:end]))
    ratio, error = series.estimate_ratio(start, end)
    # A range that is extreme by chance also has a low variance, so the whole run's is a floor.
    weight_share = series.weights[start:end].sum() / series.weights.sum()
    error = max(error, series.estimate_ratio(0, len(series.counts))[1] / np.sqrt(weight_share))
    if ratio - normal_level < min_z_score * error:
        return None
    if end < len(series.counts):  # it has ended only if the later steps are clearly lower
        later_ratio, later_error = series.estimate_ratio(end, len(series.counts))
        if ratio - later_ratio < 3 * later_error or later_ratio + later_error > threshold:
            end = len(series.counts)
    return Episode(_estimate_onset(series, start, end), start, end)


def find_rising_episode(series: Series, min_rise: float) -> Episode | None:
    """Returns the steps after the best single split, if the figure rises there by `min_rise`."""
    if len(series.counts) < 2:
        return None
    sums = np.cumsum(series, axis=1)
    earlier, later = sums[:, :-1], sums[:, -1:] - sums[:, :-1]
    earlier_ratios, earlier_variances = _estimate_ratios(earlier)
    later_ratios, later_variances = _estimate_ratios(later)
    rises = later_ratios - earlier_ratios
    split = int(np.argmax(rises / np.sqrt(1 / earlier[2] + 1 / later[2])))
    error = np.sqrt(earlier_variances[split] + later_variances[split])
    if rises[split] < max(min_rise, MIN_Z_SCORE * error):
        return None
    start, end = split + 1, len(series.counts)
    return Episode(_estimate_onset(series, start, end), start, end)


def _estimate_ratios(sums: Array) -> tuple[Array, Array]:
    """Returns ratios and their variances. The first axis of `sums` has the fields of `Series`."""
    counts, values, weights, value_squares, products, weight_squares = sums
    ratios = values / weights
    residual_squares = value_squares - 2 * ratios * products + ratios**2 * weight_squares
    # One imaginary residual of 1 keeps a few identical observations from being certain.
    return ratios, (np.maximum(residual_squares, 0) + (weights / counts) ** 2) / weights**2


def _estimate_onset(series: Series, start: int, end: int) -> int:
    """Fits a trend, then a rise over a few steps, then a plateau, and returns where it rises.

    Returns `start` if one straight line fits as well, as it does for a slow drift.
    """
    indexes = np.arange(max(start - FIT_RADIUS, 0), min(start + FIT_RADIUS, end))
    onsets = [start + offset for offset in ONSET_OFFSETS if indexes[0] < start + offset < end]
    if not start or len(indexes) < 6:
        return start
    scales = np.sqrt(series.weights[indexes])
    targets = series.values[indexes] / scales

    def fit_columns(*columns: NDArray[np.number]) -> tuple[float, float]:
        design = np.column_stack([np.ones(len(indexes)), *columns]) * scales[:, None]
        coefficients = np.linalg.lstsq(design, targets)[0]
        return float(np.sum((targets - design @ coefficients) ** 2)), float(coefficients[-1])

    fits = []
    for onset in onsets:
        trend = np.minimum(indexes - onset + 1, 0)
        for width in RAMP_WIDTHS:
            squares, rise = fit_columns(trend, np.clip((indexes - onset + 1) / width, 0, 1))
            fits.append((squares if rise > 0 else np.inf, onset))
    all_squares = np.array([squares for squares, _ in fits])
    variance = max(all_squares.min() / (len(indexes) - 4), 1e-12)
    if not fit_columns(indexes)[0] - all_squares.min() > MIN_ONSET_GAIN * variance:
        return start
    # Noise lets several onsets fit almost equally well, so this takes their median by likelihood.
    masses = np.cumsum(np.exp((all_squares.min() - all_squares) / (2 * variance)))
    return fits[int(np.searchsorted(masses, masses[-1] / 2))][1]
