"""Judge a sample of the run again, to compare the logged rewards with another judge's."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from rubricd.batch.audit.database import Database
from rubricd.batch.audit.selection import RESCORE_SUFFIX
from rubricd.batch.progress import print_status
from rubricd.client import Client
from rubricd.errors import InputError
from rubricd.rubrics.limits import MAX_ID_LENGTH
from rubricd.rubrics.results import Result

# A systematic sample: each part of the run gets its share, and the same log gives the same sample.
_SELECT_SAMPLE = """
SELECT list(id) FROM (
    SELECT id, row_number() OVER (ORDER BY step, hash(id)) AS position, count(*) OVER () AS total
    FROM responses WHERE status = 'ok' AND length IS NOT NULL
) WHERE position * $count // total > (position - 1) * $count // total"""
_INSERT_RESCORES = """
INSERT INTO rescores SELECT id, group_id, step, normalized, rescored_reward
FROM (SELECT unnest($ids) AS id, unnest($rewards) AS rescored_reward) JOIN responses USING (id)"""


@dataclass
class Rescoring:
    # The results that have a score, by the id of their line.
    results: dict[str, Result] = field(default_factory=dict)
    # The others, by error code.
    failure_counts: Counter[str] = field(default_factory=Counter)

    @property
    def judge_name(self) -> str:
        return ", ".join(sorted({str(result.judge_name) for result in self.results.values()}))


def select_sample(database: Database, count: int) -> list[str]:
    """Returns the ids of at most `count` scored responses. Raises `InputError` for none."""
    ids: list[str] | None = database.fetch_value(_SELECT_SAMPLE, count=count)
    if not ids:
        raise InputError(
            f"--rescore needs the texts of scored responses, and {database.path} has none"
        )
    return ids


def rescore_sample(
    database: Database, ids: list[str], run: str, client: Client, judge_name: str | None
) -> Rescoring:
    """Fills the table `rescores`. Raises `InputError` if no response gets a score."""
    rescoring, first_problem = Rescoring(), "their files have been deleted"
    run = run[: MAX_ID_LENGTH - len(RESCORE_SUFFIX)] + RESCORE_SUFFIX
    print_status(f"Rescoring {len(ids):,} responses.")
    events = client.stream(database.read_lines(ids), judge=judge_name, run=run, results_only=True)
    with contextlib.closing(events):
        for result in filter(None, (event.result for event in events)):
            if not result.error:
                rescoring.results[result.id] = result
                continue
            if not rescoring.failure_counts:
                first_problem = f"{result.status} ({result.error.code}): {result.error.message}"
            rescoring.failure_counts[result.error.code] += 1
    if not rescoring.results:
        raise InputError(f"--rescore scored none of {len(ids):,} responses: {first_problem}")
    if failure_count := rescoring.failure_counts.total():
        database.notes.append(
            f"Left out {failure_count:,} responses that --rescore could not score, "
            f"the first as {first_problem}."
        )
    rewards = [result.normalized for result in rescoring.results.values()]
    database.execute(_INSERT_RESCORES, ids=list(rescoring.results), rewards=rewards)
    return rescoring
