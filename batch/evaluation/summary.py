"""Compute all metrics of a finished run."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from rubricd.batch.evaluation.agreement import (
    AgreementAccumulator,
    SelfDisagreement,
    SelfDisagreementAccumulator,
)
from rubricd.batch.evaluation.benchmark import BenchmarkResult
from rubricd.batch.evaluation.intervals import Estimate
from rubricd.batch.evaluation.preference import PreferenceAccumulator
from rubricd.batch.evaluation.rewardbench import RewardBenchAccumulator
from rubricd.batch.evaluation.rm_bench import RMBenchAccumulator
from rubricd.batch.evaluation.scores import ScoreAccumulator
from rubricd.batch.progress import RunTotals
from rubricd.batch.runner import Run
from rubricd.errors import InputError
from rubricd.rubrics.results import Usage, to_plain_data

JSON_FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Summary:
    # Selects the metric of `overall` and `subsets`: preference accuracy, or else the mean score.
    has_preferences: bool
    # False if every record is invalid or a draw. Only the counts of `overall` then have a meaning.
    has_metric: bool
    overall: Estimate
    subsets: dict[str, Estimate]
    tags: dict[str, Estimate]
    benchmark: BenchmarkResult | None
    agreement: Estimate | None
    self_disagreement: SelfDisagreement | None
    record_count: int
    draw_count: int
    # The number of records in the file, if --limit selected some.
    sampled_from: int | None
    totals: RunTotals
    error_counts: dict[str, int]
    judges: list[str]
    judging_usage: Usage
    # None if the run generated no rubric.
    generation_usage: Usage | None
    elapsed_seconds: float

    def to_dict(self) -> dict[str, Any]:
        """The object that `rubricd eval --json` prints."""
        overall = self.overall.to_dict()
        if not self.has_metric:
            overall |= {"value": None, "interval": None}
        if self.has_preferences:
            overall["draws"] = self.draw_count
        disagreement = self.self_disagreement
        return {
            "format": JSON_FORMAT_VERSION,
            "accuracy" if self.has_preferences else "score": overall.pop("value"),
            **overall,
            "subsets": {name: estimate.to_dict() for name, estimate in self.subsets.items()},
            "tags": {name: estimate.to_dict() for name, estimate in self.tags.items()},
            "benchmark": self.benchmark.to_dict() if self.benchmark else None,
            "agreement": self.agreement.to_dict() if self.agreement else None,
            "self_disagreement": disagreement.to_dict() if disagreement else None,
            "records": self.record_count,
            "sampled_from": self.sampled_from,
            "statuses": dict(self.totals.statuses),
            "errors": self.error_counts,
            "forced_verdicts": self.totals.forced_count,
            "truncated_answers": self.totals.truncated_count,
            "judges": self.judges,
            "usage": {
                "judging": to_plain_data(self.judging_usage),
                "rubrics": to_plain_data(self.generation_usage) or {},
            },
            "seconds": self.elapsed_seconds,
        }


def summarize_run(run: Run) -> Summary:
    preferences, scores = PreferenceAccumulator(), ScoreAccumulator()
    reward_bench, rm_bench = RewardBenchAccumulator(), RMBenchAccumulator()
    agreement, disagreement = AgreementAccumulator(), SelfDisagreementAccumulator()
    judging_usage: Counter[str] = Counter()
    error_counts: Counter[str] = Counter()
    judges: set[str] = set()
    record_count = unlabelled_count = 0
    has_metric = False
    for example, results in run.read_results():
        record_count += 1
        if not example.is_draw:
            has_metric |= any(result.status != "invalid" for result in results)
            if not example.preferred and not any(result.error for result in results):
                unlabelled_count += 1
        for accumulator in (preferences, scores, reward_bench, rm_bench, agreement, disagreement):
            accumulator.add_record(example, results)
        for result in results:
            judging_usage.update(to_plain_data(result.usage))
            if result.error:
                error_counts[f"{result.status}: {result.error.code}"] += 1
            else:
                judges.add(f"{result.model} ({result.judge})")
    if not record_count:
        raise InputError(f"{run.dataset.source.name} has no records to evaluate")
    has_preferences = preferences.has_preferences
    if has_preferences and unlabelled_count:
        error_counts["records with no preference"] = unlabelled_count
    generation_usage: Counter[str] = Counter()
    for usage in run.checkpoint.read_generation_usage():
        generation_usage.update(to_plain_data(usage))

    metric = preferences if has_preferences else scores
    benchmark = None
    if has_metric and has_preferences:
        benchmark = reward_bench.compute_result() or rm_bench.compute_result()
    return Summary(
        has_preferences=has_preferences,
        has_metric=has_metric,
        overall=metric.estimate_overall(),
        subsets=metric.estimate_by_subset() if has_metric else {},
        tags=scores.estimate_by_tag() if has_metric and not has_preferences else {},
        benchmark=benchmark,
        agreement=agreement.compute_result() if judges or has_metric else None,
        self_disagreement=disagreement.compute_result(),
        record_count=record_count,
        draw_count=preferences.draw_count,
        sampled_from=run.dataset.sampled_from,
        totals=run.totals,
        error_counts=dict(error_counts.most_common()),
        judges=sorted(judges),
        judging_usage=Usage(**judging_usage),
        generation_usage=Usage(**generation_usage) if generation_usage else None,
        elapsed_seconds=run.checkpoint.get_elapsed_seconds(),
    )
