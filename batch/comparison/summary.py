"""Decide whether two result files give the same rewards."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rubricd.batch.comparison.equivalence import Check, Outcome, divide_or_zero, estimate_statistic
from rubricd.batch.comparison.pairing import Pairing, Side, pair_results
from rubricd.batch.comparison.prompts import PromptHashes
from rubricd.batch.comparison.result_file import ResultFile
from rubricd.batch.comparison.score_checks import (
    OrderComparison,
    ScoreComparison,
    compare_order,
    compare_scores,
)
from rubricd.batch.comparison.verdict_checks import (
    FlipRates,
    VerdictChecks,
    compare_verdicts,
    count_flips,
)
from rubricd.batch.evaluation.noise import ScoreNoise, ScoreNoiseAccumulator

JSON_FORMAT_VERSION = 1
# As a share of the responses.
UNSCORABLE_MARGIN = 0.04
# With more of the shared responses left out than this, the rest may not represent them.
MAX_EXCLUDED_SHARE = 0.1
# These run at temperature 0, so their disagreement is attributed only to measured noise.
DETERMINISTIC_PROTOCOLS = frozenset({"huatuo", "onepo", "checklist"})

# What is known about the noise. measured: a file has repeated samples. Otherwise, deterministic:
# the protocols have none; same_judge: the files name one judge; other_judge: they do not.
type NoiseSource = Literal["measured", "deterministic", "same_judge", "other_judge"]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    files: tuple[ResultFile, ResultFile]
    pairing: Pairing
    noise_source: NoiseSource
    checks: list[Check]
    scores: ScoreComparison
    order: OrderComparison | None
    flips_by_kind: list[FlipRates]
    flips_by_criterion: list[FlipRates]
    noise: tuple[ScoreNoise | None, ScoreNoise | None]

    @property
    def has_too_many_exclusions(self) -> bool:
        excluded = self.pairing.excluded
        count = excluded["failed"] + excluded["different_rubric"] + excluded["unreadable"]
        return count > MAX_EXCLUDED_SHARE * (count + len(self.pairing.keys))

    @property
    def outcome(self) -> Outcome:
        outcomes = {check.outcome for check in self.checks}
        if "different" in outcomes:
            return "different"
        is_undecided = "cannot_tell" in outcomes or self.has_too_many_exclusions
        return "cannot_tell" if is_undecided else "equivalent"

    @property
    def required_response_count(self) -> int | None:
        """About how many paired responses would decide. None if more would not help."""
        factor = max(check.estimate_size_factor() for check in self.checks)
        if self.outcome != "cannot_tell" or not 1 < factor < math.inf:
            return None
        count = factor * len(self.pairing.keys)
        unit = 10 ** max(math.floor(math.log10(count)) - 1, 1)
        return int(math.ceil(count / unit) * unit)

    @property
    def assumes_noise(self) -> bool:
        """Whether an equivalence depends on disagreement being noise that nothing has measured."""
        return self.outcome == "equivalent" and any(c.noise == "assumed" for c in self.checks)

    @property
    def needs_samples(self) -> bool:
        """Whether repeated samples in A could decide a check that single samples have not."""
        return any(
            check.outcome == "cannot_tell" and (check.noise == "assumed" or check.null_limit)
            for check in self.checks
        )

    def to_dict(self) -> dict[str, Any]:
        """The object that `rubricd compare --json` prints."""
        return {
            "format": JSON_FORMAT_VERSION,
            "outcome": self.outcome,
            "responses": len(self.pairing.keys),
            "groups": self.pairing.group_count,
            "required_responses": self.required_response_count,
            "needs_samples": self.needs_samples,
            "assumes_noise": self.assumes_noise,
            "excluded": self.pairing.excluded,
            "spread": self.scores.spread,
            "mean_difference": self.scores.difference.to_dict(),
            "order_agreement": self.order.agreement.to_dict() if self.order else None,
            "checks": {check.name: check.to_dict() for check in self.checks},
            "flips": [rates.to_dict() for rates in self.flips_by_kind],
            "criteria": [rates.to_dict() for rates in self.flips_by_criterion],
            "a": self._describe_side(0, self.pairing.a),
            "b": self._describe_side(1, self.pairing.b),
        }

    def _describe_side(self, index: int, side: Side) -> dict[str, Any]:
        file, noise = self.files[index], self.noise[index]
        return {
            "file": file.name,
            "judges": [judge._asdict() for judge in sorted(file.judges)],
            "samples": side.sample_count,
            "mean": self.scores.means[index],
            "spread": self.scores.spreads[index],
            "noise": noise.to_dict() if noise else None,
            "order_agreement": self.order.self_agreements[index] if self.order else None,
        }


def compare_files(
    a: ResultFile, b: ResultFile, prompt_hashes: PromptHashes | None = None
) -> Comparison:
    """`a` is the reference. Without `prompt_hashes`, ids and rubrics determine the groups."""
    pairing = pair_results(a, b, prompt_hashes or {})
    noise_source = _find_noise_source(a, b, pairing)
    scores, order = compare_scores(pairing), compare_order(pairing)
    checks = scores.checks + [
        _select_check(alternatives, noise_source)
        for alternatives in (order, compare_verdicts(pairing))
        if alternatives
    ]
    unscorable_difference = estimate_statistic(
        divide_or_zero,
        pairing.unscorable_differences,
        pairing.judged_counts,
        trial_count=pairing.judged_counts.sum(),
    )
    flips_by_kind, flips_by_criterion = count_flips(pairing)
    return Comparison(
        files=(a, b),
        pairing=pairing,
        noise_source=noise_source,
        checks=[*checks, Check("unscorable", unscorable_difference, UNSCORABLE_MARGIN)],
        scores=scores,
        order=order,
        flips_by_kind=flips_by_kind,
        flips_by_criterion=flips_by_criterion,
        noise=(_measure_noise(pairing, pairing.a), _measure_noise(pairing, pairing.b)),
    )


def _find_noise_source(a: ResultFile, b: ResultFile, pairing: Pairing) -> NoiseSource:
    if max(pairing.a.sample_count, pairing.b.sample_count) > 1:
        return "measured"
    if {judge.protocol for judge in a.judges | b.judges} <= DETERMINISTIC_PROTOCOLS:
        return "deterministic"
    if len(a.judges) != len(b.judges):
        return "other_judge"
    has_other_field = any(
        field_a and field_b and field_a != field_b
        for judges in zip(sorted(a.judges), sorted(b.judges), strict=True)
        for field_a, field_b in zip(*judges, strict=True)
    )
    return "other_judge" if has_other_field else "same_judge"


def _select_check(checks: OrderComparison | VerdictChecks, noise_source: NoiseSource) -> Check:
    """Prefers the check that assumes least. Only a rerun's disagreement is assumed to be noise."""
    if checks.excess:
        return checks.excess
    if checks.total.outcome == "equivalent" or noise_source == "deterministic":
        return checks.total
    # Unmeasured noise could explain any total, so it cannot show a difference.
    total = dataclasses.replace(checks.total, null_limit=math.inf)
    if checks.assumed is None:
        return total
    if checks.assumed.outcome == "different":
        return checks.assumed
    if noise_source == "other_judge":
        return total
    return min(checks.assumed, total, key=Check.estimate_size_factor)


def _measure_noise(pairing: Pairing, side: Side) -> ScoreNoise | None:
    if side.sample_count < 2:
        return None
    accumulator = ScoreNoiseAccumulator()
    for scores in np.split(side.scores, np.flatnonzero(np.diff(pairing.groups)) + 1):
        accumulator.add_group(scores.tolist())
    return accumulator.compute_result()
