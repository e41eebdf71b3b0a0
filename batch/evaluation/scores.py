"""Mean scores, overall and by tag, as HealthBench computes them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, override

from rubricd.batch.dataset.examples import Example
from rubricd.batch.evaluation.intervals import Estimate, Mean
from rubricd.rubrics.results import Result


@dataclass(frozen=True)
class MeanScore(Estimate):
    """A response without a score counts as 0."""

    # Set if some responses failed, but not all.
    without_failures: Estimate | None = None

    @override
    def to_dict(self) -> dict[str, Any]:
        without_failures = self.without_failures.to_dict() if self.without_failures else None
        return super().to_dict() | {"without_failures": without_failures}


class _ScoreGroup:
    def __init__(self) -> None:
        self._all_responses, self._scored_responses = Mean(), Mean()

    def add_scores(self, scores: list[float | None]) -> None:
        valid_scores = [score for score in scores if score is not None]
        self._all_responses.add(sum(valid_scores), len(scores))
        self._scored_responses.add(sum(valid_scores), len(valid_scores))

    def estimate_mean(self) -> MeanScore:
        failed_count = self._all_responses.count - self._scored_responses.count
        without_failures = None
        if failed_count and self._scored_responses.count:
            without_failures = self._scored_responses.estimate_clipped_mean()
        mean = self._all_responses.estimate_clipped_mean()
        counts = {"failed": failed_count}
        return MeanScore(mean.value, mean.interval, mean.sample_size, counts, without_failures)


class ScoreAccumulator:
    def __init__(self) -> None:
        self._overall = _ScoreGroup()
        self._subsets: defaultdict[str, _ScoreGroup] = defaultdict(_ScoreGroup)
        self._tags: defaultdict[str, _ScoreGroup] = defaultdict(_ScoreGroup)

    def add_record(self, example: Example, results: list[Result]) -> None:
        scores = [_get_score(result) for result in results]
        self._overall.add_scores(scores)
        if example.subset:
            self._subsets[example.subset].add_scores(scores)
        scores_by_tag = dict.fromkeys(example.tags, scores)
        for tag, item_points in _group_points_by_tag(example).items():
            if any(points > 0 for points in item_points.values()):
                scores_by_tag[tag] = [_compute_tag_score(result, item_points) for result in results]
        for tag, tag_scores in scores_by_tag.items():
            self._tags[tag].add_scores(tag_scores)

    def estimate_overall(self) -> Estimate:
        return self._overall.estimate_mean()

    def estimate_by_subset(self) -> dict[str, Estimate]:
        return {name: self._subsets[name].estimate_mean() for name in sorted(self._subsets)}

    def estimate_by_tag(self) -> dict[str, Estimate]:
        return {name: self._tags[name].estimate_mean() for name in sorted(self._tags)}


def _get_score(result: Result) -> float | None:
    """`raw_score` is a fraction of the positive points, so it is undefined without any."""
    has_positive_points = any((judgment.points or 0) > 0 for judgment in result.judgments)
    return result.raw_score if has_positive_points else result.normalized


def _group_points_by_tag(example: Example) -> dict[str, dict[int, float]]:
    """Returns, for each tag, the points of its items by their index in the rubric."""
    points_by_tag: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for index, tags in enumerate(example.item_tags):
        for tag in tags:
            assert example.rubric
            if isinstance(points := example.rubric[index].get("points"), int | float):
                points_by_tag[tag][index] = points
    return points_by_tag


def _compute_tag_score(result: Result, item_points: dict[int, float]) -> float | None:
    if result.status != "ok":
        return None
    earned = sum(points * result.judgments[index].score for index, points in item_points.items())
    return earned / sum(points for points in item_points.values() if points > 0)
