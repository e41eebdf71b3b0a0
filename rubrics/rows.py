"""The record parser's entry points: find a row's prompt, rubric and responses.

Files, `Client` and the trainer plug-ins all call these functions. `fields` has the column names,
`records` the message and rubric layouts, and `rollouts` the response layouts.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import fields, records
from rubricd.rubrics.chat_templates import get_rendered_text, parse_transcript
from rubricd.rubrics.conversations import (
    NamedResponse,
    contains_turns,
    is_chat,
    quotes_turns,
    split_responses,
    split_trailing_rollout,
)
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.fields import find_columns, get_field, get_nonempty_value, is_empty
from rubricd.rubrics.items import KIND_LABEL
from rubricd.rubrics.logged_records import join_steps
from rubricd.rubrics.prompt_parts import add_prompt_parts, remove_prompt_parts
from rubricd.rubrics.rollouts import parse_rollout
from rubricd.rubrics.thinking import extract_answer

Row = Mapping[str, Any]

_RUBRIC_COLUMNS = ("rubrics", *fields.FIELDS["rubrics"], "criteria")
# Columns that trainers fill with a label, in order of precedence: see `parse_label`. A row's own
# columns take precedence over these, and verl's `reward_model.ground_truth` over a row's own.
_LABEL_COLUMNS = ("ground_truth", "gts", "label", "extra_info")
REWARD_MODEL_COLUMN = "reward_model"
# For `merge_rows`, the fields whose aliases must override one another.
_MERGED_FIELDS = {"prompt": ("prompt",), "rubrics": _RUBRIC_COLUMNS}

# The start of JSON or of a similar syntax, which may be fenced or encoded twice.
_JSON_LIKE_START = re.compile(r"""(?:```\w*\s*|["'])?[\[{]""")
_JSON_LIKE_KEY = re.compile(r"""[{"',]\s*(\w+)\\?["']?\s*:""")
# Keys that identify a rubric by themselves. Other item keys do so only in pairs.
_RUBRIC_KEYS = {"criterion", "points", "rubric", "rubrics"}


class AnsweredPrompt(NamedTuple):
    # Without the parts that `complete_prompt` adds.
    prompt: Any
    # Each without the prompt's turns.
    responses: list[Any]
    # The row's prompt if a chat template has rendered it, else "".
    rendered_prompt: str


def merge_rows(*rows: Row) -> dict[str, Any]:
    """Later rows take precedence, except for their null or empty values."""
    merged: dict[str, Any] = {}
    for row in rows:
        for name, value in row.items():
            if name not in merged or not is_empty(value):
                merged[name] = value
        for field, names in _MERGED_FIELDS.items():
            if (value := get_nonempty_value(row, *names)) is not None:
                merged[field] = value
    return merged


def parse_label(label: Any) -> Row:
    """The columns in a free-form label: a row, a prompt's messages or a rubric, each also as JSON.

    Anything else, such as a reference answer, has none. Whatever resembles a rubric is treated as
    one, so that an error in it is reported and no generated rubric silently replaces it.
    """
    if isinstance(label, str):
        text = fields.strip_padding(label)
        if not _JSON_LIKE_START.match(text):
            return {"rubrics": text} if _resembles_item(text) else {}
        try:
            return parse_label(records.parse_json(text, "label"))
        except ValueError as error:
            if _resembles_item(text):
                raise InvalidError("label", f"has a rubric but is not JSON: {error}") from None
            return {}
    if isinstance(label, Mapping):
        return _parse_object_label(label)
    is_list = isinstance(label, Iterable) and getattr(label, "ndim", 1) > 0
    entries = list(label) if is_list else []
    records.check_nesting(entries, "label")
    if any(map(_resembles_item, entries)):
        return {"rubrics": entries}
    roles = [records.get_role(entry) for entry in entries if isinstance(entry, Mapping)]
    return {"prompt": label} if "user" in roles and roles[-1] != "assistant" else {}


def _parse_object_label(label: Row) -> Row:
    """An object is one rubric item, a rubric of parallel lists, or a row.

    A reference answer can have keys such as `description` and `weight`, so one item needs the key
    `criterion`, and `criteria` needs items that identify themselves.
    """
    criterion = get_nonempty_value(label, *records.CRITERION_KEYS)
    if find_columns(label, "criterion"):
        return {"rubrics": [label] if isinstance(criterion, str) else label}
    has_lists = isinstance(records.decode_list(criterion, "label"), list)
    is_row = find_columns(label, "prompt", "rubrics", "rubric")
    if has_lists and not is_row and _has_item_key_pair(map(fields.normalize_name, label)):
        return {"rubrics": label}
    row = dict(label)
    for column in find_columns(label, "criteria"):
        if not _resembles_item(records.decode_list(label[column], "label")):
            del row[column]
    # Without the prompt, a key such as `context` may hold what the policy never saw.
    return row if find_columns(label, "prompt") else remove_prompt_parts(row)


def _resembles_item(entry: Any) -> bool:
    """Whether `entry` is, or contains, something that is intended as a rubric item."""
    if isinstance(entry, str):
        keys = (
            set(_JSON_LIKE_KEY.findall(entry.lower())) if _JSON_LIKE_START.match(entry) else set()
        )
        return bool(keys & _RUBRIC_KEYS or _has_item_key_pair(keys) or KIND_LABEL.search(entry))
    if isinstance(entry, Mapping):
        texts = [value for value in entry.values() if isinstance(value, str)]
        return bool(
            find_columns(entry, "criterion", "description", "points")
            or _has_item_key_pair(map(fields.normalize_name, entry))
            or (not records.get_role(entry) and any(map(KIND_LABEL.search, texts)))
        )
    return isinstance(entry, list | tuple) and any(map(_resembles_item, entry))


def _has_item_key_pair(keys: Iterable[str]) -> bool:
    key_set = set(keys)
    has_points = "points" in key_set or "weight" in key_set
    return has_points and not key_set.isdisjoint(records.CRITERION_KEYS)


def _iterate_sources(row: Row) -> Iterator[Row]:
    """Yields the row and the rows that its labels contain, in order of precedence."""
    reward_model = get_nonempty_value(row, REWARD_MODEL_COLUMN)
    if reward_model is not None:
        reward_model = parse_label(reward_model)
        yield parse_label(reward_model.get("ground_truth"))
    yield row
    for column in find_columns(row, *_LABEL_COLUMNS):
        yield parse_label(row[column])
    if reward_model:
        yield reward_model


def is_multiple_choice(row: Row) -> bool:
    """Whether it is one of OnePO's rows that have an answer key in place of a rubric."""
    with contextlib.suppress(StatusError):  # `find_rubric` reports a malformed label
        for source in _iterate_sources(row):
            if "type" in source and "answer_idx" in source:
                has_answer_key = source["type"] == "mc" or not is_empty(source["answer_idx"])
                return has_answer_key and get_nonempty_value(source, *_RUBRIC_COLUMNS) is None
    return False


def find_prompt(row: Row) -> Any:
    """Returns the whole prompt as text or messages, or None if the row has none."""
    return complete_prompt(_select_base_prompt(row)[0], row)


def complete_prompt(base_prompt: Any, row: Row) -> Any:
    """Adds the parts, such as `system`, of the row and of the rows that its labels contain."""
    return functools.reduce(add_prompt_parts, _iterate_sources(row), base_prompt)


def _select_base_prompt(row: Row) -> tuple[Any, str]:
    """Returns the prompt without its parts, and the row's rendered prompt or ""."""
    prompt = _find_own_prompt(row)
    rendered_prompt = get_rendered_text(prompt)
    if prompt is None or rendered_prompt:
        # As in training, a label's prompt takes precedence over a rendered one.
        for source in _iterate_sources(row):
            # A reference answer can have an `input`, so only `prompt` replaces a rendered prompt.
            is_eligible = source is not row and (prompt is None or find_columns(source, "prompt"))
            if is_eligible and (label_prompt := _find_own_prompt(source)) is not None:
                return label_prompt, rendered_prompt
    return prompt, rendered_prompt


def _find_own_prompt(row: Row) -> Any:
    if columns := _list_prompt_columns(row):
        if len(columns) > 1 and (prompt := join_instruction_and_input(row)) is not None:
            return prompt
        prompt = row[columns[0]]
        return prompt if isinstance(prompt, str) else records.decode_list(prompt, "prompt")
    if chat := _find_chat(row):
        return _strip_final_rollout(chat[1])
    context = records.decode_list(get_nonempty_value(row, "context"), "context")
    if is_chat(context):  # HelpSteer3
        return context
    return get_field(row, "prompt")


def join_instruction_and_input(row: Row) -> str | None:
    """Returns Alpaca's prompt, or None unless the row's prompt is in exactly those two columns."""
    columns = _list_prompt_columns(row)
    if len(columns) != 2 or list(map(fields.normalize_name, columns)) != ["instruction", "input"]:
        return None
    instruction, task_input = (row[column] for column in columns)
    if not isinstance(instruction, str) or not isinstance(task_input, str | int | float):
        return None
    return None if instruction == task_input else f"{instruction}\n\n{task_input}"


def check_single_prompt(row: Row, answered_prompt: Any) -> None:
    """Raises `invalid` if another prompt column has text that the judge would not see.

    `answered_prompt` is the result of `split_responses`. The plug-ins skip this check, because a
    trainer knows which prompt its policy received.
    """
    index = fields.index_columns(tuple(row))
    if len(index.get("prompt", ())) < 2 and index.keys().isdisjoint(fields.CHAT_FIELDS):
        return
    columns = _list_prompt_columns(row)
    # OnePO's `question` is a shorter form of its prompt.
    if not columns or "answer_idx" in row or join_instruction_and_input(row) is not None:
        return
    others = [(column, row[column]) for column in columns[1:]]
    if chat := _find_chat(row):
        others.append((chat[0], _strip_final_rollout(chat[1])))
    for column, value in others:
        if not (contains_turns(answered_prompt, value) or quotes_turns(answered_prompt, value)):
            advice = "join them, remove one, or in a file choose one with --column prompt=NAME"
            raise InvalidError("prompt", f"and {column} are both set and differ; {advice}")


def _list_prompt_columns(row: Row) -> list[str]:
    """The columns that have a prompt. A text such as "null" is a valid one."""
    return [
        column
        for column in fields.index_columns(tuple(row)).get("prompt", ())
        if (row[column].strip() if isinstance(row[column], str) else not is_empty(row[column]))
    ]


def _find_chat(row: Row) -> tuple[str, list[Any]] | None:
    """Returns the name and the messages of the column that has a whole conversation."""
    for column in find_columns(row, *fields.CHAT_FIELDS):
        if is_chat(chat := records.decode_list(row[column], column)):
            return column, chat
    return None


def _strip_final_rollout(chat: list[Any]) -> list[Any]:
    return split_trailing_rollout(chat)[0] if records.get_role(chat[-1]) == "assistant" else chat


def find_reference(row: Row) -> str:
    """Returns the reference answer, or "". A value that is not text is written as JSON."""
    for source in _iterate_sources(row):
        if (value := get_nonempty_value(source, "reference")) is not None:
            if not isinstance(value, str):
                value = value.tolist() if hasattr(value, "tolist") else value  # NumPy
                records.check_nesting(value, "reference")
                value = json.dumps(value, ensure_ascii=False, default=str)
            return records.require_text(value, "reference")
    return ""


def find_rubric(row: Row) -> list[Any] | None:
    """Returns the rubric's normalized items, or None if the row has no rubric."""
    return normalize_rubric(find_rubric_entries(row)) or None


def find_rubric_entries(row: Row) -> list[Any]:
    """Returns the rubric's items as the row has them, with any further keys."""
    for source in _iterate_sources(row):
        value = get_nonempty_value(source, *_RUBRIC_COLUMNS)
        if value is not None and not _is_annotator_notes(value, source):
            return records.list_rubric_entries(value)
    return []


def normalize_rubric(entries: list[Any]) -> list[Any]:
    return [records.normalize_item(entry, f"rubrics[{i}]") for i, entry in enumerate(entries)]


def _is_annotator_notes(value: Any, row: Row) -> bool:
    """Text with no kinds or points: RubricBench's `rubrics` beside a pair, or a `criteria` tag."""
    is_lines = isinstance(value, str) and not fields.strip_padding(value).startswith(("[", "{"))
    if not is_lines or KIND_LABEL.search(value):
        return False
    return bool(find_columns(row, "response_a")) or value is get_nonempty_value(row, "criteria")


def find_responses(row: Row) -> list[NamedResponse]:
    """Returns the responses without validating them, so that a bad one can fail alone."""
    response, responses = get_field(row, "response"), get_field(row, "responses")
    if responses is not None:
        # In a table with both columns, the unused one is empty.
        if not is_empty(response):
            raise InvalidError("response", "and responses are both set; give one")
        if not (values := records.require_list(responses, "responses", "a list of texts")):
            raise InvalidError("responses", "is empty")
        return [(f"responses[{i}]", value) for i, value in enumerate(values)]
    if pair := find_pair_fields(row):
        return [(field, get_field(row, field)) for field in pair]
    if response is not None:
        return [("response", join_steps(row, response))]
    if find_columns(row, *fields.SIDE_FIELDS):
        sides = [(side, value) for side in fields.SIDE_FIELDS for value in list_side(row, side)]
        return _parse_transcripts(sides, row)
    if not find_columns(row, "response", "responses"):
        for column in find_columns(row, fields.OUTPUT_COLUMN):
            if row[column] is not None:
                return [(column, row[column])]
    if (chat := _find_chat(row)) and records.get_role(chat[1][-1]) == "assistant":
        return [chat]
    raise InvalidError("response", "is missing")


def _parse_transcripts(sides: list[NamedResponse], row: Row) -> list[NamedResponse]:
    """hh-rlhf's sides are whole transcripts. Beside a prompt that is text, a side is text too."""
    if isinstance(get_field(row, "prompt"), str) and _list_prompt_columns(row):
        return sides
    chats = [isinstance(value, str) and parse_transcript(value) for _, value in sides]
    if not all(chats):
        return sides
    return [(side, chat) for (side, _), chat in zip(sides, chats, strict=True)]


def find_pair_fields(row: Row) -> tuple[str, str] | None:
    for pair in fields.PAIR_FIELDS:
        if any(get_field(row, field) is not None for field in pair):
            return pair
    return None


def list_side(row: Row, side: str) -> list[Any]:
    """Returns the responses in `chosen` or `rejected`."""
    value = get_field(row, side)
    value = value if isinstance(value, str) else records.decode_list(value, side)
    if value is None or value == []:
        raise InvalidError(side, "is missing")
    return value if isinstance(value, list) and not is_chat(value) else [value]


def list_present_responses(row: Row) -> list[NamedResponse]:
    """As `find_responses`, but the row may lack some or all of them."""
    try:
        responses = find_responses(row)
    except StatusError:
        responses = [(side, get_field(row, side)) for side in fields.SIDE_FIELDS]
    return [(name, response) for name, response in responses if response is not None]


def find_answered_prompt(row: Row, responses: list[NamedResponse]) -> AnsweredPrompt:
    """Responses that are whole chats may supply or extend the row's prompt."""
    base_prompt, rendered_prompt = _select_base_prompt(row)
    prompt, rollouts = split_responses(base_prompt, responses)
    if prompt is None:
        raise InvalidError("prompt", "is missing")
    return AnsweredPrompt(prompt, rollouts, rendered_prompt)


def extract_completion_answer(
    completion: Any, thinking: bool | None
) -> str | list[dict[str, str]] | None:
    """What a user would see of a completion: a text, or messages if it has several turns.

    Returns None if the last turn never closes its thinking.
    """
    try:
        steps, text = parse_rollout(completion, thinking, "completion")
        answer = extract_answer(text, thinking)
    except StatusError as error:
        if error.status == api.STATUS_UNSCORABLE:
            return None
        raise
    turns = [{"role": step.role, "content": step.content} for step in steps]
    return [*turns, {"role": "assistant", "content": answer}] if turns else answer
