"""Convert a `TuningResult` to a table and sentences."""

import shlex
import statistics
from collections.abc import Iterator

from rubricd.batch.evaluation.tables import Headline, SummaryTable
from rubricd.batch.tuning.tuner import Assessment, TuningResult

_OBJECTIVE_LABELS = {"step": "the wait for a step", "throughput": "responses per GPU-second"}


def build_headline(result: TuningResult) -> Headline:
    winner, objective = result.winner, _OBJECTIVE_LABELS[result.config.objective]
    details = "no candidate is both faster and equivalent"
    if winner.speedup:
        details = f"{winner.speedup.value:.2f} times as fast as the baseline, by {objective}"
    return Headline("Winner", winner.name, details)


def build_table(result: TuningResult) -> SummaryTable:
    header = [
        "Trial",
        "Step wait",
        "Responses/GPU-s",
        "Speed-up",
        "95% interval",
        "Failed",
        "Outcome",
    ]
    rows = []
    for assessment in result.assessments:
        cells = ["-"] * 5
        if trial := assessment.trial:
            gpu_seconds = sum(trial.burst_seconds) * result.config.gpu_count
            cells[0] = f"{statistics.fmean(trial.step_seconds):.2f} s"
            cells[1] = f"{trial.burst_response_count / gpu_seconds:,.2f}"
            cells[4] = f"{trial.failed_count:,}"
        if speedup := assessment.speedup:
            cells[2:4] = f"{speedup.value:.2f}", "{:.2f} to {:.2f}".format(*speedup.interval)
        rows.append([assessment.name, *cells, _describe_outcome(assessment, result)])
    return SummaryTable(header, rows)


def build_notes(result: TuningResult) -> Iterator[str]:
    config, baseline = result.config, result.assessments[0].trial
    assert baseline
    for assessment in result.assessments:
        if assessment.rejection:
            yield f"{assessment.name}: {assessment.rejection}"
        if not assessment.trial:
            yield f"  Later trials replace its log. Its arguments: {shlex.join(assessment.args)}"
    step_size = baseline.step_response_count / len(baseline.step_seconds)
    yield (
        f"Each trial judged {baseline.response_count:,} responses, with {step_size:.0f} to a step. "
        f"A speed-up below {result.min_speedup:.2f} counts as timing noise."
    )
    yield f"The results are in {result.directory}, for `rubricd compare`."
    args = shlex.join(result.winner.args) or "no extra arguments"
    yield f"Wrote [engines.{config.engine.name}] in {config.output_path}: {args}"
    if config.config_path not in (None, config.output_path):
        yield f"That file lacks the other settings in {config.config_path}; copy any that you need."
    command = ["rubricd", "serve", "--launch", config.engine.family, "--config", config.output_path]
    yield f"To use it: {shlex.join(command)}"


def _describe_outcome(assessment: Assessment, result: TuningResult) -> str:
    if assessment is result.winner:
        return "winner"
    if assessment.rejection:
        return "rejected" if assessment.trial else "skipped"
    if not assessment.speedup:
        return "reference"
    return "equivalent" if assessment.speedup.exceeds_noise(result.min_speedup) else "no gain"
