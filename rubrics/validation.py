"""The rules that a request must meet. Each raises `invalid` with the name of the bad field."""

import math
import re

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import limits
from rubricd.rubrics.chat_templates import parse_prompt
from rubricd.rubrics.errors import InvalidError
from rubricd.rubrics.roles import JUDGE_NAME, JUDGE_NAME_RULE

_NAMESPACE = re.compile(r"[\w.:/@+-]{1,128}")


def get_prompt_messages(request: limits.Request | api.DeleteRubricsRequest) -> list[api.Message]:
    """Returns the same messages for a text, its one-turn chat and its rendered form."""
    if request.prompt and request.messages:
        raise InvalidError("prompt", "and messages are both set; give one")
    limits.check_size("prompt", limits.count_bytes(request.prompt), limits.MAX_PROMPT_BYTES)
    messages = list(request.messages) or parse_prompt(request.prompt)
    for i, message in enumerate(messages):
        if not message.role:
            raise InvalidError(f"messages[{i}].role", "is missing")
    if not any(message.content.strip() for message in messages):
        raise InvalidError("prompt", "is missing or empty")
    byte_count = sum(message.ByteSize() for message in messages)
    limits.check_size("prompt", byte_count, limits.MAX_PROMPT_BYTES)
    return messages


def get_steps(request: api.ScoreRequest, index: int) -> list[api.Message]:
    """Reading a missing key of a protobuf map would insert it."""
    return list(request.steps[index].messages) if index in request.steps else []


def check_namespace(namespace: str) -> None:
    if namespace and not _NAMESPACE.fullmatch(namespace):
        raise InvalidError(
            "namespace", "must be at most 128 letters, digits and characters of _.:/@+-"
        )


def validate_request(request: limits.Request) -> None:
    """Validates every field except the prompt and the rubric."""
    if len(request.id) > limits.MAX_ID_LENGTH:
        raise InvalidError("id", f"is longer than {limits.MAX_ID_LENGTH} characters")
    check_namespace(request.namespace)
    if request.HasField("timeout") and not 0 < request.timeout < math.inf:
        raise InvalidError("timeout", "must be a positive number of seconds")
    if isinstance(request, api.RubricRequest):
        return
    if request.judge and not JUDGE_NAME.fullmatch(request.judge):
        raise InvalidError("judge", JUDGE_NAME_RULE)
    if len(request.run) > limits.MAX_ID_LENGTH:
        raise InvalidError("run", f"is longer than {limits.MAX_ID_LENGTH} characters")
    if request.step < 0:
        raise InvalidError("step", "must not be negative")
    if limits.count_bytes(request.reference) > limits.MAX_PROMPT_BYTES:
        raise InvalidError("reference", f"is longer than {limits.MAX_PROMPT_BYTES:,} bytes")
    count = len(request.responses)
    if not 1 <= count <= limits.MAX_RESPONSES:
        raise InvalidError(
            "responses", f"must number from 1 to {limits.MAX_RESPONSES:,}, not {count:,}"
        )
    if request.HasField("samples") and not 1 <= request.samples <= limits.MAX_SAMPLES:
        raise InvalidError("samples", f"must be from 1 to {limits.MAX_SAMPLES}")
    if count * request.samples > limits.MAX_JUDGMENTS:
        raise InvalidError("samples", f"times responses must be at most {limits.MAX_JUDGMENTS:,}")
    for index, steps in request.steps.items():
        if not 0 <= index < count:
            raise InvalidError(f"steps[{index}]", f"has no response: indexes are 0 to {count - 1}")
        if not all(message.role for message in steps.messages):
            raise InvalidError(f"steps[{index}]", "has a message without a role")
    if request.goal not in api.Goal.values():
        raise InvalidError("goal", "is unknown")
