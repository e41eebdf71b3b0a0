"""The judgments of one request: one job per response and sample, and their outcomes."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics import items
from rubricd.rubrics.errors import OUTAGE_STATUSES
from rubricd.rubrics.judge_identity import make_judge_changed_error
from rubricd.rubrics.roles import format_role
from rubricd.rubrics.scoring import ResultBuilder, get_judge_identity
from rubricd.server.outcome_cache import OutcomeCache
from rubricd.server.scheduler.broker import Broker
from rubricd.server.scheduler.jobs import Job, QueueKey


class JobWaiter:
    """The `Waiter` for one sample of one response."""

    __slots__ = ("index", "judging", "key", "queue_key", "sample")

    def __init__(self, judging: Judging, key: bytes, index: int, sample: int) -> None:
        self.judging = judging
        self.key = key
        self.index = index
        self.sample = sample
        self.queue_key = judging.queue_key

    def on_tool_call(self, call: api.ToolCall) -> None:
        if self.judging.emit:
            indexed_call = api.ToolCall(index=self.index, sample=self.sample)
            indexed_call.MergeFrom(call)
            self.judging.emit(tool_call=indexed_call)

    def on_outcome(self, outcome: queue.Outcome) -> None:
        try:
            self.judging.record_outcome(self, outcome)
        except Exception as error:  # must not propagate into the broker, which serves all requests
            self.judging.complete_round(error)


class Judging:
    def __init__(
        self,
        request: api.ScoreRequest,
        messages: Sequence[api.Message],
        rubric: api.Rubric,
        answers: Mapping[int, bytes],
        queue_key: QueueKey,
        broker: Broker,
        cache: OutcomeCache,
        emit: Callable[..., None] | None,
    ) -> None:
        """`answers` maps each response index to that response's part of a serialized `Task`.

        `emit`, if given, receives each tool call and judgment on arrival.
        """
        self.queue_key = queue_key
        self.emit = emit
        self.result_builder = ResultBuilder(rubric)
        # The outcomes received so far, by response index and then by sample number.
        self.outcomes: dict[int, dict[int, queue.Outcome]] = {index: {} for index in answers}
        self._request_id = request.id
        self._role = format_role(request.judge, items.get_rubric_kind(rubric.items))
        self._broker = broker
        self._cache = cache
        self._first_judge: queue.Model | None = None
        task = queue.Task(messages=messages, rubric=rubric.items, reference=request.reference)
        self._shared_task = task.SerializeToString()
        self._shared_task_hash = hashlib.sha256(f"{self._role}\0".encode() + self._shared_task)
        self._answers = answers
        self._sample_counts = dict.fromkeys(answers, 0)
        self._pending_waiters: set[JobWaiter] = set()
        self._completion: asyncio.Future[None] | None = None
        self._on_response: Callable[[int], None] | None = None

    async def judge_responses(
        self, indexes: Iterable[int], on_response: Callable[[int], None] | None = None
    ) -> None:
        """Judges one new sample per occurrence of an index in `indexes`, and waits for all.

        `on_response` is called with an index as soon as all of its samples have outcomes.
        """
        self._on_response = on_response
        waiters = [self._create_waiter(index) for index in indexes]
        self._pending_waiters = set(waiters)
        self._completion = asyncio.get_running_loop().create_future()
        model = self._broker.dispatcher.worker_registry.models.get(self._role)
        try:
            for waiter in waiters:
                if outcome := self._cache.find_outcome(self._request_id, waiter.key, model):
                    self.record_outcome(waiter, outcome)
                else:
                    task = self._shared_task, self._answers[waiter.index]
                    self._broker.submit(Job(waiter.key, self._role, self._request_id, task), waiter)
            if self._pending_waiters:
                await self._completion
        finally:
            for waiter in self._pending_waiters:
                self._broker.withdraw(waiter.key, waiter)
            for index in {waiter.index for waiter in self._pending_waiters} & self.outcomes.keys():
                self._cache_valid_samples(index)
            self._pending_waiters, self._on_response = set(), None

    def build_result(self, index: int) -> api.Result:
        samples = self.outcomes[index]
        return self.result_builder.build_result(
            index, [samples[number] for number in sorted(samples)]
        )

    def _cache_valid_samples(self, index: int) -> None:
        """Caches the valid samples of response `index`, so that a retry judges only the rest."""
        for sample, outcome in self.outcomes[index].items():
            self._cache.add_partial_outcome(self._compute_job_key(index, sample), outcome)

    def record_outcome(self, waiter: JobWaiter, outcome: queue.Outcome) -> None:
        self._pending_waiters.remove(waiter)
        self._cache.add_outcome(self._request_id, waiter.key, outcome)
        outcome = self._check_judge(outcome)
        samples = self.outcomes[waiter.index]
        samples[waiter.sample] = outcome
        if self.emit and outcome.status == api.STATUS_OK:
            for judgment in self.result_builder.build_judgments(
                outcome.scores, outcome.explanations
            ):
                judgment.index, judgment.sample = waiter.index, waiter.sample
                self.emit(judgment=judgment)
        if len(samples) == self._sample_counts[waiter.index]:
            if any(sample.status in OUTAGE_STATUSES for sample in samples.values()):
                self._cache_valid_samples(waiter.index)
            if self._on_response:
                self._on_response(waiter.index)
        if not self._pending_waiters:
            self.complete_round()

    def complete_round(self, error: Exception | None = None) -> None:
        """Makes `judge_responses` return, or raise `error`."""
        if not self._completion or self._completion.done():
            return
        if error:
            self._completion.set_exception(error)
        else:
            self._completion.set_result(None)

    def _create_waiter(self, index: int) -> JobWaiter:
        sample = self._sample_counts[index]
        self._sample_counts[index] += 1
        return JobWaiter(self, self._compute_job_key(index, sample), index, sample)

    def _compute_job_key(self, index: int, sample: int) -> bytes:
        digest = self._shared_task_hash.copy()
        digest.update(self._answers[index])
        return digest.digest() + sample.to_bytes(4)

    def _check_judge(self, outcome: queue.Outcome) -> queue.Outcome:
        """Returns `outcome`, or a `judge_changed` failure if its judge differs from the first."""
        if outcome.status != api.STATUS_OK:
            return outcome
        self._first_judge = self._first_judge or outcome.model
        if outcome.model == self._first_judge:
            return outcome
        first_identity, current_identity = map(
            get_judge_identity, (self._first_judge, outcome.model)
        )
        failure = make_judge_changed_error(first_identity, current_identity)
        return queue.Outcome(status=failure.status, error=failure.error, usage=outcome.usage)
