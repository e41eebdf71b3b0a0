"""Handle one request, independently of its transport. Every failure becomes a result."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Hashable

import structlog

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics import items, limits, validation
from rubricd.rubrics.chat_templates import get_rendered_text
from rubricd.rubrics.errors import DeadlineError, StatusError, UnavailableError
from rubricd.rubrics.rollouts import mark_thinking
from rubricd.rubrics.thinking import extract_answer
from rubricd.runtime import metrics
from rubricd.server.judging import Judging
from rubricd.server.outcome_cache import OutcomeCache
from rubricd.server.ranking import Ranker
from rubricd.server.result_recorder import RequestRecorder, ResultRecorder
from rubricd.server.reward_log import RewardLog
from rubricd.server.rubric_resolver import RubricResolver
from rubricd.server.scheduler.broker import Broker
from rubricd.server.scheduler.jobs import QueueKey

log = structlog.get_logger()

# Takes one field of an Event, such as `result=...`.
Emit = Callable[..., None]


class ResultCollector:
    """Ensures that each response of a request gets exactly one result."""

    def __init__(self, request: api.ScoreRequest, emit: Emit) -> None:
        self.rubric_key = ""
        # Set once the request is known to be well-formed. A malformed one has no rollouts to log.
        self.recorder: RequestRecorder | None = None
        # A request with no responses, or with too many, is refused in one result.
        count = len(request.responses)
        self._response_count = count if 1 <= count <= limits.MAX_RESPONSES else 1
        self._pending_indexes = set(range(self._response_count))
        self._request = request
        self._emit = emit
        self._start_time = time.monotonic()
        # With a ranking goal, results are gathered here and sent together.
        self.ranking = api.Ranking() if request.goal else None

    def add(self, result: api.Result) -> None:
        self._pending_indexes.remove(result.index)
        status = api.Status.Name(result.status).removeprefix("STATUS_").lower()
        metrics.RESULTS.labels(status, result.error.code).inc()
        metrics.LATENCY.observe(time.monotonic() - self._start_time)
        if result.status == api.STATUS_OK:
            metrics.SCORES.labels(result.judge, result.judge_name).observe(result.normalized)
            if result.forced_verdict:
                metrics.FORCED_VERDICTS.labels(result.judge).inc()
            if result.truncated:
                metrics.TRUNCATED_ANSWERS.labels(result.judge).inc()
        if self.recorder:
            self.recorder.record_result(result, status)
        log.debug("result", request_id=self._request.id, index=result.index, status=status)
        if self.ranking is not None:
            self.ranking.episodes.append(result)
            return
        self._emit(result=result)
        if not self._request.results_only:
            self._emit(
                progress=api.Progress(
                    done=self._response_count - len(self._pending_indexes),
                    total=self._response_count,
                )
            )

    def fail(self, index: int, failure: StatusError) -> None:
        key = self.rubric_key
        self.add(
            api.Result(index=index, status=failure.status, error=failure.error, rubric_key=key)
        )

    def fail_remaining(self, failure: StatusError) -> None:
        for index in sorted(self._pending_indexes):
            self.fail(index, failure)

    def close(self) -> None:
        if self.ranking is not None:
            self.ranking.episodes.sort(key=lambda result: result.index)
            self._emit(ranking=self.ranking)


class Handler:
    def __init__(
        self, broker: Broker, rubrics: RubricResolver, reward_log: RewardLog | None = None
    ) -> None:
        self._broker = broker
        self._rubrics = rubrics
        self._cache = OutcomeCache()
        self._recorder = ResultRecorder(reward_log)

    async def answer(self, request: limits.Request, caller: Hashable, emit: Emit) -> None:
        log.debug("request", request_id=request.id[: limits.MAX_ID_LENGTH])
        try:
            if isinstance(request, api.RubricRequest):
                async with _guard_request(request):
                    emit(
                        rubric=await self._handle_rubric_request(
                            request, QueueKey(caller, request.background)
                        )
                    )
            else:
                await self._handle_score_request(request, QueueKey(caller), emit)
        except StatusError as failure:
            refuse(request, failure, emit)

    async def _handle_rubric_request(
        self, request: api.RubricRequest, queue_key: QueueKey
    ) -> api.RubricReply:
        messages = validation.get_prompt_messages(request)
        if request.lookup_only:
            return await self._rubrics.find_rubric(request.namespace, messages)
        return _count_rubric_source(
            await self._rubrics.resolve_rubric(request.namespace, messages, request.id, queue_key)
        )

    async def _handle_score_request(
        self, request: api.ScoreRequest, queue_key: QueueKey, emit: Emit
    ) -> None:
        results = ResultCollector(request, emit)
        try:
            async with _guard_request(request):
                await self._judge_responses(
                    request, queue_key, results, None if request.results_only else emit
                )
        except StatusError as failure:
            results.fail_remaining(failure)
        results.close()

    async def _judge_responses(
        self,
        request: api.ScoreRequest,
        queue_key: QueueKey,
        results: ResultCollector,
        emit: Emit | None,
    ) -> None:
        caller_rubric = items.validate_rubric(request.rubric) if request.rubric else None
        messages = validation.get_prompt_messages(request)
        answers: dict[int, bytes] = {}
        results.recorder = RequestRecorder(self._recorder, request, messages, answers)
        results.recorder.encoder.set_rubric(caller_rubric)
        answers |= _serialize_answers(request, results)
        if not answers:
            return
        if caller_rubric:
            reply = api.RubricReply(
                status=api.STATUS_OK, rubric=caller_rubric, source=api.SOURCE_CALLER
            )
        else:
            reply = await self._rubrics.resolve_rubric(
                request.namespace, messages, request.id, queue_key
            )
        results.rubric_key = _count_rubric_source(reply).rubric.key
        results.recorder.encoder.set_rubric(reply.rubric)
        if emit:
            emit(rubric=reply)
        judging = Judging(
            request, messages, reply.rubric, answers, queue_key, self._broker, self._cache, emit
        )
        ranker = Ranker(judging, reply.rubric, answers) if request.goal else None
        if ranker:
            await _rank_responses(request, ranker, results)
            return

        def on_response(index: int) -> None:
            results.add(judging.build_result(index))
            del judging.outcomes[index]

        samples = range(request.samples or 1)
        await judging.judge_responses(
            [index for index in judging.outcomes for _ in samples], on_response
        )


async def _rank_responses(
    request: api.ScoreRequest, ranker: Ranker, results: ResultCollector
) -> None:
    try:
        best, pair = await ranker.rank(request.samples, request.goal == api.GOAL_PAIR)
    finally:  # a timeout fails only the responses that it interrupts
        for result in ranker.results():
            results.add(result)
    assert results.ranking is not None
    pair_message = api.Pair(**dataclasses.asdict(pair)) if pair else None
    results.ranking.MergeFrom(api.Ranking(best=best, pair=pair_message))


def refuse(request: limits.Request, failure: StatusError, emit: Emit) -> None:
    """Answer all of a request with one failure."""
    if isinstance(request, api.RubricRequest):
        emit(rubric=api.RubricReply(status=failure.status, error=failure.error))
    else:
        results = ResultCollector(request, emit)
        results.fail_remaining(failure)
        results.close()


@contextlib.asynccontextmanager
async def _guard_request(request: limits.Request) -> AsyncIterator[None]:
    """Validates the request, applies its timeout, and converts every exception to `StatusError`."""
    validation.validate_request(request)
    try:
        async with asyncio.timeout(request.timeout or None):
            yield
    except StatusError:
        raise
    except TimeoutError:
        message = f"request exceeded timeout={request.timeout:g} s"
        raise DeadlineError("timeout", message) from None
    except Exception as error:
        log.exception("request crashed", request_id=request.id)
        raise UnavailableError("internal", f"the frontend raised {type(error).__name__}") from None


def _serialize_answers(request: api.ScoreRequest, results: ResultCollector) -> dict[int, bytes]:
    """Each response's steps and answer as a serialized Task. Those with no answer fail now."""
    thinking = request.thinking if request.HasField("thinking") else None
    rendered_prompt = get_rendered_text(request.prompt)
    answers = {}
    for index, response in enumerate(request.responses):
        try:
            steps = validation.get_steps(request, index)
            size = limits.measure_response(steps, response)
            limits.check_size("response", size, limits.MAX_RESPONSE_BYTES)
            # The end of a rendered prompt describes only the turn that directly follows it.
            text = mark_thinking(response, False, thinking, "" if steps else rendered_prompt)
            task = queue.Task(steps=steps, answer=extract_answer(text, thinking))
            answers[index] = task.SerializeToString()
        except StatusError as failure:
            results.fail(index, failure)
    return answers


def _count_rubric_source(reply: api.RubricReply) -> api.RubricReply:
    metrics.RUBRICS.labels(api.Source.Name(reply.source).removeprefix("SOURCE_").lower()).inc()
    return reply
