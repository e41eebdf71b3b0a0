"""Reduce the table `lines` to one row for each response of one run, each with a step."""

import datetime
import math
from dataclasses import dataclass
from typing import Literal

from rubricd.batch.audit.database import Database
from rubricd.errors import InputError

# Ends the `run` of the requests of --rescore, which a frontend logs like any others.
RESCORE_SUFFIX = "/rescore"
# The plug-ins log a trainer's evaluation rollouts under the run `eval` or `NAME/eval`.
_AUXILIARY_SUFFIXES = (RESCORE_SUFFIX, "/eval")
MAX_WINDOW_COUNT = 200
MAX_LISTED_RUNS = 10
# This many distinct steps show a training run, however many other requests share its name.
MIN_TRAINING_STEP_COUNT = 10
# An asynchronous trainer's rollouts are assumed to be fewer than this many steps late.
MAX_STEP_LAG = 10

# Of the lines of a resent request, the caller received that of the last attempt.
_DELETE_REPEATS = """
DELETE FROM lines WHERE rowid IN (
    SELECT rowid FROM lines WHERE id IN (SELECT id FROM lines GROUP BY id HAVING count(*) > 1)
    QUALIFY row_number() OVER (PARTITION BY id ORDER BY arrival_time DESC) > 1
)"""
# A retry is a new request for the same response. Each arrival is the retry of at most one earlier
# failure, so identical rollouts still count separately. The two nest like brackets: a failure was
# retried if the running balance of failures over arrivals later falls below its own level.
_DELETE_RETRIED_FAILURES = """
DELETE FROM lines WHERE rowid IN (
    WITH failures AS (
        SELECT rowid AS row_id, group_hash, response_hash, time, 1 AS change FROM lines
        WHERE status IN ('unavailable', 'deadline') AND time IS NOT NULL
    ), events AS (
        FROM failures UNION ALL
        SELECT NULL, group_hash, response_hash, arrival_time, -1
        FROM lines SEMI JOIN failures USING (group_hash, response_hash)
    ), balances AS (
        SELECT *, sum(change) OVER earlier AS balance, row_number() OVER earlier AS position
        FROM events WINDOW earlier AS (
            PARTITION BY group_hash, response_hash ORDER BY time, change ROWS UNBOUNDED PRECEDING
        )
    )
    SELECT row_id FROM balances QUALIFY change = 1 AND balance > min(balance) OVER (
        PARTITION BY group_hash, response_hash ORDER BY position DESC ROWS UNBOUNDED PRECEDING
    )
)"""
_SELECT_FIRST_REPEATED_STEP = f"""
SELECT min(step) FROM (
    SELECT step FROM lines GROUP BY step
    QUALIFY lead(min(arrival_time), {MAX_STEP_LAG}) OVER (ORDER BY step)
        BETWEEN min(arrival_time) + 1 AND max(arrival_time) - 1
)"""


@dataclass(frozen=True)
class Axis:
    """What a step is: the trainer's, a time window's number, or 0 for all of a result file."""

    kind: Literal["step", "time", "none"]
    start_time: float = 0
    window_seconds: int = 0

    def get_time(self, step: int) -> datetime.datetime:
        seconds = self.start_time + step * self.window_seconds
        return datetime.datetime.fromtimestamp(seconds, datetime.UTC)

    def format_step(self, step: int) -> str:
        if self.kind == "time":
            return f"{self.get_time(step):%Y-%m-%d %H:%M} UTC"
        return f"step {step}"


def select_run(database: Database, name: str | None) -> tuple[str, list[str]]:
    """Deletes the other runs. Returns the run's name and all names, newest first.

    Without `name`, it is the training run with the newest result. An unnamed run has the name "".
    The file commands send neither a name nor steps, so a run with neither is chosen last.
    """
    rows = database.fetch_rows(
        """SELECT run FROM lines GROUP BY run
        ORDER BY max(time) FILTER (run != '' OR step IS NOT NULL) DESC NULLS LAST, run"""
    )
    names = [row["run"] for row in rows]
    training_names = [run for run in names if not f"/{run}".endswith(_AUXILIARY_SUFFIXES)] or names
    listing = ", ".join(map(repr, names[:MAX_LISTED_RUNS]))
    if name is None:
        name = training_names[0]
        if len(names) > 1:
            database.notes.append(f"The log has {len(names):,} runs. Choose with --run: {listing}.")
    elif name not in names:
        raise InputError(f"{database.path} has no run {name!r}; it has {listing}")
    database.execute("DELETE FROM lines WHERE run != $name", name=name)
    return name, names


def remove_repeats(database: Database) -> int:
    """Returns the number of failures that were removed because a retry followed them."""
    database.execute(_DELETE_REPEATS)
    return int(database.fetch_value(_DELETE_RETRIED_FAILURES))


def assign_steps(database: Database) -> Axis:
    """Uses time windows only if most responses have no step and the others have few steps."""
    [counts] = database.fetch_rows(
        """SELECT count(*) AS total, count(step) AS with_step, count(DISTINCT step) AS step_count,
        min(arrival_time) AS first_time, max(arrival_time) AS last_time FROM lines"""
    )
    if (
        2 * counts["with_step"] >= counts["total"]
        or counts["step_count"] >= MIN_TRAINING_STEP_COUNT
    ):
        if missing_count := database.fetch_value("DELETE FROM lines WHERE step IS NULL"):
            database.notes.append(f"Left out {missing_count:,} responses that have no step.")
        if (step := database.fetch_value(_SELECT_FIRST_REPEATED_STEP)) is not None:
            database.notes.append(
                f"From step {step}, steps were logged more than once, as after a restart, and "
                "their rollouts are merged. Give each training run its own `run`."
            )
        return Axis("step")
    if counts["first_time"] is None:
        database.execute("UPDATE lines SET step = 0")
        return Axis("none")
    start_time = counts["first_time"]
    minutes = max(math.ceil((counts["last_time"] - start_time) / 60 / MAX_WINDOW_COUNT), 1)
    database.execute(
        "UPDATE lines SET step = floor((coalesce(arrival_time, $start) - $start) / $seconds)",
        start=start_time,
        seconds=60 * minutes,
    )
    subject = "Most requests" if counts["with_step"] else "The requests"
    database.notes.append(f"{subject} have no step, so a step is a {minutes}-minute window.")
    return Axis("time", start_time, 60 * minutes)
