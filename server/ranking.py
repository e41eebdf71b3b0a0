"""Run a ranking's rounds of judgments. `rubrics/ranking.py` decides what each one holds.

A response has a score only if all of its judgments are valid. One that is unscorable is no
longer a candidate. If a judgment fails for any other reason, nothing is chosen.
"""

import asyncio
from collections.abc import Iterator, Mapping

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.ranking import AdaptiveRanker, Choice, Scores, select_by_mean
from rubricd.rubrics.scoring import compute_score
from rubricd.server.judging import Judging


class Ranker:
    def __init__(self, judging: Judging, rubric: api.Rubric, answers: Mapping[int, bytes]) -> None:
        self._judging = judging
        self._items = list(rubric.items)
        # Identical answers would share their jobs, so the first of them stands for them all.
        first_by_answer: dict[bytes, int] = {}
        self._first_indexes = {
            index: first_by_answer.setdefault(text, index) for index, text in answers.items()
        }
        self._scores: Scores = {}
        # The responses that the current round has not finished.
        self._waiting = set(first_by_answer.values())
        self._is_incomplete = False

    async def rank(self, samples: int, pairs: bool) -> Choice:
        """With `samples` 0, each response is judged as often as it needs."""
        await self._judge([index for index in sorted(self._waiting) for _ in range(samples or 1)])
        if self._is_incomplete:
            return Choice()
        if samples or self._is_judge_deterministic():
            return select_by_mean(self._scores, pairs)
        ranker = AdaptiveRanker(self._scores, pairs)
        for indexes in ranker.iterate_rounds():
            await self._judge(indexes)
            if self._is_incomplete:
                return Choice()
        return ranker.choice

    def results(self) -> Iterator[api.Result]:
        """One for each response that is not waiting for a judgment."""
        for index, first_index in self._first_indexes.items():
            if first_index in self._waiting:
                continue
            result = self._judging.result_builder.build_result(
                index, self._list_outcomes(first_index)
            )
            if index != first_index:
                result.usage.Clear()
            yield result

    async def _judge(self, indexes: list[int]) -> None:
        self._waiting = set(indexes)
        try:
            await self._judging.judge_responses(indexes, self._record_outcomes)
        except asyncio.CancelledError:
            # If time ran out just as the round ended, the results must still show that it did.
            self._waiting = self._waiting or set(indexes)
            raise

    def _record_outcomes(self, index: int) -> None:
        self._waiting.remove(index)
        outcomes = self._list_outcomes(index)
        status = max(outcome.status for outcome in outcomes)
        if status == api.STATUS_OK:
            self._scores[index] = [
                compute_score(self._items, outcome).normalized for outcome in outcomes
            ]
        else:
            self._scores.pop(index, None)
            self._is_incomplete |= status != api.STATUS_UNSCORABLE

    def _list_outcomes(self, index: int) -> list[queue.Outcome]:
        return [outcome for _, outcome in sorted(self._judging.outcomes[index].items())]

    def _is_judge_deterministic(self) -> bool:
        outcomes = (self._judging.outcomes[index][0] for index in self._scores)
        return all(outcome.is_deterministic for outcome in outcomes)
