"""What a thinking model said in one turn, whatever the server's parsers made of it.

vLLM splits the output into thinking, content and tool calls, and loses text on the way: 0.33 drops
all that follows a mere mention of `<tool_call>`, and 0.18 drops a call made while thinking. So a
reply is trusted only if it looks whole. Any other is read again from its raw tokens.

The parsers also delete markers from programs and quotes, and that leaves no trace. So no reply is
trusted when the model was shown a marker that it may have repeated.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from rubricd.rubrics.errors import ModelOutputError
from rubricd.rubrics.thinking import END_THINK, THINK, replace_lone_surrogates
from rubricd.workers.inference.completions import Reply
from rubricd.workers.inference.session import Session

_CALL_EDGE = re.compile(
    r"(?P<start><tool_call>\s*+(?=<function=|\{))|(?:</function>|\})\s*+</tool_call>"
)
_FUNCTION = re.compile(r"<function=([^>\n]{0,200})>")
_END_OF_TURN = re.compile(r"<\|(?:im_end|endoftext)\|>\s*\Z")


@dataclass(frozen=True)
class Call:
    name: str
    # None if the arguments were not an object with the string `code`.
    code: str | None
    id: str = ""


@dataclass(frozen=True)
class Turn:
    thinking: str
    content: str
    calls: list[Call]
    # Whether the server's parsers may have deleted text from it.
    is_lossy: bool = False


async def read_turn(reply: Reply, session: Session, closer: str, saw_markers: bool) -> Turn:
    """`closer` ends a final answer. `saw_markers`: the users' text has control markers."""
    if reply.is_truncated:
        raise ModelOutputError("the output was cut off")
    calls = [_parse_call_json(call) for call in reply.tool_calls]
    if saw_markers:
        is_complete = False
    elif calls:
        is_complete = not reply.content.strip() and all(call.code for call in calls)
    else:
        is_complete = _ends_with(reply.content, closer)
    if (
        not is_complete
        and (raw := await session.fetch_raw_text(reply))
        and _is_qwen_format(raw, reply)
    ):
        return parse_turn(_END_OF_TURN.sub("", raw), closer, opens_thinking=bool(reply.reasoning))
    if reply.reasoning and (calls or reply.content.strip()):
        turn = _build_turn(reply.reasoning, reply.content, closer)
    else:  # the server has no reasoning parser, or took everything for thinking
        turn = parse_turn(reply.reasoning or reply.content, closer, bool(reply.reasoning))
    return Turn(turn.thinking, turn.content, calls or turn.calls, is_lossy=saw_markers)


def _is_qwen_format(raw: str, reply: Reply) -> bool:
    """False if the server found calls or thinking in markup that `parse_turn` does not know."""
    if reply.tool_calls:
        return "<function=" in raw
    return not reply.reasoning or END_THINK in raw or "<tool_call>" in raw


def parse_turn(text: str, closer: str, opens_thinking: bool) -> Turn:
    """Split a model's own text. The chat template has usually opened its thinking for it."""
    # The tag that ends the thinking starts a line. One that is being talked about seldom does.
    tag = f"\n{END_THINK}" if f"\n{END_THINK}" in text else END_THINK
    thinking, closed, content = text.partition(tag)
    if closed:
        turn = _build_turn(thinking.lstrip().removeprefix(THINK), content, closer)
        if content.strip():
            return turn
        text = turn.thinking
    elif not (opens_thinking or text.lstrip().startswith(THINK)):
        return _build_turn("", text, closer)
    # There is only thinking. It may end in a call, but nothing in it is an answer.
    before, calls = _split_calls(text)
    return Turn(before, "", calls)


def _build_turn(thinking: str, content: str, closer: str) -> Turn:
    if _ends_with(content, closer):  # any markup in a final answer is being talked about
        return Turn(thinking, content, [])
    before, calls = _split_calls(content)
    return Turn(thinking, before, calls)


def _ends_with(content: str, closer: str) -> bool:
    return content.rstrip(" \t\r\n`").endswith(closer)


def _split_calls(text: str) -> tuple[str, list[Call]]:
    """The text before the calls that `text` ends with, and those calls."""
    starts, depth = [], 0  # a program may hold calls of its own, retyped from the response
    for edge in _CALL_EDGE.finditer(text):
        if edge["start"] and not depth:
            starts.append(edge)
        depth = depth + 1 if edge["start"] else max(depth - 1, 0)
    if not starts or not text.rstrip().endswith("</tool_call>"):
        return text, []
    ends = [*(start.start() for start in starts[1:]), len(text)]
    calls = [
        _parse_call_markup(text[start.end() : end]) for start, end in zip(starts, ends, strict=True)
    ]
    return text[: starts[0].start()], calls


def _parse_call_markup(markup: str) -> Call:
    """A call in Qwen3.5's XML, or in the JSON that earlier Qwen models write."""
    if function := _FUNCTION.match(markup):
        _, opened, rest = markup.partition("<parameter=code>")
        code, closed, _ = rest.rpartition("</parameter>")
        is_complete = opened and closed
        return Call(
            function[1], code.removeprefix("\n").removesuffix("\n") if is_complete else None
        )
    return _parse_call_json({"function": _try_parse_json(markup.rpartition("</tool_call>")[0])})


def _parse_call_json(call: Any) -> Call:
    match call:
        case {"function": {"name": str(name), **function}}:
            arguments = function.get("arguments")
            arguments = _try_parse_json(arguments) if isinstance(arguments, str) else arguments
            code = arguments.get("code") if isinstance(arguments, dict) else None
            code = replace_lone_surrogates(code) if isinstance(code, str) else None
            return Call(replace_lone_surrogates(name), code, str(call.get("id") or ""))
    return Call("", None)


def _try_parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError, RecursionError:
        return None
