"""Convert a `Comparison` to the sentences and table cells that the terminal and the page share."""

import os
import textwrap
from collections.abc import Iterator

from rubricd.batch.comparison.equivalence import MIN_GROUP_COUNT, Check, Statistic
from rubricd.batch.comparison.score_checks import MIN_SPREAD
from rubricd.batch.comparison.summary import MAX_EXCLUDED_SHARE, Comparison
from rubricd.batch.comparison.verdict_checks import FlipRates
from rubricd.batch.evaluation.tables import Headline, SummaryTable, build_noise_table

_KIND_LABELS = {
    "hard_rule": "Hard rules",
    "principle": "Principles, at 50",
    "points": "Points items",
}
# By a check's name and its treatment of noise.
_CHECK_LABELS = {
    ("mean", "none"): "Mean shift, in spreads",
    ("spread", "none"): "Spread change, in spreads",
    ("order", "none"): "Order disagreement",
    ("order", "measured"): "Order disagreement beyond noise",
    ("order", "assumed"): "Order disagreement, noise included",
    ("verdicts", "none"): "Verdict flips",
    ("verdicts", "measured"): "Verdict flips beyond noise",
    ("verdicts", "assumed"): "Random flips added in B",
    ("unscorable", "none"): "More unscorable in B",
}
_EXCLUSION_LABELS = {
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "failed": "failed in either file",
    "unscorable": "unscorable in either file",
    "different_rubric": "scored under different rubrics",
    "unreadable": "unreadable",
}
_MAX_CRITERION_LENGTH = 60


def build_headline(comparison: Comparison) -> Headline:
    pairing = comparison.pairing
    details = f"{len(pairing.keys):,} paired responses in {pairing.group_count:,} groups"
    if comparison.assumes_noise:
        details += ", if their disagreement is noise"
    return Headline("Rewards", comparison.outcome.replace("_", " "), details)


def build_tables(comparison: Comparison, criterion_count: int | None) -> Iterator[SummaryTable]:
    """With a `criterion_count`, lists only that many criteria, and shortens their texts."""
    header = ["Check", "Estimate", "90% interval", "Margin", "Outcome"]
    yield SummaryTable(header, [_format_check(check) for check in comparison.checks])
    yield _build_score_table(comparison)
    if noise := {name: one for name, one in zip("AB", comparison.noise, strict=True) if one}:
        yield build_noise_table(noise)
    yield _build_flip_table(
        "Verdicts", [(_KIND_LABELS[rates.kind], rates) for rates in comparison.flips_by_kind]
    )
    rows = []
    for rates in comparison.flips_by_criterion[:criterion_count]:
        text = " ".join((rates.criterion or "").split())
        if criterion_count and len(text) > _MAX_CRITERION_LENGTH:
            half_length = _MAX_CRITERION_LENGTH // 2  # long criteria often start alike
            text = f"{text[:half_length]}...{text[3 - half_length :]}"
        rows.append((text, rates))
    if rows:
        title = "Most flips beyond noise" if any(comparison.noise) else "Most flipped criteria"
        yield _build_flip_table(title, rows)


def get_short_names(comparison: Comparison) -> tuple[str, str]:
    """Returns the files' paths without the directories that they share, since pages get shared."""
    a, b = (os.path.abspath(file.name) for file in comparison.files)
    directory = os.path.commonpath([os.path.dirname(a), os.path.dirname(b)])
    return os.path.relpath(a, directory), os.path.relpath(b, directory)


def build_notes(comparison: Comparison) -> Iterator[str]:
    pairing, files, names = comparison.pairing, comparison.files, get_short_names(comparison)
    for label, name, file, side in zip("AB", names, files, (pairing.a, pairing.b), strict=True):
        judges = ", ".join(sorted({f"{judge.model} ({judge.protocol})" for judge in file.judges}))
        samples = "1 sample" if side.sample_count == 1 else f"{side.sample_count} samples"
        yield f"{label} is {name}: {textwrap.shorten(judges, 200)}, {samples}."
    spread = f"{comparison.scores.spread:.4f}"
    if comparison.scores.spread <= MIN_SPREAD:
        yield f"Scores barely vary within groups, so one spread is its minimum, {spread}."
    elif pairing.is_pooled:
        yield (
            f"Most records have one response, so groups are formed across records. One spread is "
            f"{spread}, and the margins are wider than within a training group. If records share "
            "prompts, group them with --input."
        )
    else:
        yield f"One spread is {spread}: the standard deviation of the score within a group."
    if excluded := [
        f"{count:,} {_EXCLUSION_LABELS[cause]}"
        for cause, count in pairing.excluded.items()
        if count
    ]:
        yield f"Left out: {', '.join(excluded)}."
    for name, file in zip(names, files, strict=True):
        if file.first_problem:
            yield f"Unreadable: {name}{file.first_problem.removeprefix(file.name)}."
    if any(key.occurrence for key in pairing.keys):
        yield "Some records share an id. Their rows are paired in file order."


def build_advice(comparison: Comparison) -> Iterator[str]:
    """Explains the outcome, and how to get a decision."""
    if comparison.outcome == "different":
        labels = (get_check_label(c) for c in comparison.checks if c.outcome == "different")
        yield f"Estimated beyond the margin, and not by chance: {'; '.join(labels)}."
    if any(
        check.noise == "measured" and check.statistic.value < -check.margin
        for check in comparison.checks
    ):
        yield (
            "A negative figure beyond noise means that one file is noisier: its samples disagree "
            "more with each other than with the other file."
        )
    if comparison.order and _is_unrelated(comparison.order.agreement):
        yield "The orders are almost unrelated. Check that both files scored the same responses."
    if comparison.assumes_noise:
        yield (
            "With one sample each, disagreement that favours neither file is assumed to be the "
            "judge's noise. To verify that, score A with --samples 2."
        )
    if comparison.outcome != "cannot_tell":
        return
    if comparison.has_too_many_exclusions:
        yield (
            f"Over {MAX_EXCLUDED_SHARE:.0%} of the shared responses are left out, so the rest may "
            "not represent them. Retry the failures, and use one --store and --namespace for both."
        )
    if count := comparison.required_response_count:
        yield f"About {count:,} paired responses are needed, in groups of the present size."
        if comparison.pairing.group_count < MIN_GROUP_COUNT:
            yield "From so few groups, that number is rough. A noisy judge needs about 600."
    if comparison.needs_samples:
        yield (
            "One sample cannot separate this disagreement from the judge's noise. Score A "
            "again with --samples 2, which measures the noise."
        )


def get_check_label(check: Check) -> str:
    return _CHECK_LABELS[check.name, check.noise]


def _is_unrelated(agreement: Statistic) -> bool:
    low, high = agreement.interval
    return agreement.group_count >= MIN_GROUP_COUNT and low > -0.25 and high < 0.25


def _format_check(check: Check) -> list[str]:
    is_share = check.name in ("verdicts", "unscorable")
    style, margin = ("+z.1%", f"{check.margin:.0%}") if is_share else ("+z.3f", f"{check.margin:g}")
    value, interval = format(check.statistic.value, style), _format_interval(check.statistic, style)
    return [get_check_label(check), value, interval, margin, check.outcome.replace("_", " ")]


def _format_interval(statistic: Statistic, style: str) -> str:
    if statistic.group_count < 2:
        return "-"
    return " to ".join(format(bound, style) for bound in statistic.interval)


def _format_optional(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _build_score_table(comparison: Comparison) -> SummaryTable:
    scores = comparison.scores
    difference = f"{scores.difference.value:+z.4f}", _format_interval(scores.difference, "+z.4f")
    rows = [
        ["Mean, and B minus A", *(f"{mean:.4f}" for mean in scores.means), *difference],
        ["Spread within groups", *(f"{spread:.4f}" for spread in scores.spreads), "", ""],
    ]
    if order := comparison.order:
        own = (_format_optional(value, "z.3f") for value in order.self_agreements)
        between = f"{order.agreement.value:z.3f}", _format_interval(order.agreement, "z.3f")
        rows.append(["Order agreement (Kendall's tau)", *own, *between])
    return SummaryTable(["Scores", "A", "B", "A and B", "90% interval"], rows)


def _build_flip_table(title: str, labelled_rates: list[tuple[str, FlipRates]]) -> SummaryTable:
    has_noise = any(noise is not None for noise in labelled_rates[0][1].noise)
    header = [title, "n", "Flipped", "Met only in A", "Met only in B"]
    rows = []
    for label, rates in labelled_rates:
        shares = rates.flipped, rates.only_a_met, rates.only_b_met, *rates.noise * has_noise
        cells = (_format_optional(share, ".1%") for share in shares)
        rows.append([label, f"{rates.verdict_count:,}", *cells])
    return SummaryTable(header + ["Noise of A", "Noise of B"] * has_noise, rows)
