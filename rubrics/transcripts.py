"""Write a conversation as one text, in which no turn's content can start another turn."""

import re
from collections.abc import Callable, Collection, Sequence

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.thinking import list_visible_turns

# Everything that `str.splitlines` breaks at.
_LINE_BREAK = r"[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]"
_PADDING = r"[ \t\xa0\u2000-\u200f\u2060\u3000\ufeff]*+"
_ROLE = r"(?i:system|developer|user|human|assistant|tool)"
_ROLE_PREFIX = re.compile(rf"(?<={_LINE_BREAK})(?={_PADDING}{_ROLE}{_PADDING}[:\uff1a])")
_ROLE_HEADER = re.compile(
    rf"(?<={_LINE_BREAK})(?={_PADDING}\[{_ROLE}(?: \(the turn to answer\))?\])"
)
_QUOTE = "> "


def format_transcript(turns: Sequence[tuple[str, str]], separator: str) -> str:
    """Each turn as `role: content`. A line of content that looks like such a turn is quoted."""
    return separator.join(f"{role}: {_ROLE_PREFIX.sub(_QUOTE, text)}" for role, text in turns)


def is_role_prefix(line: str) -> bool:
    return bool(re.fullmatch(f"{_ROLE}:", line))


def compile_line_quoter(lines: Collection[str]) -> Callable[[str], str]:
    """Returns a function that quotes each of `lines`, in any letter case and heading level.

    One that ends in a colon is a label, and matches whatever follows it on the line.
    """
    if not lines:
        return str
    alternatives = "|".join(map(_build_line_pattern, lines))
    line_start = re.compile(rf"(?:\A|(?<={_LINE_BREAK}))(?={_PADDING}(?i:{alternatives}))")
    return lambda text: line_start.sub(_QUOTE, text)


def _build_line_pattern(line: str) -> str:
    start = f"#++{_PADDING}{re.escape(line.lstrip('# '))}" if line[0] == "#" else re.escape(line)
    is_label = line.rstrip("*_").endswith(":")
    return start if is_label else rf"{start}:?{_PADDING}(?:{_LINE_BREAK}|\Z)"


def format_instruction(messages: Sequence[api.Message], steps: Sequence[api.Message] = ()) -> str:
    """ReVeR's instruction. The format for several turns is ours: its authors give none."""
    turns = list_visible_turns(messages, steps)
    if len(turns) == 1 and turns[0][0] == "user":
        return turns[0][1]
    last_user_index = max((i for i, (role, _) in enumerate(turns) if role == "user"), default=None)
    return "\n\n".join(
        f"[{role}{' (the turn to answer)' if i == last_user_index else ''}]"
        + _ROLE_HEADER.sub(_QUOTE, f"\n{text}")
        for i, (role, text) in enumerate(turns)
    )
