"""The tables of groups and of their criteria, and the figures for ranges of steps."""

from typing import Any

from rubricd.batch.audit.database import Database

# Rewards that are closer than this are equal.
REWARD_TOLERANCE = 1e-9

# A response's reward is what a trainer gives it: 0 if it is unscorable, and none after an outage.
_CREATE_TABLES = f"""
CREATE VIEW responses AS SELECT *,
    hash(step, group_hash) AS group_id,
    CASE status WHEN 'ok' THEN normalized WHEN 'unscorable' THEN 0 END AS reward,
    CASE WHEN status != 'ok' THEN coalesce(code, status) END AS cause
FROM lines;

CREATE TABLE group_items AS SELECT
    group_id, step, item_index, criterion_hash, sign, count(*) AS response_count,
    avg(if(sign = 0, score / 100, score)) AS mean_score,
    -- The probability that two of the group's responses have the same verdict.
    CASE WHEN sign != 0 THEN 1 - 2 * var_samp(score) END AS agreement
FROM (
    SELECT group_id, step, unnest(range(len(item_scores))) AS item_index,
        unnest(criterion_hashes) AS criterion_hash, unnest(item_signs) AS sign,
        unnest(item_scores) AS score
    FROM responses WHERE status = 'ok'
) GROUP BY group_id, step, item_index, criterion_hash, sign;

CREATE TABLE groups AS FROM (
    SELECT group_id, step, count(*) AS response_count, count(cause) AS failure_count,
        count(reward) AS reward_count, sum(reward) AS reward_sum,
        count(length) AS length_count, sum(length) AS length_sum,
        CASE WHEN reward_count > 1 THEN max(reward) - min(reward) < {REWARD_TOLERANCE} END
            AS has_zero_variance,
        CASE WHEN max(normalized) - min(normalized) >= {REWARD_TOLERANCE}
            THEN nullif(corr(normalized, length), 'nan') END AS length_correlation,
        var_samp(normalized) AS reward_variance,
        CASE WHEN reward_variance IS NOT NULL THEN avg(noise_variance) FILTER (status = 'ok') END
            AS noise_variance
    FROM responses GROUP BY group_id, step
) LEFT JOIN (
    SELECT group_id,
        sum(response_count) FILTER (sign = 1) AS positive_count,
        sum(response_count * mean_score) FILTER (sign = 1) AS positive_sum,
        sum(response_count) FILTER (sign = -1) AS negative_count,
        sum(response_count * mean_score) FILTER (sign = -1) AS negative_sum,
        sum(response_count) FILTER (sign = 0) AS principle_count,
        sum(response_count * mean_score) FILTER (sign = 0) AS principle_sum,
        count(agreement) AS compared_count, sum(agreement) AS agreement_sum,
        count(*) FILTER (agreement IS NOT NULL AND mean_score IN (0, 1)) AS saturated_count
    FROM group_items GROUP BY group_id
) USING (group_id);

CREATE TABLE rescores (
    id VARCHAR, group_id UBIGINT, step BIGINT, logged_reward DOUBLE, rescored_reward DOUBLE
);"""

_SUMMARIZE_PARTS = """
WITH parts AS (
    SELECT step, (row_number() OVER (ORDER BY step) - 1) * $part_count // count(*) OVER () AS part
    FROM groups GROUP BY step
), totals AS (
    SELECT part, min(step) AS step, max(step) AS last_step,
        sum(response_count) AS response_count, count(*) AS group_count,
        sum(reward_sum) / nullif(sum(reward_count), 0) AS reward,
        sum(positive_sum) / sum(positive_count) AS pass_rate,
        sum(negative_sum) / sum(negative_count) AS penalty_rate,
        sum(principle_sum) / sum(principle_count) AS principle_score,
        sum(length_sum) / nullif(sum(length_count), 0) AS length,
        avg(length_correlation) AS length_correlation,
        avg(has_zero_variance::INTEGER) AS zero_variance_share,
        sum(saturated_count) / nullif(sum(compared_count), 0) AS saturated_share,
        sqrt(avg(reward_variance)) AS group_spread,
        sqrt(avg(noise_variance)) AS judge_noise,
        sum(failure_count) / sum(response_count) AS failure_share
    FROM groups JOIN parts USING (step) GROUP BY part
), causes AS (
    SELECT part, map(list(cause ORDER BY cause), list(failure_count ORDER BY cause)) AS failures
    FROM (
        SELECT part, cause, count(*) AS failure_count FROM responses JOIN parts USING (step)
        WHERE cause IS NOT NULL GROUP BY part, cause
    ) GROUP BY part
), samples AS (
    SELECT part, count(*) AS sample_count, avg(logged_reward) AS sample_reward,
        avg(rescored_reward) AS rescored_reward,
        avg(logged_reward - rescores.rescored_reward) AS judge_gap
    FROM rescores JOIN parts USING (step) GROUP BY part
)
SELECT * EXCLUDE (part) REPLACE (
    coalesce(failures, MAP {}) AS failures, coalesce(sample_count, 0) AS sample_count
) FROM totals LEFT JOIN causes USING (part) LEFT JOIN samples USING (part) ORDER BY step"""

# The figures of a range of consecutive steps. docs/audit.md defines them.
type Part = dict[str, Any]


def create_tables(database: Database) -> None:
    database.execute(_CREATE_TABLES)


def summarize_parts(database: Database, max_part_count: int | None = None) -> list[Part]:
    """Splits the steps into equal parts. Without `max_part_count`, each step is a part."""
    step_count = database.fetch_value("SELECT count(DISTINCT step) FROM groups")
    part_count = min(step_count, max_part_count or step_count)
    return database.fetch_rows(_SUMMARIZE_PARTS, part_count=part_count)
