"""One record of a file: what is judged, and the outcome that the data set expects."""

import contextlib
import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from rubricd.batch.dataset.columns import require_json_list
from rubricd.rubrics import records, rollouts, rows
from rubricd.rubrics.chat_templates import normalize_prompt
from rubricd.rubrics.conversations import NamedResponse, is_chat, split_responses
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.fields import PLAIN_RESPONSE_FIELDS, SIDE_FIELDS, normalize_name
from rubricd.rubrics.logged_records import copy_thinking, get_thinking

# For each pair of response columns, each label's preferred index. None is a draw.
_PAIR_LABELS: dict[tuple[str, str], dict[str, int | None]] = {
    ("response_a", "response_b"): {
        **{"0": 0, "1": 1},
        **dict.fromkeys(("a", "a>b", "a>>b", "response_a", "model_a"), 0),
        **dict.fromkeys(("b", "b>a", "b>>a", "response_b", "model_b"), 1),
        "a=b": None,
    },
    ("output_1", "output_2"): {"1": 0, "2": 1, "output_1": 0, "output_2": 1},
    ("response1", "response2"): {"1": 0, "2": 1, "response1": 0, "response2": 1},
}
# HelpSteer3's label: negative prefers the first response, positive the second, and 0 is a draw.
_SIGNED_LABEL_FIELD = "overall_preference"
# RaR and OnePO have no responses other than these.
_REFERENCE_COLUMNS = ("reference_answer", "teacher_response")
_BOOLEAN_LABELS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(slots=True)
class Example:
    """One record of the input. With a `failure`, it has only what could be read."""

    # Its index among the file's records, and the line that it starts on.
    number: int
    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    failure: StatusError | None = None
    # Each is a text, or the messages of a rollout with steps.
    responses: list[Any] = field(default_factory=list)
    # The indexes of the responses whose thinking a parser has extracted.
    parsed: list[int] = field(default_factory=list)
    rubric: list[Any] | None = None
    reference: str = ""
    # The indexes of the responses that should score highest.
    preferred: list[int] | None = None
    # Whether it has a preference layout, even if its label is invalid.
    compares: bool = False
    # Whether its label prefers neither response. `preferred` is then None.
    is_draw: bool = False
    # For each response and rubric item, whether it is met. None where there is no label.
    labels: list[list[bool | None]] | None = None
    tags: list[str] = field(default_factory=list)
    item_tags: list[list[str]] = field(default_factory=list)
    # `fields["prompt"]` together with columns such as `system`, once the prompt has been read.
    full_prompt: Any = None
    # The record's prompt if a chat template has rendered it, else "".
    rendered_prompt: str = ""
    # Whether the rubric comes from a column other than `rubrics`, such as a trainer's label.
    has_indirect_rubric: bool = False

    @property
    def id(self) -> Any:
        record_id = self.fields.get("id")
        return self.number if record_id is None else record_id

    @property
    def prompt(self) -> Any:
        return self.fields.get("prompt") if self.full_prompt is None else self.full_prompt

    @property
    def subset(self) -> str | None:
        subset = self.fields.get("subset")
        return None if subset is None else str(subset).strip()

    @property
    def size(self) -> int:
        """The number of results that it gets."""
        return len(self.responses) or 1

    def build_record(self, thinking: bool | None = None) -> dict[str, Any] | StatusError:
        """The prompt is not rendered text, because `get_response` has already applied that."""
        return self.failure or {
            "id": self.id,
            "prompt": normalize_prompt(self.prompt),
            "responses": [self.get_response(i, thinking) for i in range(len(self.responses))],
            "rubrics": self.rubric,
            "reference": self.reference,
            **copy_thinking(self.fields),
        }

    def get_response(self, index: int, thinking: bool | None) -> Any:
        """Returns a response in the form that the client accepts, or its error."""
        if not isinstance(text := self.responses[index], str):
            return text
        try:
            is_parsed, thinking = index in self.parsed, get_thinking(self.fields, thinking)
            return rollouts.mark_thinking(text, is_parsed, thinking, self.rendered_prompt)
        except StatusError as error:
            return error

    def compute_fingerprint(self, whole: bool = False) -> bytes:
        """A hash of what is judged, or of every column. Part of the resume file's format."""
        judged = [self.prompt, self.responses, self.rubric, *self.parsed]
        if self.reference:
            judged.append(self.reference)
        parts = [self.id, self.fields] if whole else [self.id, *judged]
        text = json.dumps(parts, sort_keys=True, default=str)
        return hashlib.blake2b(text.encode(), digest_size=16).digest()


def find_reference_column(fields: dict[str, Any]) -> str | None:
    """Returns the column that substitutes for the response in a data set that has none."""
    if any(name in fields for name in (*PLAIN_RESPONSE_FIELDS, *SIDE_FIELDS)):
        return None
    return next((name for name in _REFERENCE_COLUMNS if name in fields), None)


def normalize_scalar(value: Any) -> str:
    """Returns an id or a label as text, the same whether it was saved as 1, 1.0 or "1"."""
    return str(value).strip().removesuffix(".0")


def list_responses(fields: dict[str, Any]) -> list[NamedResponse]:
    """As `rows.find_responses`, with lists stored as JSON text and with reference answers."""
    try:
        return rows.find_responses(_decode_response_list(fields))
    except StatusError:
        name = find_reference_column(fields)
        if name is None or fields[name] is None:
            raise
        return [(name, fields[name])]


def list_present_responses(fields: dict[str, Any]) -> list[NamedResponse]:
    with contextlib.suppress(StatusError):  # `read_responses` reports it
        fields = _decode_response_list(fields)
    return rows.list_present_responses(fields)


def _decode_response_list(fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(fields.get("responses"), str):
        return fields | {"responses": require_json_list(fields["responses"], "responses")}
    return fields


def read_prompt(example: Example, checks_other_columns: bool) -> None:
    """The result is the same whether or not the command judges the record's own responses."""
    fields = example.fields
    responses = list_present_responses(fields)
    prompt, _, example.rendered_prompt = rows.find_answered_prompt(fields, responses)
    if checks_other_columns:
        rows.check_single_prompt(fields, prompt)
    _set_prompt(example, prompt)


def _set_prompt(example: Example, base_prompt: Any) -> None:
    example.fields["prompt"] = base_prompt
    example.full_prompt = rows.complete_prompt(base_prompt, example.fields)


def read_rubric(example: Example) -> None:
    fields = example.fields
    example.reference = rows.find_reference(fields)
    if not (entries := rows.find_rubric_entries(fields)):
        return
    example.rubric = rows.normalize_rubric(entries)
    example.has_indirect_rubric = fields.get("rubrics") is None or "reward_model" in fields
    fields["rubrics"] = [
        entry | item if isinstance(entry, dict) else entry
        for entry, item in zip(entries, example.rubric, strict=True)
    ]


def read_responses(example: Example) -> None:
    set_responses(example, list_responses(example.fields))


def set_responses(example: Example, responses: list[NamedResponse]) -> None:
    """Responses that are whole chats may extend the example's prompt."""
    # If the split fails, the failure still counts once for each response.
    example.responses = [response for _, response in responses]
    prompt, example.responses = split_responses(example.fields.get("prompt"), responses)
    for index, rollout in enumerate(example.responses):
        # One assistant message is reduced to its text. The client validates anything else.
        if is_chat(rollout) and len(rollout) == 1 and records.get_role(rollout[0]) == "assistant":
            with contextlib.suppress(StatusError):
                message, is_parsed = rollouts.parse_turn(rollout[0], "response")
                example.responses[index] = message.content
                if is_parsed:
                    example.parsed.append(index)
    if prompt is not example.fields.get("prompt"):
        _set_prompt(example, prompt)


def read_preference(example: Example) -> None:
    fields = example.fields
    if fields.get("responses") is not None:
        return
    if pair := rows.find_pair_fields(fields):
        with contextlib.suppress(KeyError):  # `require_label` reports it
            index = _get_preferred_index(fields, pair)
            example.compares, example.is_draw = True, index is None
            example.preferred = None if index is None else [index]
    elif fields.get("response") is None and "chosen" in fields:
        example.compares = True
        example.preferred = list(range(len(rows.list_side(fields, "chosen"))))


def _get_preferred_index(fields: dict[str, Any], pair: tuple[str, str]) -> int | None:
    """Returns None for a draw. Raises `KeyError` for a missing or unknown label."""
    label, signed_label = fields.get("label"), fields.get(_SIGNED_LABEL_FIELD)
    # The two are equal under `--column label=overall_preference`.
    if signed_label is not None and label in (None, signed_label):
        with contextlib.suppress(ValueError):
            preference = float(str(signed_label))
            if math.isfinite(preference):
                return int(preference > 0) if preference else None
    return _PAIR_LABELS[pair][_normalize_label(label)]


def require_label(example: Example) -> None:
    """Only an evaluation calls this. Elsewhere, a pair without a valid label is two responses."""
    if not example.compares and (pair := rows.find_pair_fields(example.fields)):
        example.compares = True
        first, second, *_ = _PAIR_LABELS[pair]
        raise InvalidError(
            "label",
            f"must be {first} for {pair[0]} or {second} for {pair[1]}, "
            f"not {example.fields.get('label')!r:.40}; "
            f"name a signed preference with --column {_SIGNED_LABEL_FIELD}=NAME",
        )


def read_tags(example: Example) -> None:
    example.tags = _parse_tags(example.fields.get("example_tags"), "example_tags")
    entries = _list_rubric_entries(example)
    example.item_tags = [_parse_tags(entry.get("tags"), "rubrics.tags") for entry in entries]


def read_item_labels(example: Example) -> None:
    entries = _list_rubric_entries(example)
    labels = example.fields.get("labels") if entries else None
    if labels is None:
        labels = [entry.get("label", entry.get("criteria_met")) for entry in entries]
        if all(label is None for label in labels):
            return
    matrix = records.require_list(require_json_list(labels, "labels"), "labels", "a list")
    if not all(isinstance(row, list) for row in matrix):
        matrix = [matrix]
    if [len(row) for row in matrix] != [len(entries)] * len(example.responses):
        shape = f"{len(entries)} rubric items for each of {len(example.responses)} responses"
        raise InvalidError("labels", f"must cover {shape}")
    example.labels = [[_parse_boolean_label(label) for label in row] for row in matrix]


def _normalize_label(value: Any) -> str:
    try:
        return normalize_scalar(float(str(value)))
    except ValueError:
        return re.sub(r"_?([>=]+)_?", r"\1", normalize_name(value))


def _parse_boolean_label(label: Any) -> bool | None:
    if label is not None and _normalize_label(label) not in _BOOLEAN_LABELS:
        raise InvalidError("labels", f"must be true, false or null, not {label!r:.40}")
    return _BOOLEAN_LABELS.get(_normalize_label(label))


def _list_rubric_entries(example: Example) -> list[dict[str, Any]]:
    """Returns the rubric's items as the file has them, with their tags and labels."""
    entries = example.fields["rubrics"] if example.rubric else []
    return [entry if isinstance(entry, dict) else {} for entry in entries]


def _parse_tags(value: Any, name: str) -> list[str]:
    if value is None:
        return []
    if isinstance(value, dict):
        return [f"{key}:{tag}" for key, tag in value.items() if isinstance(tag, str) and tag]
    if isinstance(value, str) and not value.startswith("["):
        return [value] if value else []
    tags = records.require_list(require_json_list(value, name), name, "a list")
    return list(dict.fromkeys(map(str, tags)))
