"""Convert a record to requests, and the replies to those requests to the record's events."""

import copy
import itertools
import numbers
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import items, limits, records, results, rows, validation
from rubricd.rubrics.chat_templates import parse_prompt
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.fields import get_field
from rubricd.rubrics.judge_identity import JUDGE_CHANGED
from rubricd.rubrics.judge_pin import JudgePin
from rubricd.rubrics.logged_records import get_thinking
from rubricd.rubrics.results import Event, Pair, Progress, Ranking, Result, Rubric
from rubricd.rubrics.rollouts import Rollout, parse_rollout

# A record with more than this is sent in several requests, so that no message is too large.
MAX_CHUNK_RESPONSES = 256
MAX_CHUNK_BYTES = 4 * limits.MIB

Deliver = Callable[[Event], None]


@dataclass(frozen=True)
class RequestOptions:
    """The options that all records of one call share."""

    samples: int | None = None
    thinking: bool | None = None
    namespace: str | None = None
    timeout: float | None = None
    results_only: bool = False
    goal: "api.Goal.ValueType" = api.GOAL_UNSPECIFIED
    lookup_only: bool = False
    background: bool = False
    judge: str | None = None
    run: str | None = None
    step: int | None = None
    judge_pin: JudgePin = field(default_factory=JudgePin)


class PendingRecord:
    """A record in flight. Every error is delivered as an event, and none is raised."""

    def __init__(
        self, record: Any, position: int, options: RequestOptions, deliver: Deliver
    ) -> None:
        self.id: Any = position
        self.position = position
        self.options = options
        self.chunks: list[RequestChunk] = []
        self._deliver = deliver

    def receive(self, chunk: "RequestChunk", event: api.Event) -> None:
        raise NotImplementedError

    def fail(self, chunk: "RequestChunk", failure: StatusError) -> None:
        """Delivers `failure` for each unanswered response of `chunk`."""
        raise NotImplementedError

    def _read_record(self, record: Any) -> rows.Row:
        """Validates the record's type, and takes its id if it has one."""
        if isinstance(record, StatusError):  # a file reader's placeholder for an unreadable record
            raise record
        if not isinstance(record, Mapping):
            raise InvalidError(
                "record", f"must be an object with a prompt, not {type(record).__name__}"
            )
        if (record_id := get_field(record, "id")) is not None:
            records.check_nesting(record_id, "id")
            self.id = record_id
        return record

    def _send_event(self, kind: str, **fields: Any) -> None:
        self._deliver(Event(kind, self.position, self.id, **fields))

    def _set_common_fields(self, request: limits.Request, record: rows.Row, prompt: Any) -> None:
        """Sets the fields that both kinds of request have. `prompt` is the record's base prompt."""
        rows.check_single_prompt(record, prompt)
        request.messages.extend(parse_prompt(rows.complete_prompt(prompt, record)))
        validation.get_prompt_messages(request)
        if self.options.namespace is not None:
            request.namespace = records.require_text(self.options.namespace, "namespace")
        if self.options.timeout is not None:
            if not isinstance(self.options.timeout, numbers.Real):
                raise InvalidError("timeout", "must be a number of seconds")
            request.timeout = float(self.options.timeout)


class RequestChunk:
    """One request on the wire."""

    def __init__(self, record: PendingRecord, request: limits.Request, indexes: list[int]) -> None:
        """`indexes` maps each of the request's responses to its index in the record."""
        validation.validate_request(request)
        request.id = self.id = uuid.uuid4().hex[:20]
        self.record = record
        self.request = request
        self.indexes = indexes
        self.unanswered = set(indexes)
        self.cost = limits.estimate_request_cost(request)
        self.expires_at = time.monotonic() + request.timeout if request.timeout else None
        self.waiting_since = time.monotonic()
        self.resend_count = 0

    def build_request(self) -> limits.Request:
        """Returns the request with only its unanswered responses and its remaining timeout."""
        if isinstance(self.request, api.ScoreRequest) and len(self.unanswered) < len(self.indexes):
            unanswered = {
                index: Rollout(validation.get_steps(self.request, i), self.request.responses[i])
                for i, index in enumerate(self.indexes)
                if index in self.unanswered
            }
            self.indexes = list(unanswered)
            self.request = _replace_responses(self.request, list(unanswered.values()))
        if self.expires_at:
            self.request.timeout = max(self.expires_at - time.monotonic(), 0.001)
        return self.request


class PendingRubricRecord(PendingRecord):
    def __init__(
        self, record: Any, position: int, options: RequestOptions, deliver: Deliver
    ) -> None:
        super().__init__(record, position, options, deliver)
        request = api.RubricRequest(lookup_only=options.lookup_only, background=options.background)
        try:
            record = self._read_record(record)
            responses = rows.list_present_responses(record)
            prompt = rows.find_answered_prompt(record, responses).prompt
            self._set_common_fields(request, record, prompt)
            self.chunks.append(RequestChunk(self, request, [0]))
        except StatusError as failure:
            self._deliver_rubric(api.RubricReply(status=failure.status, error=failure.error))

    def receive(self, chunk: RequestChunk, event: api.Event) -> None:
        chunk.unanswered.clear()
        self._deliver_rubric(event.rubric)

    def fail(self, chunk: RequestChunk, failure: StatusError) -> None:
        reply = api.RubricReply(status=failure.status, error=failure.error)
        self.receive(chunk, api.Event(rubric=reply))

    def _deliver_rubric(self, reply: api.RubricReply) -> None:
        self._send_event("rubric", rubric=results.convert_rubric(reply), last=True)


class PendingScoreRecord(PendingRecord):
    def __init__(
        self, record: Any, position: int, options: RequestOptions, deliver: Deliver
    ) -> None:
        super().__init__(record, position, options, deliver)
        self._response_count = 1
        self._result_count = 0
        self._has_rubric = False
        self._ranking = Ranking(self.id, None, []) if options.goal else None
        try:
            record = self._read_record(record)
            if (thinking := get_thinking(record, options.thinking)) is not options.thinking:
                self.options = options = replace(options, thinking=thinking)
            responses = rows.find_responses(record)
            self._response_count = len(responses)
            rubric = _parse_record_rubric(record)
            task = rows.find_answered_prompt(record, responses)
            template = self._build_template(record, task.prompt, rubric)
            rollouts, errors = _partition_responses(task, options.thinking)
            self.chunks = [
                RequestChunk(self, *part) for part in self._split_request(template, rollouts)
            ]
        except StatusError as failure:
            errors = dict.fromkeys(range(self._response_count), failure)
        for index, error in errors.items():
            self._fail_response(index, error)

    def receive(self, chunk: RequestChunk, event: api.Event) -> None:
        kind = event.WhichOneof("event")
        if kind == "result":
            self._accept_result(chunk, event.result)
        elif kind == "judgment":
            message = event.judgment
            index, judgment = chunk.indexes[message.index], results.convert_judgment(message)
            self._send_event(kind, index=index, sample=message.sample, judgment=judgment)
        elif kind == "tool_call":
            call = results.convert_tool_call(event.tool_call)
            index = chunk.indexes[event.tool_call.index]
            self._send_event(kind, index=index, sample=call.sample, tool_call=call)
        elif kind == "rubric" and not self._has_rubric:
            self._has_rubric = True
            self._send_event(kind, rubric=results.convert_rubric(event.rubric))
        elif kind == "ranking":
            self._accept_ranking(chunk, event.ranking)

    def fail(self, chunk: RequestChunk, failure: StatusError) -> None:
        unanswered, chunk.unanswered = sorted(chunk.unanswered), set()
        for index in unanswered:
            self._fail_response(index, failure)

    def _build_template(
        self, record: rows.Row, prompt: Any, rubric: list[api.RubricItem]
    ) -> api.ScoreRequest:
        """Returns the record's request without its responses."""
        options = self.options
        request = api.ScoreRequest(
            rubric=rubric, results_only=options.results_only, goal=options.goal
        )
        self._set_common_fields(request, record, prompt)
        if options.samples is not None:
            if options.samples not in range(1, limits.MAX_SAMPLES + 1):
                raise InvalidError(
                    "samples", f"must be a whole number from 1 to {limits.MAX_SAMPLES}"
                )
            request.samples = int(options.samples)
        if options.thinking is not None:
            if options.thinking not in (True, False):
                raise InvalidError("thinking", "must be True, False or None")
            request.thinking = bool(options.thinking)
        if options.judge is not None:
            request.judge = records.require_text(options.judge, "judge")
        if options.run is not None:
            request.run = records.require_text(options.run, "run")
        if options.step is not None:
            if not isinstance(options.step, numbers.Integral) or not 0 <= int(options.step) < 2**63:
                raise InvalidError("step", "must be a whole number, and not negative")
            request.step = int(options.step)
        request.reference = rows.find_reference(record)
        return request

    def _split_request(
        self, template: api.ScoreRequest, rollouts: dict[int, Rollout]
    ) -> Iterator[tuple[api.ScoreRequest, list[int]]]:
        sizes = [limits.measure_response(*rollout) + 24 for rollout in rollouts.values()]
        if self._ranking:  # responses are ranked together, so they share one request
            max_bytes = limits.MAX_MESSAGE_BYTES - template.ByteSize() - limits.MIB
            limits.check_size("list of responses", sum(sizes), max_bytes)
            parts = [0] * len(rollouts)
        else:
            ends = enumerate(itertools.accumulate(sizes))
            parts = [n // MAX_CHUNK_RESPONSES + end // MAX_CHUNK_BYTES for n, end in ends]
        pairs = zip(parts, rollouts, strict=True)
        for _, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
            indexes = [index for _, index in group]
            yield _replace_responses(template, [rollouts[index] for index in indexes]), indexes

    def _accept_ranking(self, chunk: RequestChunk, message: api.Ranking) -> None:
        assert self._ranking
        if message.HasField("best"):
            self._ranking.best = chunk.indexes[message.best]
        if message.HasField("pair"):
            pair = message.pair
            self._ranking.pair = Pair(
                chunk.indexes[pair.chosen],
                chunk.indexes[pair.rejected],
                pair.chosen_score,
                pair.rejected_score,
                pair.chosen_samples,
                pair.rejected_samples,
            )
        for episode in message.episodes:
            self._accept_result(chunk, episode)

    def _accept_result(self, chunk: RequestChunk, message: api.Result) -> None:
        index = chunk.indexes[message.index]
        if index in chunk.unanswered:
            chunk.unanswered.remove(index)
            result = self.options.judge_pin.check(results.convert_result(message, self.id, index))
            if self._ranking and result.error and result.error.code == JUDGE_CHANGED:
                self._ranking.best = self._ranking.pair = None
            self._deliver_result(result)

    def _fail_response(self, index: int, failure: StatusError) -> None:
        message = api.Result(status=failure.status, error=failure.error)
        self._deliver_result(results.convert_result(message, self.id, index))

    def _deliver_result(self, result: Result) -> None:
        self._result_count += 1
        last = self._result_count == self._response_count
        if self._ranking:
            self._ranking.episodes.append(result)
            if last:
                self._ranking.id = self.id
                self._ranking.episodes.sort(key=lambda episode: episode.index)
                self._send_event("ranking", ranking=self._ranking, last=True)
        elif self.options.results_only:
            self._send_event("result", index=result.index, result=result, last=last)
        else:
            self._send_event("result", index=result.index, result=result)
            self._send_event(
                "progress", progress=Progress(self._result_count, self._response_count), last=last
            )


def _parse_record_rubric(record: rows.Row) -> list[api.RubricItem]:
    """Returns no items if the record has no rubric. The record may have a `Rubric` result."""
    if isinstance(result := get_field(record, "rubrics"), Rubric):
        if error := result.error:
            status = api.Status.Value(f"STATUS_{result.status.upper()}")
            message = f"the rubric that was passed had failed: {error.message}"
            raise StatusError(status, error.code, message, error.field or "")
        record = {"rubrics": result.items}
    if (entries := rows.find_rubric(record)) is None:
        return []
    rubric = records.parse_rubric_items(entries)
    items.validate_rubric(rubric, "rubrics")
    return rubric


def _partition_responses(
    task: rows.AnsweredPrompt, thinking: bool | None
) -> tuple[dict[int, Rollout], dict[int, StatusError]]:
    """Returns, by index, the responses that can be sent and the errors of the others."""
    rollouts, errors = {}, {}
    for index, response in enumerate(task.responses):
        try:
            if isinstance(response, StatusError):  # as in `PendingRecord._read_record`
                raise response
            name = f"responses[{index}]" if len(task.responses) > 1 else "response"
            rollout = parse_rollout(response, thinking, name, task.rendered_prompt)
            limits.check_size(
                "response", limits.measure_response(*rollout), limits.MAX_RESPONSE_BYTES
            )
            rollouts[index] = rollout
        except StatusError as failure:
            errors[index] = failure
    return rollouts, errors


def _replace_responses(template: api.ScoreRequest, rollouts: list[Rollout]) -> api.ScoreRequest:
    request = copy.copy(template)
    request.responses[:] = [rollout.text for rollout in rollouts]
    request.ClearField("steps")
    for index, rollout in enumerate(rollouts):
        if rollout.steps:
            request.steps[index].messages.extend(rollout.steps)
    return request
