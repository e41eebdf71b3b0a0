"""The page's plots of an audit's figures by step."""

from collections.abc import Iterator
from typing import Any

from rubricd.batch.audit.auditor import Audit
from rubricd.batch.audit.statistics import Part, summarize_parts
from rubricd.batch.report.content import Marker, Plot, Series

MAX_POINT_COUNT = 400
# A point of the rescoring plot averages about this many responses.
RESCORES_PER_POINT = 20
MAX_CAUSE_COUNT = 6


def build_plots(audit: Audit) -> list[Plot]:
    """Leaves out each plot that would have no points."""
    if audit.axis.kind == "none":
        return []
    return [plot for plot in _iterate_plots(audit) if plot.series]


def _iterate_plots(audit: Audit) -> Iterator[Plot]:
    def get_x(step: int) -> float:
        return audit.axis.get_time(step).timestamp() if audit.axis.kind == "time" else step

    def make_plot(
        title: str, kind: str, keys: dict[str, str], points: list[Part], **options: Any
    ) -> Plot:
        """`keys` maps each series' name to its figure. `kind` selects the findings to mark."""
        series = [
            Series(name, [(get_x((p["step"] + p["last_step"]) // 2), p[key]) for p in points])
            for name, key in keys.items()
            if any(part[key] is not None for part in points)
        ]
        steps = [
            f.first_step for f in audit.findings if f.kind == kind and f.first_step is not None
        ]
        markers = [Marker(get_x(min(steps)), kind.replace("_", " "))] if steps else []
        return Plot(title, series, markers, x_name=audit.axis.kind, **options)

    parts = summarize_parts(audit.database, MAX_POINT_COUNT)
    yield make_plot(
        "Reward",
        "",
        {"mean": "reward"},
        parts,
        y_range=(0, 1),
        description="The normalized score. An unscorable response counts as 0.",
    )
    if rescoring := audit.rescoring:
        point_count = min(len(rescoring.results) // RESCORES_PER_POINT + 2, MAX_POINT_COUNT)
        yield make_plot(
            "Reward under both judges",
            "judge_gap",
            {"logged": "sample_reward", f"rescored by {rescoring.judge_name}": "rescored_reward"},
            summarize_parts(audit.database, point_count),
            y_range=(0, 1),
            description="Both on the same sample. A growing gap suggests reward hacking.",
        )
    yield make_plot(
        "Correlation of reward with length",
        "length_bias",
        {"mean over groups": "length_correlation"},
        parts,
        y_range=(-1, 1),
        description="Within each group, where it decides which rollout is reinforced.",
    )
    yield make_plot(
        "Length",
        "length_bias",
        {"mean": "length"},
        parts,
        y_range=(0, 1),
        description="Characters in the answer and in earlier assistant turns, without thinking.",
    )
    yield make_plot(
        "Criteria met",
        "saturated_criteria",
        {"positive": "pass_rate", "negative": "penalty_rate", "principles": "principle_score"},
        parts,
        y_format="percent",
        y_range=(0, 1),
        description="Hard rules and positive items met, negative items met, and principle scores.",
    )
    yield make_plot(
        "Saturated criteria",
        "saturated_criteria",
        {"share of criteria": "saturated_share"},
        parts,
        y_format="percent",
        y_range=(0, 1),
        description="Criteria that all or none of a group's rollouts meet.",
    )
    yield make_plot(
        "Groups with zero variance",
        "zero_variance_groups",
        {"share of groups": "zero_variance_share"},
        parts,
        y_format="percent",
        y_range=(0, 1),
        description="All of their rollouts have the same reward, so they teach nothing.",
    )
    yield make_plot(
        "Spread within groups",
        "judge_noise",
        {"spread": "group_spread", "judge noise": "judge_noise"},
        parts,
        y_range=(0, 0.1),
        description="Standard deviations of the score. Noise needs repeated samples.",
    )
    causes = [cause for cause, _ in audit.count_failures().most_common(MAX_CAUSE_COUNT)]
    shares = [
        part | {f"{c} share": part["failures"].get(c, 0) / part["response_count"] for c in causes}
        for part in parts
    ]
    yield make_plot(
        "Failures",
        "failures",
        {cause: f"{cause} share" for cause in causes},
        shares,
        y_format="percent",
        y_range=(0, 0.05),
        description="The share of responses without a score, by cause.",
    )
