"""Decide which candidates keep the rewards, and which of those is fastest."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import bdtrc, stdtrit

from rubricd.batch.comparison.prompts import PromptHashes
from rubricd.batch.comparison.result_file import ResultFile
from rubricd.batch.comparison.summary import compare_files
from rubricd.batch.comparison.tables import get_check_label
from rubricd.batch.tuning.trial import Trial
from rubricd.errors import InputError

# No smaller speed-up is a gain, since two starts of one engine can differ by as much.
MIN_SPEEDUP = 1.05
_FAILURE_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Speedup:
    value: float
    # A 95% interval over the batches.
    interval: tuple[float, float]

    def exceeds_noise(self, min_speedup: float) -> bool:
        return self.interval[0] > 1 and self.value > min_speedup


def estimate_speedup(reference_seconds: Sequence[float], seconds: Sequence[float]) -> Speedup:
    """Both have the durations of the same batches, so the ratios are paired."""
    logs = [math.log(old / new) for old, new in zip(reference_seconds, seconds, strict=True)]
    mean, count = statistics.fmean(logs), len(logs)
    half_width = float(stdtrit(count - 1, 0.975)) * statistics.stdev(logs) / math.sqrt(count)
    return Speedup(math.exp(mean), (math.exp(mean - half_width), math.exp(mean + half_width)))


def find_rejection(
    baselines: Sequence[Trial],
    baseline_results: ResultFile,
    trial: Trial,
    results: ResultFile,
    prompt_hashes: PromptHashes,
) -> str | None:
    """Returns why `trial` does not keep the baseline's rewards, or None if it does."""
    for description, counts in (
        ("fails more often", [one.failed_count for one in (trial, *baselines)]),
        ("more forced verdicts", [one.forced_count for one in (trial, *baselines)]),
    ):
        # With equal rates, each event is equally likely to fall in any of the runs.
        if counts[0] and bdtrc(counts[0] - 1, sum(counts), 1 / len(counts)) < _FAILURE_SIGNIFICANCE:
            return f"{description}: {counts[0]:,}, against {max(counts[1:]):,} in a baseline run"
    try:
        comparison = compare_files(baseline_results, results, prompt_hashes)
    except InputError as error:
        return str(error)
    if comparison.outcome == "equivalent":
        return None
    labels = [get_check_label(c) for c in comparison.checks if c.outcome == comparison.outcome]
    causes = "; ".join(labels).lower() or "too many responses failed"
    if comparison.outcome == "different":
        return f"different rewards ({causes})"
    count = comparison.required_response_count
    return f"cannot tell ({causes})" + (f": about {count:,} responses are needed" if count else "")
