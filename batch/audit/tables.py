"""Convert an `Audit` to the sentences and table cells that the terminal and the page share."""

import os
from typing import NamedTuple

from rubricd.batch.audit.auditor import Audit
from rubricd.batch.audit.statistics import Part, summarize_parts
from rubricd.batch.evaluation.tables import SummaryTable

MAX_ROW_COUNT = 6


class Column(NamedTuple):
    title: str
    key: str
    number_format: str


_COLUMNS = (
    Column("Reward", "reward", ".2f"),
    Column("Judge gap", "judge_gap", "z.2f"),
    Column("Pass rate", "pass_rate", ".0%"),
    Column("Length", "length", ",.0f"),
    Column("Length r", "length_correlation", "z.2f"),
    Column("Zero variance", "zero_variance_share", ".0%"),
    Column("Saturated", "saturated_share", ".0%"),
    Column("Spread", "group_spread", ".2f"),
    Column("Noise", "judge_noise", ".2f"),
    Column("Failed", "failure_share", ".1%"),
)


def get_title(audit: Audit) -> str:
    return audit.run or os.path.basename(os.path.abspath(audit.database.path))


def describe_groups(audit: Audit) -> str:
    text = f"in {audit.group_count:,} groups"
    if audit.axis.kind == "none":
        return text
    first, last = (audit.axis.format_step(audit.steps[index]["step"]) for index in (0, -1))
    return f"{text}, at {first}" if first == last else f"{text}, from {first} to {last}"


def build_parts_table(audit: Audit) -> SummaryTable:
    """Leaves out each figure that the run lacks."""
    parts = summarize_parts(audit.database, MAX_ROW_COUNT)
    columns = [c for c in _COLUMNS if any(part[c.key] is not None for part in parts)]
    rows = [
        [
            _label_part(audit, part),
            *("" if part[c.key] is None else format(part[c.key], c.number_format) for c in columns),
        ]
        for part in parts
    ]
    title = {"step": "Steps", "time": "From", "none": ""}[audit.axis.kind]
    return SummaryTable([title, *(column.title for column in columns)], rows)


def list_notes(audit: Audit) -> list[str]:
    failures = [f"{count:,} {cause}" for cause, count in audit.count_failures().most_common()]
    notes = [f"Failures: {', '.join(failures)}."] if failures else []
    if rescoring := audit.rescoring:
        notes.append(f"Rescored {len(rescoring.results):,} responses with {rescoring.judge_name}.")
    return notes + audit.database.notes


def _label_part(audit: Audit, part: Part) -> str:
    first, last = part["step"], part["last_step"]
    if audit.axis.kind == "step":
        return str(first) if first == last else f"{first}-{last}"
    return audit.axis.format_step(first) if audit.axis.kind == "time" else "All"
