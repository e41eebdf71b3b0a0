"""Which part of a response is judged, and how a prompt is written out for a model."""

import re
from collections.abc import Sequence

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import UnscorableError

THINK, END_THINK = "<think>", "</think>"
# HuatuoGPT-o1's markers, which OnePO's policies use too.
THINKING_HEADING, ANSWER_HEADING = "## Thinking", "## Final Response"
ONEPO_ANSWER_CHARACTERS = 10_000

_THINKING_HEADING = re.compile(rf"\s*+{THINKING_HEADING}[ \t\r]*+(?:\n|\Z)")
_HEADING_CLOSER = re.compile(f"{ANSWER_HEADING}|{END_THINK}")


def replace_lone_surrogates(text: str) -> str:
    """Replace lone surrogates, which JSON can spell but UTF-8 cannot."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def opens_thinking(text: str) -> bool:
    return text.lstrip().startswith(THINK) or bool(_THINKING_HEADING.match(text))


def strip_thinking(text: str, thinking: bool | None = None) -> str | None:
    """Returns what follows the thinking that opens a turn, or None if that never closes.

    Only the first closing marker counts, so a later one hides nothing. With `thinking` None, a
    closing tag with no opening tag before it means that the prompt opened the thinking.
    """
    before, closer, answer = text.partition(END_THINK)
    if thinking is None:
        thinking = opens_thinking(text) or (bool(closer) and THINK not in before)
    if not thinking:
        return text
    if _THINKING_HEADING.match(text) and (match := _HEADING_CLOSER.search(text)):
        closer, answer = match[0], text[match.end() :]
    return answer.lstrip("\r\n") if closer else None


def extract_answer(response: str, thinking: bool | None) -> str:
    """As `strip_thinking`, but raises `unscorable` for thinking that never closes."""
    answer = strip_thinking(response, thinking)
    if answer is None:
        raise UnscorableError(
            "unclosed_thinking", "the response never closes its thinking, so it has no answer"
        )
    return answer


def apply_onepo_markers(answer: str) -> str:
    """OnePO's preprocessing keeps what follows the last heading and the last closing tag."""
    return answer.rpartition(f"{ANSWER_HEADING}\n\n")[2].rpartition(END_THINK)[2].strip()


def get_visible_text(text: str, thinking: bool | None = None) -> str:
    """For an assistant turn before the answer. If its thinking never closes, all of it is shown."""
    answer = strip_thinking(text, thinking)
    return text if answer is None else answer


def list_visible_turns(
    messages: Sequence[api.Message], steps: Sequence[api.Message] = ()
) -> list[tuple[str, str]]:
    """The role and text of each turn of a prompt, without thinking, and then of each step."""
    history = [
        (turn.role, get_visible_text(turn.content) if turn.role == "assistant" else turn.content)
        for turn in messages
    ]
    return history + [(step.role, step.content) for step in steps]
