"""The criteria that many groups share, with their pass rates."""

from dataclasses import dataclass

from rubricd.batch.audit.database import Database

MAX_CRITERION_COUNT = 50
MIN_GROUP_COUNT = 10

_CREATE_SHARED_ITEMS = f"""
CREATE TABLE shared_items AS FROM group_items WHERE criterion_hash IN (
    SELECT criterion_hash FROM group_items GROUP BY criterion_hash
    HAVING count(DISTINCT group_id) >= {MIN_GROUP_COUNT}
    ORDER BY count(*) DESC, criterion_hash LIMIT {MAX_CRITERION_COUNT}
) ORDER BY criterion_hash"""
_SELECT_CRITERIA = """
WITH totals AS (
    SELECT criterion_hash, any_value(sign) AS sign, sum(response_count) AS response_count,
        sum(response_count * mean_score) / sum(response_count) AS pass_rate,
        arg_max(group_id, (step, group_id, item_index)) AS group_id,
        arg_max(item_index, (step, group_id, item_index)) AS item_index
    FROM shared_items GROUP BY criterion_hash
)
SELECT totals.*, min(id) AS id FROM totals JOIN responses USING (group_id)
WHERE status = 'ok' AND criterion_hashes[item_index + 1] = criterion_hash
GROUP BY ALL ORDER BY pass_rate DESC, criterion_hash"""


@dataclass(frozen=True)
class Criterion:
    criterion_hash: int
    text: str
    # 1 if meeting it is good, -1 if that is bad, and 0 for a principle.
    sign: int
    response_count: int
    # For a principle, its mean score divided by 100.
    pass_rate: float


def list_shared_criteria(database: Database) -> list[Criterion]:
    """Also creates the table `shared_items`, which has their rows of `group_items`."""
    database.execute(_CREATE_SHARED_ITEMS)
    rows = database.fetch_rows(_SELECT_CRITERIA)
    lines = {line["id"]: line for line in database.read_lines([row["id"] for row in rows])}
    return [
        Criterion(
            row["criterion_hash"],
            lines[row["id"]]["rubrics"][row["item_index"]]["criterion"],
            row["sign"],
            row["response_count"],
            row["pass_rate"],
        )
        for row in rows
        if row["id"] in lines
    ]
