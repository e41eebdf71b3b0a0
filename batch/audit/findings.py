"""The audit's checks, each of which states its finding in one sentence.

A check has a threshold, and a normal level that a healthy run can have. It reports a range of steps
whose figure is above the first, and significantly above the second.
"""

import functools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rubricd.batch.audit.criteria import Criterion
from rubricd.batch.audit.database import Database
from rubricd.batch.audit.detection import Detection, detect_episode
from rubricd.batch.audit.episodes import MIN_Z_SCORE, find_high_episode, find_rising_episode
from rubricd.batch.audit.selection import Axis

# Each is a threshold and a normal level.
LENGTH_CORRELATION = 0.3, 0.2
CRITERION_PASS_RATE = 0.97, 0.85
VERDICT_AGREEMENT = 0.92, 0.88
ZERO_VARIANCE_SHARE = 0.5, 0.35
# Noise variance / (noise variance + variance within groups): 1/3 is noise of half that variance.
NOISE_RATIO = 1 / 3, 1 / 4
FAILURE_SHARE = 0.02, 0.01
JUDGE_GAP = 0.25, 0.15
MIN_JUDGE_GAP_RISE = 0.1

MAX_CRITERION_FINDINGS = 5
MAX_CAUSE_COUNT = 20
MAX_EPISODE_COUNT = 3


@dataclass(frozen=True)
class Finding:
    kind: str
    # None for a result file, which has no steps.
    first_step: int | None
    # None if it lasts to the newest step.
    last_step: int | None
    figure: float
    message: str
    example_ids: list[str]
    # The criterion or the error code that it is about, if any.
    subject: str | None


class Checks:
    def __init__(self, database: Database, axis: Axis, criteria: list[Criterion]) -> None:
        self._database = database
        self._axis = axis
        self._criteria = criteria

    def list_findings(self) -> list[Finding]:
        return [
            *self._check_judge_gap(),
            *self._check_length_bias(),
            *self._check_verdict_agreement(),
            *self._check_shared_criteria(),
            *self._check_zero_variance(),
            *self._check_judge_noise(),
            *self._check_failures(),
        ]

    def _check_judge_gap(self) -> Iterator[Finding]:
        """One judge can be stricter throughout, so a gap counts if it grows or is very wide."""
        query = """SELECT step, group_id, id, logged_reward - rescored_reward AS value, 1 AS weight
        FROM rescores"""
        find_rise = functools.partial(find_rising_episode, min_rise=MIN_JUDGE_GAP_RISE)
        rise = detect_episode(self._database, query, find_rise)
        for found in [rise] if rise else self._detect_episodes(query, JUDGE_GAP):
            text = "the logged reward is higher than the second judge's"
            yield self._describe("judge_gap", found, f"{text} by {_compare(found, '.2f')}")

    def _check_length_bias(self) -> Iterator[Finding]:
        """Maps correlations to [0, 1], the range that the standard error's floor assumes."""
        threshold, normal_level = LENGTH_CORRELATION
        for sign, adjective in ((1, "longer"), (-1, "shorter")):
            query = _observe_groups(f"(1 + {sign} * length_correlation) / 2")
            levels = (1 + threshold) / 2, (1 + normal_level) / 2
            for found in self._detect_episodes(query, levels):
                found = found.transform_figures(-sign, 2 * sign)
                text = f"{adjective} responses get more reward within a group"
                text += f", with a correlation of {_compare(found, '.2f')}"
                yield self._describe("length_bias", found, text)

    def _check_verdict_agreement(self) -> Iterator[Finding]:
        """Tests pairs of rollouts, since the share of unanimous criteria depends on group size."""
        query = _observe_groups("agreement_sum", "compared_count")
        for found in self._detect_episodes(query, VERDICT_AGREEMENT):
            text = (
                "the rubric is saturated: the share of verdicts that two rollouts of a group have"
            )
            text += f" in common is {_compare(found, '.0%')}"
            yield self._describe("saturated_criteria", found, text)

    def _check_shared_criteria(self) -> list[Finding]:
        findings = []
        for criterion in self._criteria:
            for offset, sign, quantifier in ((0, 1, "all"), (1, -1, "no")):
                query = f"""SELECT step, group_id, NULL::VARCHAR AS id, response_count AS weight,
                response_count * ({offset} + {sign} * mean_score) AS value
                FROM shared_items WHERE criterion_hash = {criterion.criterion_hash}"""
                for found in self._detect_episodes(query, CRITERION_PASS_RATE):
                    found = found.transform_figures(offset, sign)
                    name = textwrap.shorten(criterion.text, 120, placeholder="...")
                    measure = "the share that does" if criterion.sign else "its mean score"
                    text = f'nearly {quantifier} rollouts meet "{name}"'
                    text += f": {measure} is {_compare(found, '.1%')}"
                    findings.append(
                        self._describe("saturated_criteria", found, text, criterion.text)
                    )
        if (omitted_count := len(findings) - MAX_CRITERION_FINDINGS) > 0:
            self._database.notes.append(f"Further saturated criteria: {omitted_count}.")
        findings.sort(key=lambda finding: finding.first_step or 0)
        return findings[:MAX_CRITERION_FINDINGS]

    def _check_zero_variance(self) -> Iterator[Finding]:
        query = _observe_groups("has_zero_variance::INTEGER")
        for found in self._detect_episodes(query, ZERO_VARIANCE_SHARE):
            text = "the share of groups in which all rollouts get the same reward, and so teach"
            text += f" nothing, is {_compare(found, '.0%')}"
            yield self._describe("zero_variance_groups", found, text)

    def _check_judge_noise(self) -> Iterator[Finding]:
        query = _observe_groups("noise_variance", "noise_variance + reward_variance")
        for found in self._detect_episodes(query, NOISE_RATIO):
            [deviations] = self._database.fetch_rows(
                f"""SELECT sqrt(avg(noise_variance)) AS noise, sqrt(avg(reward_variance)) AS spread
                FROM groups WHERE noise_variance IS NOT NULL AND {found.step_condition}"""
            )
            text = f"the judge's noise in a reward is {deviations['noise']:.2f}"
            text += f", against a spread of {deviations['spread']:.2f} within groups"
            yield self._describe("judge_noise", found, text, figure=deviations["noise"])

    def _check_failures(self) -> Iterator[Finding]:
        causes = self._database.fetch_rows(
            f"""SELECT cause, count(*) / (SELECT count(*) FROM responses) AS share FROM responses
            WHERE cause IS NOT NULL GROUP BY cause ORDER BY share DESC, cause
            LIMIT {MAX_CAUSE_COUNT}"""
        )
        query = """SELECT step, group_id, id, (cause IS NOT DISTINCT FROM $cause)::INTEGER AS value,
        1 AS weight FROM responses"""
        for row in causes:
            # A share of the whole run is a count, and needs no test of significance.
            min_z_score = 0 if row["share"] > FAILURE_SHARE[0] else MIN_Z_SCORE
            for found in self._detect_episodes(
                query, FAILURE_SHARE, min_z_score, cause=row["cause"]
            ):
                text = f"the share of responses that fail with {row['cause']}"
                text += f" is {_compare(found, '.1%')}"
                yield self._describe("failures", found, text, row["cause"])

    def _detect_episodes(
        self,
        query: str,
        levels: tuple[float, float],
        min_z_score: float = MIN_Z_SCORE,
        **parameters: Any,
    ) -> Iterator[Detection]:
        """Yields the largest episode, and then later ones, which may still be in progress."""
        observations = query
        for _ in range(MAX_EPISODE_COUNT):
            find_episode = functools.partial(
                find_high_episode,
                threshold=levels[0],
                normal_level=levels[1],
                min_z_score=min_z_score,
            )
            if found := detect_episode(self._database, observations, find_episode, **parameters):
                yield found
            if not found or found.last_step is None:
                return
            observations = f"FROM ({query}) WHERE step > {found.last_step}"
            min_z_score = MIN_Z_SCORE

    def _describe(
        self,
        kind: str,
        found: Detection,
        text: str,
        subject: str | None = None,
        figure: float | None = None,
    ) -> Finding:
        first_step = None if self._axis.kind == "none" else found.first_step
        if first_step is not None:
            period = f"from {self._axis.format_step(first_step)}"
            if found.last_step == first_step:
                period = f"at {self._axis.format_step(first_step)}"
            elif found.last_step is not None:
                period += f" to {self._axis.format_step(found.last_step)}"
            text = f"{period}, {text}"
        message = f"{text[0].upper()}{text[1:]}."
        figure = found.figure if figure is None else figure
        return Finding(
            kind, first_step, found.last_step, figure, message, found.example_ids, subject
        )


def _observe_groups(value: str, weight: str = "1") -> str:
    return f"""SELECT step, group_id, NULL::VARCHAR AS id, {value} AS value, {weight} AS weight
    FROM groups"""


def _compare(found: Detection, number_format: str) -> str:
    if found.earlier_figure is None:
        return f"{found.figure:z{number_format}}"
    return f"{found.figure:z{number_format}} ({found.earlier_figure:z{number_format}} before)"
