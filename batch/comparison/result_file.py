"""Read the lines that `rubricd score` writes, keeping only what a comparison needs."""

import json
import math
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rubricd.batch.dataset.examples import normalize_scalar
from rubricd.batch.dataset.source import Source
from rubricd.batch.evaluation.agreement import get_met_threshold
from rubricd.errors import InputError
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.items import KINDS

_STATUSES = ("ok", "unscorable", "invalid", "unavailable", "deadline")
_JUDGE_FIELDS = ("judge", "model", "model_root", "prompt_hash")
# Far above any rubric's maximum, and low enough that sums of squares are finite.
_MAX_SCORE = 1e9

# A record's id and its occurrence.
type RecordKey = tuple[str, int]


class ResponseKey(NamedTuple):
    record_id: str
    response_index: int
    # Distinguishes the rows of records that share an id, in file order.
    occurrence: int

    @property
    def record_key(self) -> RecordKey:
        return self.record_id, self.occurrence


class Criterion(NamedTuple):
    kind: str
    text: str


class Judge(NamedTuple):
    """A field is empty if the file's version did not record it."""

    protocol: str
    model: str
    root: str
    prompt_hash: str


class JudgedResponse(NamedTuple):
    status: str
    # The line of the result in its file.
    line: int
    rubric_key: str = ""
    # One score for each sample. Empty unless the status is ok.
    scores: tuple[float, ...] = ()
    # For each sample and then each item, 1 if it is met.
    verdicts: bytes = b""


@dataclass
class ResultFile:
    name: str
    responses: dict[ResponseKey, JudgedResponse] = field(default_factory=dict)
    rubrics: dict[str, tuple[Criterion, ...]] = field(default_factory=dict)
    judges: set[Judge] = field(default_factory=set)
    forced_count: int = 0
    unreadable_count: int = 0
    # The location and cause of the first unreadable line.
    first_problem: str = ""


def read_result_file(source: Source) -> ResultFile:
    """Raises `InputError` if no line is a result. Other unreadable lines are counted."""
    file = ResultFile(source.name)
    occurrences: Counter[tuple[str, int]] = Counter()
    for row in source.read_rows():
        try:
            if isinstance(row.value, StatusError):
                raise ValueError(row.value)
            identity = _parse_identity(row.value)
            occurrences[identity] += 1
            key = ResponseKey(*identity, occurrences[identity] - 1)
            file.responses[key] = _parse_response(row.value, row.line, file)
        except ValueError as error:
            file.unreadable_count += 1
            problem = f"{source.describe_location(row.line)}: {error}"
            file.first_problem = file.first_problem or problem
    if not file.responses:
        problem = file.first_problem or f"{file.name} is empty"
        raise InputError(f"{problem}. Expected the JSON Lines of `rubricd score` or `eval -o`")
    return file


def merge_runs(first: ResultFile, second: ResultFile) -> ResultFile:
    """Combines two runs of one judge on one input into a file with the samples of both."""
    merged = ResultFile(first.name, {}, first.rubrics, first.judges | second.judges)
    for key, response in first.responses.items():
        other = second.responses.get(key)
        if other and other.scores and response.scores:
            merged.responses[key] = response._replace(
                scores=response.scores + other.scores, verdicts=response.verdicts + other.verdicts
            )
        elif other:
            # The first run alone decides what is unscorable, or the merged rate would double.
            is_missing = bool(response.scores)
            merged.responses[key] = JudgedResponse("unavailable", 0) if is_missing else response
    return merged


def format_record_id(record_id: Any) -> str:
    if isinstance(record_id, dict | list):
        return json.dumps(record_id, sort_keys=True, default=str)
    return normalize_scalar(record_id)


def _parse_identity(line: dict[str, Any]) -> tuple[str, int]:
    if "episodes" in line or "chosen_index" in line:
        raise ValueError("it is a ranking, whose responses have unequal numbers of judgments")
    for name in ("status", "id", "index"):
        if line.get(name) is None:
            raise ValueError(f"it has no `{name}`")
    return sys.intern(format_record_id(line["id"])), int(_require_number(line, "index"))


def _parse_response(line: dict[str, Any], line_number: int, file: ResultFile) -> JudgedResponse:
    samples = _require_objects(line, "samples") if line.get("samples") else [line]
    # Format 1 gave a score to a response with a failed sample, which is a failure now.
    for part in (line, *samples):
        if (status := part.get("status")) not in _STATUSES:
            raise ValueError(f"`status` must be one of {', '.join(_STATUSES)}")
        if status != "ok":
            return JudgedResponse(sys.intern(status), line_number)
    if not isinstance(rubric_key := line.get("rubric_key"), str):
        raise ValueError("`rubric_key` must be a string")
    scores = tuple(_require_number(sample, "score") for sample in samples)
    rubric = file.rubrics.get(rubric_key) or _parse_rubric(samples[0])
    verdicts = bytearray()
    for sample in samples:
        if len(judgments := _require_objects(sample, "judgments")) != len(rubric):
            raise ValueError(f"it has {len(judgments)} judgments for {len(rubric)} rubric items")
        verdicts.extend(
            _require_number(judgment, "score") >= get_met_threshold(criterion.kind)
            for judgment, criterion in zip(judgments, rubric, strict=True)
        )
    file.rubrics[rubric_key] = rubric
    file.judges.add(Judge(*(str(line.get(name) or "") for name in _JUDGE_FIELDS)))
    file.forced_count += line.get("forced_verdict") is True
    return JudgedResponse("ok", line_number, sys.intern(rubric_key), scores, bytes(verdicts))


def _parse_rubric(sample: dict[str, Any]) -> tuple[Criterion, ...]:
    rubric = tuple(
        Criterion(str(judgment.get("kind")), str(judgment.get("criterion")))
        for judgment in _require_objects(sample, "judgments")
    )
    if any(criterion.kind not in KINDS for criterion in rubric):
        raise ValueError(f"a judgment's `kind` must be one of {', '.join(KINDS)}")
    return rubric


def _require_number(fields: dict[str, Any], name: str) -> float:
    value = fields.get(name)
    if not isinstance(value, int | float) or abs(value) > _MAX_SCORE or math.isnan(value):
        raise ValueError(f"`{name}` must be a number of magnitude at most {_MAX_SCORE:g}")
    return float(value)


def _require_objects(fields: dict[str, Any], name: str) -> list[dict[str, Any]]:
    value = fields.get(name)
    if not (value and isinstance(value, list) and all(isinstance(one, dict) for one in value)):
        raise ValueError(f"`{name}` must be a non-empty list of objects")
    return value
