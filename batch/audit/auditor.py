"""Audit one run: load its log, optionally rescore a sample, and run the checks."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rubricd.batch.audit import selection, statistics
from rubricd.batch.audit.criteria import Criterion, list_shared_criteria
from rubricd.batch.audit.database import Database
from rubricd.batch.audit.findings import Checks, Finding
from rubricd.batch.audit.rescoring import Rescoring, rescore_sample, select_sample
from rubricd.client import Client

# The version of `audit --json`.
FORMAT = 1


@dataclass(frozen=True)
class RescoreConfig:
    response_count: int
    judge_name: str | None
    # Called once the log has been read, since starting a judge can take minutes.
    open_client: Callable[[], contextlib.AbstractContextManager[Client]]


@dataclass(frozen=True)
class Audit:
    database: Database
    run: str
    run_names: list[str]
    axis: selection.Axis
    steps: list[statistics.Part]
    criteria: list[Criterion]
    findings: list[Finding]
    retried_count: int
    rescoring: Rescoring | None

    @property
    def response_count(self) -> int:
        return sum(step["response_count"] for step in self.steps)

    @property
    def group_count(self) -> int:
        return sum(step["group_count"] for step in self.steps)

    def count_failures(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for step in self.steps:
            counts.update(step["failures"])
        return counts

    def to_dict(self) -> dict[str, Any]:
        rescoring = self.rescoring
        return {
            "format": FORMAT,
            "run": self.run or None,
            "runs": [name or None for name in self.run_names],
            "axis": self.axis.kind,
            "response_count": self.response_count,
            "group_count": self.group_count,
            "failures": dict(self.count_failures().most_common()),
            "retried_count": self.retried_count,
            "rescoring": rescoring
            and {
                "judge_name": rescoring.judge_name,
                "response_count": len(rescoring.results),
                "failures": dict(rescoring.failure_counts),
            },
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "criteria": [
                {"criterion": c.text, "response_count": c.response_count, "pass_rate": c.pass_rate}
                for c in self.criteria
            ],
            "steps": [self._describe_step(step) for step in self.steps],
            "notes": self.database.notes,
        }

    def _describe_step(self, part: statistics.Part) -> dict[str, Any]:
        entry = {name: value for name, value in part.items() if name != "last_step"}
        if self.axis.kind == "time":
            entry["start_time"] = self.axis.get_time(part["step"]).isoformat(timespec="seconds")
        return entry | {"step": None} if self.axis.kind == "none" else entry


@contextlib.contextmanager
def open_audit(
    path: str, run: str | None = None, rescore_config: RescoreConfig | None = None
) -> Iterator[Audit]:
    """Yields the finished audit, with its database still open. Raises `InputError`."""
    with contextlib.ExitStack() as stack:
        database = Database(path, stack)
        run, run_names = selection.select_run(database, run)
        retried_count = selection.remove_repeats(database)
        axis = selection.assign_steps(database)
        statistics.create_tables(database)
        rescoring = None
        if rescore_config:
            ids = select_sample(database, rescore_config.response_count)
            with rescore_config.open_client() as client:
                rescoring = rescore_sample(database, ids, run, client, rescore_config.judge_name)
        criteria = list_shared_criteria(database)
        findings = Checks(database, axis, criteria).list_findings()
        steps = statistics.summarize_parts(database)
        _add_notes(database, steps, retried_count)
        yield Audit(
            database, run, run_names, axis, steps, criteria, findings, retried_count, rescoring
        )


def _add_notes(database: Database, steps: list[statistics.Part], retried_count: int) -> None:
    """Names the checks that had no data, so that their silence is not taken for a pass."""

    def lacks_figure(name: str) -> bool:
        return all(step[name] is None for step in steps)

    if retried_count:
        database.notes.append(f"Failures that were retried, and so not counted: {retried_count:,}.")
    if lacks_figure("zero_variance_share"):
        database.notes.append("No group has two rewards, so nothing is compared within groups.")
    elif lacks_figure("length"):
        database.notes.append("The input has no texts, so length bias is not checked.")
    if lacks_figure("judge_noise"):
        database.notes.append("Judge noise is not checked: it needs repeated samples.")
    judges = database.fetch_value(
        "SELECT list(DISTINCT judge ORDER BY judge) FROM lines WHERE status = 'ok'"
    )
    if names := [judge for judge in judges or [] if judge]:
        database.notes.append(f"Judged by {', '.join(names)}.")
