"""Preference accuracy: how often the preferred responses score highest."""

from collections import Counter, defaultdict
from typing import NamedTuple

from rubricd.batch.dataset.examples import Example
from rubricd.batch.evaluation.intervals import Estimate, compute_wilson_interval
from rubricd.rubrics.results import Result

# The outcomes that accuracy is computed over. `DRAW` is excluded from it.
OUTCOMES = ("correct", "wrong", "tie", "failed")
DRAW = "draw"
# Equal means of samples can differ by floating-point error.
_MARGIN_DIGITS = 9


class PreferenceScores(NamedTuple):
    chosen: list[float]
    rejected: list[float]

    @property
    def margin(self) -> float:
        return compute_margin(min(self.chosen), max(self.rejected))


def compute_margin(score: float, other_score: float) -> float:
    return round(score - other_score, _MARGIN_DIGITS)


def split_scores(example: Example, results: list[Result]) -> PreferenceScores | None:
    """Returns None unless `example` has a preference and every response has a score."""
    if not example.preferred:
        return None
    scores = PreferenceScores([], [])
    for result in results:
        if result.score is None:
            return None
        group = scores.chosen if result.index in example.preferred else scores.rejected
        group.append(result.score)
    return scores


def classify_outcome(example: Example, results: list[Result]) -> str:
    """Returns one of `OUTCOMES`, or `DRAW` if the label prefers neither response."""
    if example.is_draw:
        return DRAW
    if not (scores := split_scores(example, results)):
        return "failed"
    if scores.margin == 0:
        return "tie"
    return "correct" if scores.margin > 0 else "wrong"


class PreferenceAccumulator:
    def __init__(self) -> None:
        self.has_preferences = False
        self.draw_count = 0
        self._outcomes_by_subset: defaultdict[str | None, Counter[str]] = defaultdict(Counter)

    def add_record(self, example: Example, results: list[Result]) -> None:
        self.has_preferences |= example.compares or example.is_draw
        if (outcome := classify_outcome(example, results)) == DRAW:
            self.draw_count += 1
        else:
            self._outcomes_by_subset[example.subset][outcome] += 1

    def estimate_overall(self) -> Estimate:
        return _estimate_accuracy(sum(self._outcomes_by_subset.values(), Counter()))

    def estimate_by_subset(self) -> dict[str, Estimate]:
        if not any(self._outcomes_by_subset):
            return {}
        outcomes = {name or "(none)": counts for name, counts in self._outcomes_by_subset.items()}
        return {name: _estimate_accuracy(outcomes[name]) for name in sorted(outcomes)}


def _estimate_accuracy(outcomes: Counter[str]) -> Estimate:
    counts = {name: outcomes[name] for name in OUTCOMES}
    if not (total := outcomes.total()):
        return Estimate(0.0, (0.0, 1.0), 0, counts)
    accuracy = outcomes["correct"] / total
    return Estimate(accuracy, compute_wilson_interval(accuracy, total), total, counts)
