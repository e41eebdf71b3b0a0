"""Convert a `Summary` to the sentences and table cells that the terminal and the report share."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rubricd.batch.evaluation.intervals import Estimate
from rubricd.batch.evaluation.noise import ScoreNoise
from rubricd.batch.evaluation.preference import OUTCOMES
from rubricd.batch.evaluation.scores import MeanScore
from rubricd.batch.evaluation.summary import Summary
from rubricd.batch.progress import describe_caveats, escape_terminal_text, format_duration


class Headline(NamedTuple):
    name: str
    # Empty if the metric is undefined. `details` then gives the reason.
    value: str
    details: str


class SummaryTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def format_summary(headline: Headline, tables: Iterable[SummaryTable], notes: Iterable[str]) -> str:
    """Uses plain columns that ignore the terminal's width, so that they can be pasted anywhere."""
    name, value, details = headline
    lines = [f"{name}: {value} ({details})" if value else details]
    for table in tables:
        rows = [table.header, *table.rows]
        label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines.append("")
        for label, *cells in rows:
            aligned_cells = map(str.rjust, cells, widths, strict=True)
            lines.append("  ".join([label.ljust(label_width), *aligned_cells]).rstrip())
    return escape_terminal_text("\n".join([*lines, "", *notes]))


def build_headline(summary: Summary) -> Headline:
    name = "Preference accuracy" if summary.has_preferences else "Mean score"
    if not summary.has_metric:
        if summary.draw_count:
            return Headline(name, "", "No valid record prefers one response.")
        return Headline(name, "", "No record could be read.")
    overall = summary.overall
    if isinstance(overall, MeanScore):
        counts = f"{overall.sample_size:,} responses"
        if failed_count := overall.counts["failed"]:
            counts += f", of which {failed_count:,} failed and count as 0"
        if overall.without_failures:
            counts += f"; without them {overall.without_failures.value:.1%}"
    else:
        counts = ", ".join(f"{overall.counts[outcome]:,} {outcome}" for outcome in OUTCOMES)
    details = f"95% interval {_format_interval(overall)}; {counts}"
    return Headline(name, f"{overall.value:.1%}", details)


def build_tables(summary: Summary) -> Iterator[SummaryTable]:
    metric_name = "Accuracy" if summary.has_preferences else "Score"
    count_names = tuple(summary.overall.counts)
    if benchmark := summary.benchmark:
        overall = {"Overall": benchmark.score} if benchmark.score else {}
        yield _build_table(benchmark.name, "Score", benchmark.sections | overall)
    if summary.subsets:
        yield _build_table("Subset", metric_name, summary.subsets, count_names)
    if summary.tags:
        yield _build_table("Tag", metric_name, summary.tags, count_names)
    if agreement := summary.agreement:
        mismatch_names = ("only_judge_met", "only_label_met", "failed")
        yield _build_table("Judge and labels", "Agree", {"Items": agreement}, mismatch_names)
    if disagreement := summary.self_disagreement:
        estimates = {
            "On an item": disagreement.items,
            "On any item of a response": disagreement.responses,
        }
        yield _build_table("Two judgments", "Differ", estimates)
        yield build_noise_table(
            {"score": disagreement.score, "normalized": disagreement.normalized}
        )


def build_noise_table(noise_by_label: dict[str, ScoreNoise]) -> SummaryTable:
    header = ["Judge noise", "Standard deviation", "95% interval", "n", "Spread within groups"]
    rows = [
        [
            label,
            f"{noise.deviation.value:.4f}",
            "{:.4f} to {:.4f}".format(*noise.deviation.interval),
            f"{noise.deviation.sample_size:,}",
            "-" if noise.spread is None else f"{noise.spread:.4f}",
        ]
        for label, noise in noise_by_label.items()
    ]
    return SummaryTable(header, rows)


def build_notes(summary: Summary) -> Iterator[str]:
    if summary.sampled_from and summary.sampled_from > summary.record_count:
        yield f"A sample of {summary.record_count:,} of {summary.sampled_from:,} records."
    if summary.draw_count:
        yield f"Draws: {summary.draw_count:,}. Records labelled as a draw are left out."
    if summary.error_counts:
        failures = (f"{count:,} {reason}" for reason, count in summary.error_counts.items())
        yield f"Failures: {', '.join(failures)}."
    if (disagreement := summary.self_disagreement) and disagreement.failed_sample_count:
        yield f"{disagreement.failed_sample_count:,} single judgments failed."
    yield from describe_caveats(summary.totals.forced_count, summary.totals.truncated_count)
    if summary.judges:
        duration = format_duration(math.ceil(summary.elapsed_seconds))
        yield f"Judged by {', '.join(summary.judges)} in {duration}."
    for stage, usage in (("Judging", summary.judging_usage), ("Rubrics", summary.generation_usage)):
        if usage and usage.model_calls:
            tokens = f"{usage.prompt_tokens:,} tokens in and {usage.completion_tokens:,} out"
            yield f"{stage}: {tokens}, in {usage.model_calls:,} calls."


def _build_table(
    title: str, metric_name: str, estimates: dict[str, Estimate], count_names: tuple[str, ...] = ()
) -> SummaryTable:
    header = [title, metric_name, "95% interval", "n"]
    header += [name.replace("_", " ") for name in count_names]
    rows = []
    for label, estimate in estimates.items():
        counts = [estimate.sample_size, *(estimate.counts[name] for name in count_names)]
        cells = [label, f"{estimate.value:.1%}", _format_interval(estimate)]
        rows.append(cells + [f"{count:,}" for count in counts])
    return SummaryTable(header, rows)


def _format_interval(estimate: Estimate) -> str:
    low, high = estimate.interval
    return f"{100 * low:.1f} to {100 * high:.1f}"
