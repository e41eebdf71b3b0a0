"""Parse a response: a text, a chat message, an API's response object, or a rollout's messages."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import records
from rubricd.rubrics.chat_templates import (
    normalize_thinking_tags,
    starts_in_thinking,
    strip_trailing_tokens,
)
from rubricd.rubrics.errors import InvalidError
from rubricd.rubrics.thinking import (
    END_THINK,
    THINK,
    extract_answer,
    get_visible_text,
    opens_thinking,
    strip_thinking,
)

# Where a parser puts the thinking that it extracts: a message's keys, and content parts' types.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")


class Rollout(NamedTuple):
    # The turns before the last, without their thinking.
    steps: list[api.Message]
    # The last turn, in the form from which `extract_answer` takes the answer.
    text: str


def normalize_response(response: Any) -> Any:
    """Returns a text or a list of chat messages. A value of any other shape is returned as is."""
    if isinstance(response, str | bytes) or not isinstance(response, Iterable):
        return response
    if isinstance(response, Mapping):
        if records.get_role(response):
            return [response]
        choices = response.get("choices")
        if isinstance(choices, list) and len(choices) == 1 and isinstance(choices[0], Mapping):
            return [choices[0].get("message")]
        if not isinstance(response.get("output"), list):
            return response
        response = response["output"]
    return _convert_output_items(response)


def _convert_output_items(entries: Iterable[Any]) -> list[Any]:
    """Converts the Responses API's output items to chat messages, and keeps any other entry."""
    turns: list[Any] = []
    reasoning: dict[str, str] = {}
    for entry in entries:
        is_item = isinstance(entry, Mapping) and not records.get_role(entry)
        item_type = str(entry.get("type")) if is_item else ""
        if item_type == "reasoning":
            reasoning = {"reasoning_content": ""}
            continue
        if item_type.endswith("_call_output"):
            entry = {"role": "tool", "content": entry.get("output")}
        elif item_type == "function_call":
            call = {key: entry.get(key) for key in ("name", "arguments")}
            entry = {"role": "assistant", "tool_calls": [call]}
        elif item_type.endswith("_call"):
            entry = {"role": "assistant", "tool_calls": [entry]}
        turns.append({**entry, **reasoning} if reasoning and isinstance(entry, Mapping) else entry)
    if reasoning and (not turns or item_type == "reasoning"):  # truncated during reasoning
        turns.append({"role": "assistant", "content": "", **reasoning})
    return turns


def parse_rollout(
    response: Any, thinking: bool | None, field: str, rendered_prompt: str = ""
) -> Rollout:
    """Raises `invalid` for a wrong shape, and `unscorable` for parsed thinking with no answer."""
    response = normalize_response(response)
    if isinstance(response, str):
        text = records.require_text(response, field)
        return Rollout([], mark_thinking(text, False, thinking, rendered_prompt))
    if not isinstance(response, list):
        raise records.make_type_error(response, field, "text or a list of chat messages")
    if not response:
        raise InvalidError(field, "is an empty list, so it has no assistant message")
    turns = [parse_turn(turn, f"{field}[{i}]") for i, turn in enumerate(response)]
    if not any(message.role == "assistant" for message, _ in turns):
        raise InvalidError(field, "has no assistant message")
    # A rollout that ends in a tool's result has steps and an empty answer.
    text = "" if thinking is False else END_THINK
    if turns[-1][0].role == "assistant":
        last_message, is_parsed = turns.pop()
        # Only the first turn is known to start inside a tag that the prompt opens.
        prefix = "" if turns and starts_in_thinking(rendered_prompt, "") else rendered_prompt
        text = mark_thinking(last_message.content, is_parsed, thinking, prefix)
    for message, is_parsed in turns:
        step_thinks = thinking
        if thinking is None and rendered_prompt:
            step_thinks = starts_in_thinking(rendered_prompt, message.content)
        if message.role == "assistant" and not is_parsed and step_thinks is not False:
            content = normalize_thinking_tags(message.content, step_thinks)
            message.content = get_visible_text(content, step_thinks)
    return Rollout([message for message, _ in turns], text)


def mark_thinking(
    text: str, is_parsed: bool, thinking: bool | None, rendered_prompt: str = ""
) -> str:
    """Returns a turn in the form from which `extract_answer` takes its answer under `thinking`.

    `is_parsed` means that a parser has extracted the thinking. Parsed thinking with nothing after
    it was truncated, whatever `thinking` says: that raises `unscorable`. With `thinking` None, a
    `rendered_prompt` determines whether the turn starts in thinking.
    """
    text = strip_trailing_tokens(text)
    if is_parsed:
        answer = extract_answer(END_THINK + text if text.strip() else THINK, thinking=True)
        return answer if thinking is False else END_THINK + answer
    if thinking is False:
        return text
    if thinking or not rendered_prompt:
        return normalize_thinking_tags(text, thinking)
    if starts_in_thinking(rendered_prompt, text):
        text = normalize_thinking_tags(text, thinking=True)
        return text if opens_thinking(text) else THINK + text
    # An empty thinking block makes any marker in the text a part of the answer.
    has_markers = strip_thinking(normalize_thinking_tags(text)) != text
    return END_THINK + text if has_markers else text


def parse_turn(turn: Any, field: str) -> tuple[api.Message, bool]:
    """Returns the message, and whether a parser has extracted its thinking."""
    if not (role := records.get_role(turn)):
        return records.parse_message(turn, field), False
    turn = {**turn, "role": role}
    if role != "assistant":
        return records.parse_message(turn, field), False
    is_parsed = any(turn.get(key) is not None for key in _REASONING_KEYS)
    content, refusal = records.get_content(turn), turn.get("refusal")
    calls = [turn["function_call"]] if turn.get("function_call") else []
    if isinstance(content, list):
        is_parsed = is_parsed or any(map(_is_reasoning_part, content))
        calls += filter(_is_call_part, content)
        turn = {key: value for key, value in turn.items() if key not in records.CONTENT_KEYS}
        turn["content"] = [
            part for part in content if not (_is_reasoning_part(part) or _is_call_part(part))
        ]
    elif isinstance(content, str) and isinstance(refusal, str) and refusal not in content:
        turn["content"] = f"{content}\n{refusal}"
    # A message that has its text under an unknown key is an error, and not an empty answer.
    elif content is None and (is_parsed or "content" in turn):
        turn["content"] = ""
    if calls:
        listed = records.decode_list(turn.get("tool_calls"), field) or []
        turn["tool_calls"] = [
            *records.require_list(listed, f"{field}.tool_calls", "a list"),
            *calls,
        ]
    message = records.parse_message(turn, field)
    if not is_parsed and turn.get("tool_calls") is not None:
        # The calls are written after the content, and a marker in their arguments closes nothing.
        without_calls = {"role": role, "content": records.get_content(turn) or ""}
        own_text = records.parse_message(without_calls, field).content
        is_parsed = _closes_thinking(message.content, True) and not _closes_thinking(own_text, None)
    return message, is_parsed


def _closes_thinking(text: str, thinking: bool | None) -> bool:
    return strip_thinking(normalize_thinking_tags(text, thinking), thinking=True) is not None


def _is_call_part(part: Any) -> bool:
    """Anthropic and Gemini put tool calls among a message's content parts."""
    return isinstance(part, Mapping) and (part.get("type") == "tool_use" or "functionCall" in part)


def _is_reasoning_part(part: Any) -> bool:
    return isinstance(part, Mapping) and (
        part.get("type") in _REASONING_TYPES or part.get("thought") is True
    )
