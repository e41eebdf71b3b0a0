"""Add the columns that complete a task, such as `system` and `context`, to its prompt."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from rubricd.rubrics import records
from rubricd.rubrics.chat_templates import parse_prompt
from rubricd.rubrics.conversations import MIN_QUOTE_LENGTH, contains_turns, is_chat
from rubricd.rubrics.fields import find_columns, get_nonempty_value, index_columns

Turns = list[dict[str, str]]


def add_prompt_parts(prompt: Any, row: Mapping[str, Any]) -> Any:
    """Returns `prompt` itself if the row has no part that the prompt lacks."""
    columns = index_columns(tuple(row))
    if prompt is None or columns.keys().isdisjoint(_PART_HANDLERS):
        return prompt
    parts = {field: get_nonempty_value(row, field) for field in _PART_HANDLERS}
    parts = {field: value for field, value in parts.items() if value is not None}
    if not parts:
        return prompt
    turns = original_turns = _convert_to_turns(prompt)
    for field, value in parts.items():
        records.check_nesting(value, field)
        turns = _PART_HANDLERS[field](turns, value, field)
    if turns == original_turns:
        return prompt
    is_text = isinstance(prompt, str) and [turn["role"] for turn in turns] == ["user"]
    return turns[0]["content"] if is_text else turns


def remove_prompt_parts(row: Mapping[str, Any]) -> dict[str, Any]:
    part_columns = find_columns(row, *_PART_HANDLERS)
    return {column: value for column, value in row.items() if column not in part_columns}


def _is_quoted(passage: str, text: str) -> bool:
    """A short passage can occur by chance, so it counts only as a whole line."""
    return passage in (text if len(passage) >= MIN_QUOTE_LENGTH else text.splitlines())


def _add_context(turns: Turns, value: Any, field: str) -> Turns:
    """Inserts earlier turns after the system turns, or appends text to the last user turn."""
    decoded = records.decode_list(value, field)
    if history := _parse_history(decoded, field):
        if contains_turns(turns, history):
            return turns
        start = _count_system_turns(turns)
        return [*turns[:start], *history, *turns[start:]]
    passages = decoded if isinstance(decoded, list) else [decoded]
    if not all(isinstance(passage, str) for passage in passages):
        passages = [_format_value(value)]
    passages = [
        passage
        for passage in passages
        if not any(_is_quoted(passage.strip(), turn["content"]) for turn in turns)
    ]
    if not passages:
        return turns
    user_indexes = [i for i, turn in enumerate(turns) if records.get_role(turn) == "user"]
    if not user_indexes:
        return [*turns, {"role": "user", "content": "\n\n".join(passages)}]
    index = user_indexes[-1]
    content = "\n\n".join([turns[index]["content"], *passages])
    return [*turns[:index], turns[index] | {"content": content}, *turns[index + 1 :]]


def _add_system(turns: Turns, value: Any, field: str) -> Turns:
    system_turn = {"role": "system", "content": _format_value(value)}
    return turns if contains_turns(turns, [system_turn]) else [system_turn, *turns]


def _add_tools(turns: Turns, value: Any, field: str) -> Turns:
    schemas = _format_value(records.decode_list(value, field))
    tools_turn = {"role": "system", "content": f"Tools: {schemas}"}
    start = _count_system_turns(turns)
    return turns if tools_turn in turns else [*turns[:start], tools_turn, *turns[start:]]


# Applied in this order, which determines a stored rubric's key.
_PART_HANDLERS: dict[str, Callable[[Turns, Any, str], Turns]] = {
    "context": _add_context,
    "history": _add_context,
    "system_prompt": _add_system,
    "system": _add_system,
    "tools": _add_tools,
}


def _parse_history(value: Any, field: str) -> Turns | None:
    """Accepts chat messages, or LLaMA-Factory's list of [user text, assistant text] pairs."""
    if is_chat(value) and all(map(records.get_role, value)):
        return _convert_to_turns(value)
    if field != "history" or not isinstance(value, list):
        return None
    turns = []
    for entry in value:
        pair = records.decode_list(entry, field)
        if not (
            isinstance(pair, list) and [isinstance(text, str) for text in pair] == [True, True]
        ):
            return None
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return turns


def _convert_to_turns(prompt: Any) -> Turns:
    return [{"role": turn.role, "content": turn.content} for turn in parse_prompt(prompt)]


def _count_system_turns(turns: Turns) -> int:
    roles = map(records.get_role, turns)
    return next((i for i, role in enumerate(roles) if role != "system"), len(turns))


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=_convert_to_json)


def _convert_to_json(value: Any) -> Any:
    """A function is named without its address, which would differ between processes."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", str(value))
