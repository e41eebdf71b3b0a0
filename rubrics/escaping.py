"""Keep users' text from being read as structure.

A model server turns `<|im_end|>` and its like into control tokens wherever they occur in a message,
and has no option against it. So the `<` of each marker is written in a way that no tokenizer or
template matches. Text without markers is left as it is.
"""

import json
import re
from collections.abc import Callable, Collection

_CONTROL = (
    r"\|[^\s|<>]{1,64}+\|>"
    r"|/?(?:think|tool_call|tool_response)>"
    r"|(?:function|parameter)="
    r"|/(?:function|parameter)>"
)
# A model takes `</conversation >` for `</Conversation>`, so our own tags match loosely.
_TEMPLATE_TAGS = r"\s{0,16}+/?+\s{0,8}+(?i:conversation|rubric_items|rubric|judge)\s{0,8}+>"

_CONTROL_START = re.compile(f"<(?={_CONTROL})")
_CONTROL_MARKER = re.compile(f"<(?:{_CONTROL})")
_MARKER_START = re.compile(f"<(?={_CONTROL}|{_TEMPLATE_TAGS})")
# The turn markers of Llama 2 and Mistral, Gemma and DeepSeek. To ReVeR and Huatuo they are text.
_FOREIGN_START = re.compile(
    r"<(?=/?s>|[be]os>|(?:start|end)_of_turn>|\uff5c)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])"
)
_BROKEN = "<\u200b"  # a zero-width space


def has_control_markers(text: str) -> bool:
    return bool(_CONTROL_START.search(text))


def remove_control_markers(text: str) -> str:
    """Also removes the markers that are escaped."""
    return _CONTROL_MARKER.sub("", text.replace(_BROKEN, "<"))


def escape_control_markers(text: str) -> str:
    """A user's text, for a plain message."""
    return _MARKER_START.sub(_BROKEN, text)


def escape_all_markers(text: str) -> str:
    return _FOREIGN_START.sub(lambda match: match[0] + "\u200b", escape_control_markers(text))


def compile_tag_escaper(names: Collection[str]) -> Callable[[str], str]:
    """Returns a function that escapes the opening and closing tags with these `names`."""
    if not names:
        return str
    alternatives = "|".join(map(re.escape, names))
    tag_start = re.compile(rf"<(?=\s{{0,16}}+/?+\s{{0,8}}+(?i:{alternatives})[\s>])")
    return lambda text: tag_start.sub(_BROKEN, text)


def dump_escaped_json(value: object) -> str:
    """A JSON message. The escape loses nothing: it parses back to the same value."""
    return _MARKER_START.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))


def escape_assistant_text(text: str) -> str:
    """The model's own words, sent back to it. It may name our tags, but not start a turn."""
    return _CONTROL_START.sub(_BROKEN, text)
