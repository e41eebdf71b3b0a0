"""A toy tokenizer, and a chat template with the layout of Qwen3.5's.

A token's id is its four bytes, so there is no vocabulary and any replica can decode it. 0xFE and
0xFF never occur in UTF-8: they mark control tokens and pad short ones.
"""

import json
import re
from array import array

END = "<|im_end|>"
BLANK = 0xFFFFFFFF  # a token with no text
CONTROLS = (
    "<|im_start|>",
    END,
    "<|endoftext|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
)
_CONTROL = re.compile(f"({'|'.join(map(re.escape, CONTROLS))})")
_CODES = {marker: bytes([0xFE, 0xFE, 0xFE, 65 + index]) for index, marker in enumerate(CONTROLS)}


def encode(text):
    packed = bytearray()
    for segment in _CONTROL.split(text):
        packed += _CODES.get(segment) or segment.encode()
        packed += b"\xff" * (-len(packed) % 4)
    return array("I", packed).tolist()


def decode(ids):
    packed = array("I", ids).tobytes().replace(b"\xff", b"")
    for marker, code in _CODES.items():
        packed = packed.replace(code, marker.encode())
    return packed.decode(errors="replace")


def find_control_tokens(text):
    """Return the control tokens in `text`, in order."""
    return _CONTROL.findall(text)


def format_call_markup(name, arguments):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse_arguments(tool_call):
    """A tool call's arguments, or None if they are not a JSON object."""
    try:
        arguments = json.loads(tool_call["function"]["arguments"])
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def is_thinking_enabled(body):
    default = body.get("reasoning_effort") != "none"
    return (body.get("chat_template_kwargs") or {}).get("enable_thinking", default)


def render_prompt(body, thinking_fields):
    """The prompt for a request. Earlier thinking is read from the first of the fields present."""
    messages, turns = body["messages"], []
    if body.get("tools"):
        turns.append(("system", f"# Tools\n\n<tools>\n{json.dumps(body['tools'])}\n</tools>"))
    last_user = max((index for index, m in enumerate(messages) if m["role"] == "user"), default=0)
    for index, message in enumerate(messages):
        role, text = message["role"], (message.get("content") or "").strip()
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        if role == "assistant" and index > last_user:
            thinking = next((message[f] for f in thinking_fields if message.get(f)), "")
            text = f"<think>\n{thinking.strip()}\n</think>\n\n{text}"
        for call in message.get("tool_calls") or []:
            text += format_call_markup(call["function"]["name"], parse_arguments(call) or {})
        turns.append((role, text))
    opening = "<think>\n" if is_thinking_enabled(body) else "<think>\n\n</think>\n\n"
    history = "".join(f"<|im_start|>{role}\n{text}{END}\n" for role, text in turns)
    if body.get("continue_final_message"):
        return history.removesuffix(f"{END}\n")
    return f"{history}<|im_start|>assistant\n{opening}"
