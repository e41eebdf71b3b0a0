"""Encode results as lines of the reward log. docs/reward-log.md lists the fields.

Every line has every field, and a field has one type, so that readers infer one schema.
"""

import datetime
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import orjson

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.items import KIND_NAMES
from rubricd.rubrics.limits import MIB
from rubricd.rubrics.logged_records import FORMAT_FIELD, FORMAT_VERSION
from rubricd.rubrics.results import convert_tool_call

# DuckDB's default `maximum_object_size`. A longer line is written without its texts.
MAX_LINE_BYTES = 16 * MIB
_TEXT_FIELDS = ("prompt", "reference", "steps", "response", "tool_calls")
_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z


class ResponseKeys(NamedTuple):
    """Hashes, in hexadecimal. `server/result_recorder.py` defines them."""

    id: str
    group_key: str
    response_key: str


class LineEncoder:
    """Encodes the results of one request."""

    def __init__(self, request: api.ScoreRequest, messages: Sequence[api.Message]) -> None:
        self._request = request
        self._messages = messages
        self._start_time = time.monotonic()
        self._rubric: api.Rubric | None = None
        # Encoded at the first result, so that a request in the queue needs no extra memory.
        self._shared_fields: dict[str, Any] = {}

    def set_rubric(self, rubric: api.Rubric | None) -> None:
        self._rubric, self._shared_fields = rubric, {}

    def encode_line(
        self,
        keys: ResponseKeys,
        result: api.Result,
        status: str,
        task: queue.Task | None,
        length: int | None,
    ) -> bytes:
        """`task` has the judged steps and answer. It is None for a response that has no answer."""
        is_scored = status == "ok"
        error = None if is_scored else {"code": result.error.code, "message": result.error.message}
        # Such a response is logged whole, so that judging it again has the same result.
        is_unclosed = error is not None and error["code"] == "unclosed_thinking"
        response = task.answer if task else None
        if is_unclosed:
            response = self._request.responses[result.index]
        self._shared_fields = self._shared_fields or self._encode_shared_fields()
        line = {
            "id": keys.id,
            FORMAT_FIELD: FORMAT_VERSION,
            "time": datetime.datetime.now(datetime.UTC),
            "wait_seconds": round(time.monotonic() - self._start_time, 6),
            "group_key": keys.group_key,
            "response_key": keys.response_key,
            **self._shared_fields,
            "steps": _convert_messages(task.steps) if task else [],
            "response": response,
            "thinking": is_unclosed,
            "length": length,
            "status": status,
            "error": error,
            "score": result.score if is_scored else None,
            "normalized": result.normalized if is_scored else None,
            "raw_score": result.raw_score if result.HasField("raw_score") else None,
            "judgments": [
                {"score": judgment.score, "explanation": judgment.explanation}
                for judgment in result.judgments
            ],
            "sample_scores": [sample.normalized for sample in result.samples if is_scored],
            "tool_calls": [convert_tool_call(call) for call in result.tool_calls],
            "judge": result.judge or None,
            "judge_name": result.judge_name or None,
            "model": result.model or None,
            "model_root": result.model_root or None,
            "prompt_hash": result.prompt_hash or None,
            "truncated": result.truncated,
            "forced_verdict": result.forced_verdict,
        }
        if len(data := orjson.dumps(line, option=_OPTIONS)) >= MAX_LINE_BYTES:
            line |= dict.fromkeys(_TEXT_FIELDS)
            line["judgments"] = [{"score": j.score, "explanation": ""} for j in result.judgments]
            data = orjson.dumps(line, option=_OPTIONS)
        return data

    def _encode_shared_fields(self) -> dict[str, Any]:
        request, rubric = self._request, self._rubric
        items = rubric and [
            {
                "criterion": item.criterion,
                "kind": KIND_NAMES[item.kind],
                "points": item.points if item.kind == api.KIND_POINTS else None,
            }
            for item in rubric.items
        ]
        texts = [_convert_messages(self._messages), request.reference or None]
        encoded_texts = list(map(orjson.dumps, texts))
        if sum(map(len, encoded_texts)) >= MAX_LINE_BYTES:  # so that no line is encoded twice
            encoded_texts = [b"null", b"null"]
        return {
            "run": request.run or None,
            "step": request.step if request.HasField("step") else None,
            "prompt": orjson.Fragment(encoded_texts[0]),
            "reference": orjson.Fragment(encoded_texts[1]),
            "rubrics": orjson.Fragment(orjson.dumps(items)),
            "rubric_key": rubric.key if rubric else None,
        }


def _convert_messages(messages: Iterable[api.Message]) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.content} for message in messages]
