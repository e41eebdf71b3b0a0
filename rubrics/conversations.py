"""Split responses that are whole chats into the prompt and the rollout that answers it."""

import unicodedata
from typing import Any

from rubricd.rubrics import records
from rubricd.rubrics.chat_templates import normalize_prompt
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.logged_records import LoggedRollout
from rubricd.rubrics.rollouts import normalize_response

# A response's field name, for error messages, and its value.
NamedResponse = tuple[str, Any]

# A shorter text can occur in a prompt by chance.
MIN_QUOTE_LENGTH = 8

_ROLLOUT_ROLES = ("assistant", "tool", "function")


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[-1], dict)


def contains_turns(container: Any, part: Any) -> bool:
    """Whether the turns of the prompt `part` occur consecutively in the prompt `container`.

    The comparison is exact, except for Unicode normalization and white space around a turn.
    """
    turns, expected = _list_comparable_turns(container), _list_comparable_turns(part)
    starts = range(len(turns) - len(expected) + 1)
    return bool(expected) and any(turns[i : i + len(expected)] == expected for i in starts)


def quotes_turns(container: Any, part: Any) -> bool:
    """Whether the prompt `container` has the text of each turn of `part`, as a template would."""
    texts = [text for _, text in _list_comparable_turns(container)]
    quotes = [text for _, text in _list_comparable_turns(part)]
    return bool(quotes) and all(any(_has_quote(text, quote) for text in texts) for quote in quotes)


def _has_quote(text: str, quote: str) -> bool:
    """The first match must not split a number or an ASCII word, as "by 1" does in "by 12"."""
    if len(quote) < MIN_QUOTE_LENGTH:
        return False
    before, match, after = text.partition(quote)
    boundaries = before[-1:] + quote[:1], quote[-1:] + after[:1]
    splits_word = any(len(pair) == 2 and pair.isascii() and pair.isalnum() for pair in boundaries)
    return bool(match) and not splits_word


def split_trailing_rollout(turns: list[Any]) -> tuple[list[Any], list[Any]]:
    """Splits a chat before the assistant and tool turns that end it."""
    end = len(turns)
    while end and records.get_role(turns[end - 1]) in _ROLLOUT_ROLES:
        end -= 1
    return turns[:end], turns[end:]


def split_responses(prompt: Any, responses: list[NamedResponse]) -> tuple[Any, list[Any]]:
    """Returns the prompt that the responses answer, and each response without the prompt's turns.

    A whole chat answers its own earlier turns, so those replace a prompt that they contain. A
    record has one prompt, so all of its responses must then have the same earlier turns.
    """
    if all(isinstance(response, str) for _, response in responses):
        return prompt, [response for _, response in responses]
    splits = [(name, *_split_response(prompt, response)) for name, response in responses]
    rollouts = [rollout for _, _, rollout in splits]
    for name, task_turns, _ in splits:
        if not task_turns or (prompt is not None and _ends_with_turns(prompt, task_turns)):
            continue
        if prompt is not None and not contains_turns(task_turns, prompt):
            first_role = records.get_role(task_turns[0])
            raise InvalidError(
                name,
                "is a chat that does not have the prompt in it; a rollout alone starts with the "
                f"role 'assistant', not {first_role!r:.40}. In a file, select the prompt's turn "
                "with --column prompt=PATH; if that JSON is the answer itself, give it as text in "
                "a JSON Lines file",
            )
        for other_name, other_turns, _ in splits:
            if other_turns != task_turns and not _are_equal_turns(other_turns, task_turns):
                problem = (
                    f"must be the same chat as {name} up to its last user turn; if user turns are "
                    "part of the rollouts, give each rollout without the prompt's turns"
                )
                raise InvalidError(other_name, problem)
        return task_turns, rollouts
    return prompt, rollouts


def _split_response(prompt: Any, response: Any) -> tuple[list[Any], Any]:
    """Returns the turns that state the task, and the rollout that follows them."""
    if isinstance(response, str | LoggedRollout):
        return [], response
    response = normalize_response(response)
    # `parse_rollout` reports a malformed chat, so that only that response fails.
    if not (is_chat(response) and all(map(records.get_role, response))):
        return [], response
    task_turns, steps = split_trailing_rollout(response[:-1])
    if prompt is None:
        return task_turns, response[len(task_turns) :]
    prompt_turns = normalize_prompt(prompt)
    prompt_turns = prompt_turns if is_chat(prompt_turns) else []
    starts_with_rollout = records.get_role(response[0]) in _ROLLOUT_ROLES
    if starts_with_rollout and not _are_equal_turns(response[: len(prompt_turns)], prompt_turns):
        return [], response  # its environment may reply as the user
    prompt_steps = split_trailing_rollout(prompt_turns)[1]
    if _are_equal_turns(prompt_steps, steps[: len(prompt_steps)]):
        task_turns += steps[: len(prompt_steps)]
    return task_turns, response[len(task_turns) :]


def _ends_with_turns(prompt: Any, turns: list[Any]) -> bool:
    expected = _list_comparable_turns(turns)
    return bool(expected) and _list_comparable_turns(prompt)[-len(expected) :] == expected


def _are_equal_turns(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and _ends_with_turns(first, second)


def _list_comparable_turns(prompt: Any) -> list[tuple[str | None, str]]:
    """Returns no turns for a malformed prompt, which is reported when it is parsed."""
    try:
        messages = records.parse_messages(normalize_prompt(prompt))
    except StatusError:
        return []
    return [
        (records.get_role({"role": turn.role}), unicodedata.normalize("NFC", turn.content.strip()))
        for turn in messages
    ]
