"""What the client returns: the messages of `protos/api.proto` as plain Python values."""

from dataclasses import dataclass, field
from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.items import KIND_NAMES


@dataclass(slots=True)
class Error:
    code: str
    message: str
    field: str | None = None


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    model_calls: int = 0


@dataclass(slots=True)
class Judgment:
    rubric_id: int
    criterion: str
    kind: str
    score: float
    explanation: str
    points: float | None = None


@dataclass(slots=True)
class ToolCall:
    sample: int
    code: str
    ok: bool
    stdout: str
    result: str | None
    error: str | None


@dataclass(slots=True)
class Sample:
    status: str
    score: float | None
    normalized: float | None
    raw_score: float | None
    judgments: list[Judgment]
    error: Error | None


@dataclass(slots=True)
class Result:
    """`status` is ok, unscorable, invalid, unavailable or deadline. Only ok has a score."""

    id: Any
    index: int
    status: str
    score: float | None = None
    normalized: float | None = None
    raw_score: float | None = None
    training_reward: float | None = None
    criteria_met: list[bool] | None = None
    rubric_key: str | None = None
    judgments: list[Judgment] = field(default_factory=list)
    valid_samples: int = 0
    samples: list[Sample] | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    judge: str | None = None
    model: str | None = None
    usage: Usage = field(default_factory=Usage)
    truncated: bool = False
    error: Error | None = None
    forced_verdict: bool = False
    model_root: str | None = None
    prompt_hash: str | None = None
    judge_name: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The line that `rubricd score` writes."""
        return {"id": self.id, **to_plain_data(self)}


@dataclass(slots=True)
class Rubric:
    """A prompt's rubric, or why there is none. `items` is valid as a request's rubric."""

    status: str
    key: str | None = None
    items: list[dict[str, Any]] = field(default_factory=list)
    # caller, stored or generated
    source: str | None = None
    usage: Usage = field(default_factory=Usage)
    error: Error | None = None


@dataclass(slots=True)
class Pair:
    chosen: int
    rejected: int
    chosen_score: float
    rejected_score: float
    chosen_samples: int
    rejected_samples: int


@dataclass(slots=True)
class Ranking:
    id: Any
    best: int | None
    episodes: list[Result]
    pair: Pair | None = None


@dataclass(slots=True)
class Progress:
    done: int
    total: int


@dataclass(slots=True)
class Event:
    """Something that happened to one record. `type` names the one field below it that is set."""

    type: str
    # The record's index in the input, and its `id` or else that same number.
    position: int
    id: Any
    # The response and the sample that it is about, if any.
    index: int | None = None
    sample: int | None = None
    # True on a record's last event.
    last: bool = False

    rubric: Rubric | None = None
    tool_call: ToolCall | None = None
    judgment: Judgment | None = None
    result: Result | None = None
    progress: Progress | None = None
    ranking: Ranking | None = None


# Fields that JSON output includes even when they are None.
_NULLABLE_FIELDS = {"score", "normalized", "rubric_key", "best", "result"}
_STATUS_NAMES = {value: name.removeprefix("STATUS_").lower() for name, value in api.Status.items()}
_SOURCE_NAMES = {
    value: name.removeprefix("SOURCE_").lower() for name, value in api.Source.items() if value
}


def to_plain_data(value: Any) -> Any:
    """Converts an instance of the classes above to dicts and lists, for JSON."""
    if isinstance(value, list):
        return [to_plain_data(element) for element in value]
    if not hasattr(value, "__dataclass_fields__"):
        return value
    fields = ((name, getattr(value, name)) for name in value.__slots__)
    return {
        name: to_plain_data(member)
        for name, member in fields
        if member is not None or name in _NULLABLE_FIELDS
    }


def parse_result(data: dict[str, Any]) -> Result:
    """The inverse of `Result.to_dict`."""
    result = Result(**data)
    result.judgments = [Judgment(**judgment) for judgment in data.get("judgments", [])]
    result.samples = [_parse_sample(sample) for sample in data.get("samples", [])] or None
    result.tool_calls = [_parse_tool_call(call) for call in data.get("tool_calls", [])]
    result.usage = Usage(**data.get("usage", {}))
    result.error = _parse_error(data.get("error"))
    return result


def _parse_tool_call(data: dict[str, Any]) -> ToolCall:
    return ToolCall(
        data["sample"], data["code"], data["ok"], data["stdout"], data["result"], data.get("error")
    )


def _parse_sample(data: dict[str, Any]) -> Sample:
    return Sample(
        status=data["status"],
        score=data["score"],
        normalized=data["normalized"],
        raw_score=data.get("raw_score"),
        judgments=[Judgment(**judgment) for judgment in data["judgments"]],
        error=_parse_error(data.get("error")),
    )


def _parse_error(data: dict[str, Any] | None) -> Error | None:
    return Error(data["code"], data["message"], data.get("field")) if data else None


def convert_result(message: api.Result, record_id: Any, index: int) -> Result:
    return Result(
        id=record_id,
        index=index,
        status=_STATUS_NAMES[message.status],
        score=_get_optional_field(message, "score"),
        normalized=_get_optional_field(message, "normalized"),
        raw_score=_get_optional_field(message, "raw_score"),
        training_reward=_get_optional_field(message, "training_reward"),
        criteria_met=list(message.criteria_met) or None,
        rubric_key=message.rubric_key or None,
        judgments=[convert_judgment(judgment) for judgment in message.judgments],
        valid_samples=message.valid_samples,
        samples=[_convert_sample(sample) for sample in message.samples] or None,
        tool_calls=[convert_tool_call(call) for call in message.tool_calls],
        judge=message.judge or None,
        model=message.model or None,
        usage=_convert_usage(message.usage),
        truncated=message.truncated,
        error=convert_error(message.error),
        forced_verdict=message.forced_verdict,
        model_root=message.model_root or None,
        prompt_hash=message.prompt_hash or None,
        judge_name=message.judge_name or None,
    )


def convert_rubric(reply: api.RubricReply) -> Rubric:
    items = [
        {"criterion": item.criterion, "points": _narrow_number(item.points)}
        if item.kind == api.KIND_POINTS
        else {"criterion": item.criterion, "kind": KIND_NAMES[item.kind]}
        for item in reply.rubric.items
    ]
    return Rubric(
        status=_STATUS_NAMES[reply.status],
        key=reply.rubric.key or None,
        items=items,
        source=_SOURCE_NAMES.get(reply.source),
        usage=_convert_usage(reply.usage),
        error=convert_error(reply.error),
    )


def convert_judgment(message: api.Judgment) -> Judgment:
    kind = message.kind
    return Judgment(
        message.rubric_id,
        message.criterion,
        KIND_NAMES[kind],
        _narrow_number(message.score),
        message.explanation,
        _narrow_number(message.points) if kind == api.KIND_POINTS else None,
    )


def convert_tool_call(call: api.ToolCall) -> ToolCall:
    result, error = _get_optional_field(call, "result"), _get_optional_field(call, "error")
    return ToolCall(call.sample, call.code, call.ok, call.stdout, result, error)


def _convert_sample(message: api.Sample) -> Sample:
    return Sample(
        status=_STATUS_NAMES[message.status],
        score=_get_optional_field(message, "score"),
        normalized=_get_optional_field(message, "normalized"),
        raw_score=_get_optional_field(message, "raw_score"),
        judgments=[convert_judgment(judgment) for judgment in message.judgments],
        error=convert_error(message.error),
    )


def _convert_usage(usage: api.Usage) -> Usage:
    return Usage(
        usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens, usage.model_calls
    )


def convert_error(error: api.Error) -> Error | None:
    return Error(error.code, error.message, error.field or None) if error.code else None


def _get_optional_field(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _narrow_number(number: float) -> float:
    """Converts a whole number to an int, so that a verdict of 95 is written 95."""
    return int(number) if number.is_integer() else number
