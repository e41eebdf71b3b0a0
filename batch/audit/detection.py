"""Test one figure's observations for an episode, and choose its example rollouts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from rubricd.batch.audit.database import Database
from rubricd.batch.audit.episodes import Episode, Series

EXAMPLE_COUNT = 5

_SELECT_SERIES = """
SELECT step, count(*), sum(value), sum(weight), sum(value * value), sum(value * weight),
    sum(weight * weight)
FROM (SELECT step, value::DOUBLE AS value, weight::DOUBLE AS weight FROM ({observations}))
WHERE value IS NOT NULL AND weight > 0 GROUP BY step ORDER BY step"""
# The most extreme groups. An observation of a whole group is shown by its best response.
_SELECT_EXAMPLES = """
WITH examples AS (
    SELECT group_id, step, max(value / weight) AS ratio, arg_max(id, (value, id)) AS observed_id
    FROM ({observations}) WHERE value > 0 AND step BETWEEN $first_step AND $last_step
    GROUP BY group_id, step ORDER BY ratio DESC, step, group_id LIMIT {count}
)
SELECT coalesce(observed_id, arg_max(id, (coalesce(reward, -1), id))) AS id
FROM examples JOIN responses USING (group_id, step)
GROUP BY group_id, step, ratio, observed_id ORDER BY ratio DESC, step, group_id"""


@dataclass(frozen=True)
class Detection:
    first_step: int
    # None if it lasts to the newest step.
    last_step: int | None
    # The figure while it is high, and before `first_step` if there are such steps.
    figure: float
    earlier_figure: float | None
    # An SQL condition for the steps in which it is high.
    step_condition: str
    example_ids: list[str]

    def transform_figures(self, offset: float, factor: float) -> Detection:
        """Converts figures that were reversed or scaled for the test back to their own units."""
        earlier = None if self.earlier_figure is None else offset + factor * self.earlier_figure
        return replace(self, figure=offset + factor * self.figure, earlier_figure=earlier)


def detect_episode(
    database: Database,
    observations: str,
    find_episode: Callable[[Series], Episode | None],
    **parameters: object,
) -> Detection | None:
    """`observations` is a query for `step`, `group_id`, `id`, `value` and `weight`.

    `id` is a response's, or NULL for an observation of a whole group.
    """
    query = _SELECT_SERIES.format(observations=observations)
    steps, *columns = database.execute(query, **parameters).fetchnumpy().values()
    series = Series(*(np.asarray(column, np.float64) for column in columns))
    if not len(steps) or not (episode := find_episode(series)):
        return None
    start = max(episode.start, episode.onset)
    first_step, last_step = int(steps[start]), int(steps[episode.end - 1])
    examples = database.fetch_rows(
        _SELECT_EXAMPLES.format(observations=observations, count=EXAMPLE_COUNT),
        first_step=first_step,
        last_step=last_step,
        **parameters,
    )
    return Detection(
        first_step=int(steps[episode.onset]),
        last_step=last_step if episode.end < len(steps) else None,
        figure=series.estimate_ratio(start, episode.end)[0],
        earlier_figure=series.estimate_ratio(0, episode.onset)[0] if episode.onset else None,
        step_condition=f"step BETWEEN {first_step} AND {last_step}",
        example_ids=[example["id"] for example in examples],
    )
