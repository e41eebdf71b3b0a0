"""Pass each result once to the live signals and to the reward log.

Three hashes identify a result, and every frontend computes the same ones:

- `group_key` covers the run, the step and all that the request says about the task.
- `response_key` covers the response as it was sent. A retry, which is a new request, repeats both.
- `id` covers those two, the request's id, and how many identical responses of the request are still
  unanswered. A resend keeps the request's id and omits the answered responses, which changes the
  indexes of the others but not that count.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.runtime import metrics
from rubricd.server.live_signals import LiveSignals
from rubricd.server.reward_log import RewardLog
from rubricd.server.reward_log_lines import LineEncoder, ResponseKeys

KEY_LENGTH = 24
# At least this many recent results are remembered. The audit removes any later repeat by its `id`.
MIN_RECENT_COUNT = 1 << 16


class ResultRecorder:
    """The state that all requests of a frontend share."""

    def __init__(self, reward_log: RewardLog | None) -> None:
        self.reward_log = reward_log
        self.signals = LiveSignals()
        metrics.ZERO_VARIANCE_SHARE.set_function(self.signals.compute_zero_variance_share)
        metrics.LENGTH_CORRELATION.set_function(self.signals.compute_length_correlation)
        self._recent_hashes: set[int] = set()
        self._older_hashes: set[int] = set()

    def add_if_new(self, result_id: str, status: str) -> bool:
        """Returns False for a result that a resent request has repeated."""
        value = hash((result_id, status))
        if value in self._recent_hashes or value in self._older_hashes:
            return False
        if len(self._recent_hashes) >= MIN_RECENT_COUNT:
            self._older_hashes, self._recent_hashes = self._recent_hashes, set()
        self._recent_hashes.add(value)
        return True


class RequestRecorder:
    def __init__(
        self,
        recorder: ResultRecorder,
        request: api.ScoreRequest,
        messages: Sequence[api.Message],
        answers: Mapping[int, bytes],
    ) -> None:
        """`answers` has the serialized `Task` of a response by the time of its result, if ever."""
        self.encoder = LineEncoder(request, messages)
        self._recorder = recorder
        self._answers = answers
        self._request_id = request.id or secrets.token_hex()
        group = api.ScoreRequest(
            messages=messages,
            rubric=request.rubric,
            reference=request.reference,
            namespace=request.namespace,
            judge=request.judge,
            run=request.run,
            step=request.step if request.HasField("step") else None,
        )
        self._group_key = _compute_key(group.SerializeToString())
        self._response_keys = [_compute_key(text.encode()) for text in request.responses]
        for index, steps in request.steps.items():
            data = self._response_keys[index].encode() + steps.SerializeToString()
            self._response_keys[index] = _compute_key(data)
        self._unanswered_counts = Counter(self._response_keys)

    def record_result(self, result: api.Result, status: str) -> None:
        response_key = self._response_keys[result.index]
        self._unanswered_counts[response_key] -= 1
        count = self._unanswered_counts[response_key]
        result_id = _compute_key(
            f"{self._group_key}{response_key}{count} {self._request_id}".encode()
        )
        if not self._recorder.add_if_new(result_id, status):
            return
        task = length = None
        if (answer := self._answers.get(result.index)) is not None:
            task = queue.Task.FromString(answer)
            length = len(task.answer)
            length += sum(len(step.content) for step in task.steps if step.role == "assistant")
        if status == "ok":
            self._recorder.signals.add_reward(self._group_key, result.normalized, length)
        elif status == "unscorable":  # which a trainer rewards with 0
            self._recorder.signals.add_reward(self._group_key, 0.0, None)
        if reward_log := self._recorder.reward_log:
            keys = ResponseKeys(result_id, self._group_key, response_key)
            reward_log.add_line(
                lambda: self.encoder.encode_line(keys, result, status, task, length)
            )


def _compute_key(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:KEY_LENGTH]
