"""How often the judge's verdict on an item matches a label, or the verdict of another sample."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

from rubricd.batch.dataset.examples import Example
from rubricd.batch.evaluation.intervals import Estimate, Mean
from rubricd.batch.evaluation.noise import ScoreNoise, ScoreNoiseAccumulator
from rubricd.rubrics.results import Judgment, Result

# The confusion matrix's cells, by (verdict, label).
_CELL_NAMES = {
    (True, True): "both_met",
    (False, False): "both_not_met",
    (True, False): "only_judge_met",
    (False, True): "only_label_met",
}


def get_met_threshold(kind: str) -> float:
    """A principle counts as met from 50, and a mean of samples from 0.5."""
    return 50 if kind == "principle" else 0.5


def is_met(judgment: Judgment) -> bool:
    return judgment.score >= get_met_threshold(judgment.kind)


class AgreementAccumulator:
    def __init__(self) -> None:
        self._agreement = Mean()
        self._cells: Counter[str] = Counter()

    def add_record(self, example: Example, results: list[Result]) -> None:
        cells: Counter[str] = Counter()
        for labels, result in zip(example.labels or [], results, strict=False):
            for index, label in enumerate(labels):
                if label is None:
                    continue
                if result.status == "ok":
                    cells[_CELL_NAMES[is_met(result.judgments[index]), label]] += 1
                else:
                    cells["failed"] += 1
        self._agreement.add(cells["both_met"] + cells["both_not_met"], cells.total())
        self._cells += cells

    def compute_result(self) -> Estimate | None:
        if not self._agreement.count:
            return None
        counts = {name: self._cells[name] for name in (*_CELL_NAMES.values(), "failed")}
        return dataclasses.replace(self._agreement.estimate_proportion(), counts=counts)


@dataclass(frozen=True)
class SelfDisagreement:
    """How much the samples of one response differ."""

    # The probability that two samples differ on a given item, and on any item.
    items: Estimate
    responses: Estimate
    score: ScoreNoise
    normalized: ScoreNoise
    failed_sample_count: int

    def to_dict(self) -> dict[str, Any]:
        return {
            "items": self.items.to_dict(),
            "responses": self.responses.to_dict(),
            "score": self.score.to_dict(),
            "normalized": self.normalized.to_dict(),
            "failed_samples": self.failed_sample_count,
        }


class SelfDisagreementAccumulator:
    def __init__(self) -> None:
        self._items, self._responses = Mean(), Mean()
        self._score, self._normalized = ScoreNoiseAccumulator(), ScoreNoiseAccumulator()
        self._failed_sample_count = 0

    def add_record(self, example: Example, results: list[Result]) -> None:
        item_rates: list[float] = []
        response_rates: list[float] = []
        for result in results:
            samples = result.samples or []
            verdicts = [
                tuple(map(is_met, sample.judgments)) for sample in samples if sample.status == "ok"
            ]
            self._failed_sample_count += len(samples) - len(verdicts)
            if len(verdicts) > 1:
                for item_verdicts in zip(*verdicts, strict=True):
                    item_rates.append(_compute_disagreement_rate(Counter(item_verdicts)))
                response_rates.append(_compute_disagreement_rate(Counter(verdicts)))
        self._items.add(sum(item_rates), len(item_rates))
        self._responses.add(sum(response_rates), len(response_rates))
        groups = [result.samples for result in results if result.samples]
        self._score.add_group(
            [sample.score for sample in samples if sample.score is not None] for samples in groups
        )
        self._normalized.add_group(
            [sample.normalized for sample in samples if sample.normalized is not None]
            for samples in groups
        )

    def compute_result(self) -> SelfDisagreement | None:
        score, normalized = self._score.compute_result(), self._normalized.compute_result()
        if not (score and normalized):
            return None
        return SelfDisagreement(
            self._items.estimate_proportion(),
            self._responses.estimate_proportion(),
            score,
            normalized,
            self._failed_sample_count,
        )


def _compute_disagreement_rate(counts: Counter[object]) -> float:
    """Returns the fraction of pairs of values that differ."""
    total = counts.total()
    return 1 - sum(count * (count - 1) for count in counts.values()) / (total * (total - 1))
