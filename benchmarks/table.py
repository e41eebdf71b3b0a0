"""The table of targets that the benchmark prints."""

from collections.abc import Iterable
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    target: str
    measured: str
    met: bool
    simulated: bool


def render_table(rows: Iterable[Row]) -> str:
    """Return `rows` as a Markdown table."""
    lines = ["| What | Target | Measured | Met |", "|---|---|---|---|"]
    for row in rows:
        measured = f"{row.measured} (simulated)" if row.simulated else row.measured
        lines.append(f"| {row.name} | {row.target} | {measured} | {'yes' if row.met else 'no'} |")
    return "\n".join(lines)
