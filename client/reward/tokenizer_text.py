"""Recovers the text to judge from a rollout's token IDs or messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rubricd.rubrics.chat_templates import decode_with_thinking_tags, starts_in_thinking
from rubricd.rubrics.rows import Row, extract_completion_answer

# The part of a rollout that is judged: a text, or chat messages that end in the answer.
Answer = str | list[dict[str, str]]

# ChatML, Phi-4 and Llama 3, whose templates end every turn with the EOS token.
_TURN_HEADER = re.compile(r"\s*<\|(?:im_start|start_header_id)\|>(\w+)")
# A template with thinking disabled appends an empty block to the assistant's header.
EMPTY_THINKING = re.compile(r"\A<think>\s*</think>\s*")
_TOOL_CALL = re.compile(r"[<\[][^\s<>]{0,16}tool[_\u2581]call|to=functions", re.IGNORECASE)


def decode_rollout(
    tokenizer: Any,
    token_ids: Sequence[int],
    turn_count: int,
    thinking: bool | None,
    prompt: str = "",
) -> Answer | None:
    """The answer in the tokens after the rendered `prompt`, with `turn_count` policy turns.

    A policy cannot continue after an EOS token, so the header that follows one is the trainer's,
    unless a tool's output contains both. That adds a turn. So the turns are separated only if
    there are exactly `turn_count`. Otherwise everything after the first thinking is one answer.
    """
    turn_ends = [
        index + 1 for index, token in enumerate(token_ids[:-1]) if token == tokenizer.eos_token_id
    ]
    first_turn, *later_turns = (
        token_ids[start:end]
        for start, end in zip([0, *turn_ends], [*turn_ends, len(token_ids)], strict=True)
    )
    headers = (_TURN_HEADER.match(tokenizer.decode(turn)) for turn in later_turns)
    roles = [header[1] if header else "" for header in headers]
    is_split = roles.count("assistant") + 1 == turn_count and roles[-1:] == ["assistant"]
    first_turn = first_turn if is_split else token_ids
    text = decode_with_thinking_tags(tokenizer, first_turn)
    is_thinking = starts_in_thinking(prompt, text) if thinking is None else thinking
    if turn_count == 1 and not later_turns:
        return extract_completion_answer(text, is_thinking)
    if not is_split:
        return extract_completion_answer(
            text, is_thinking and not has_call_in_thinking(text, tokenizer.decode(token_ids))
        )
    messages = [_make_step(text, is_thinking, tokenizer.decode(first_turn))]
    for role, turn in zip(roles, later_turns, strict=True):
        text = decode_with_thinking_tags(tokenizer, turn).lstrip().removeprefix(role).lstrip()
        if role != "assistant":
            messages.append({"role": "tool", "content": text})
            continue
        # A later turn includes whatever the template appends to the assistant's header.
        text, empty_block_count = EMPTY_THINKING.subn("", text)
        is_thinking = (
            thinking is not False and not empty_block_count and starts_in_thinking("", text)
        )
        if turn is not later_turns[-1]:
            messages.append(_make_step(text, is_thinking, tokenizer.decode(turn)))
    answer = extract_completion_answer(text, is_thinking)
    if not isinstance(answer, str):
        return None
    return [*messages, {"role": "assistant", "content": answer}]


def has_call_in_thinking(*texts: str) -> bool:
    """verl runs such tool calls too, so they must be judged.

    `texts` are one turn that starts in thinking, with and without its special tokens: the tag of a
    tool call may be one.
    """
    return any(
        len(_TOOL_CALL.findall(text))
        > len(_TOOL_CALL.findall(str(extract_completion_answer(text, True) or "")))
        for text in texts
    )


def _make_step(text: str, is_thinking: bool, raw_text: str) -> dict[str, str]:
    """An assistant turn before the last. If its thinking never closes, all of it is shown."""
    answer = extract_completion_answer(
        text, is_thinking and not has_call_in_thinking(text, raw_text)
    )
    return {"role": "assistant", "content": answer if isinstance(answer, str) else text}


def replace_media(message: Row) -> Row:
    """Replaces each part that is not text, such as a tool's screenshot, with its type's name."""
    content = message.get("content")
    if not isinstance(content, list | dict):
        return message
    parts = content if isinstance(content, list) else [content]
    return {**message, "content": "\n".join(map(_format_part, parts))}


def _format_part(part: Any) -> str:
    if not isinstance(part, Mapping):
        return str(part)
    text = part.get("text") or part.get("refusal")
    return text or ("" if part.get("text") == "" else f"[{part.get('type', part)}]")
