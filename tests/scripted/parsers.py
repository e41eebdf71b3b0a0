"""How each server splits a model's raw output into thinking, content and tool calls.

The vLLM dialects are compared with the real server in `tests/contract/test_dialect.py`. SGLang's
follows its source (`reasoning_parser.py`, `qwen3_coder_detector.py`) and has not been compared.
"""

import json
import re
from dataclasses import dataclass, field

SPECIAL = re.compile(r"<\|(?:im_start|im_end|endoftext)\|>")
BLOCK = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
# On 0.33 a closing tag does not count while a function is open.
SPAN = re.compile(
    r"(?:<tool_call>|(?=<function=))(?:<function=.*?(?:</function>|\Z)|.)*?(?:</tool_call>|\Z)",
    re.DOTALL,
)
FUNCTION = re.compile(r"<function=([^>]*)>(.*?)(?:</function>|\Z)", re.DOTALL)
PARAMETER = re.compile(
    r"<parameter=([^>]*)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)", re.DOTALL
)


@dataclass
class ParsedOutput:
    reasoning: str | None
    content: str | None
    calls: list = field(default_factory=list)  # of (name, arguments as JSON)


def parse_output(text, settings, *, thinking, tools):
    """Split raw output `text`. `tools` lists the tool names that the request declares."""
    text = SPECIAL.sub("", text)
    reasoning = None
    if thinking and settings.reasoning_parser:
        reasoning, text = _split_thinking(text, settings.dialect)
    calls = []
    if settings.tool_parser:
        parsers_by_dialect = {
            "0.33": _parse_calls_033,
            "0.18": _parse_calls_018,
            "sglang": _parse_calls_sglang,
        }
        text, calls = parsers_by_dialect[settings.dialect](text, tools)
    return ParsedOutput(reasoning, text or None, calls)


def _split_thinking(text, dialect):
    if dialect == "0.18":  # drops all text before the first <think>, at any position
        reasoning, _, rest = text.split("<think>", 1)[-1].partition("</think>")
        return reasoning, rest
    reasoning, closing_tag, rest = text.removeprefix("<think>").partition("</think>")
    if "<tool_call>" in reasoning and (dialect == "0.33" or not closing_tag):
        reasoning, opening_tag, tail = reasoning.partition("<tool_call>")
        rest = opening_tag + tail + closing_tag + rest
    if dialect == "0.33":  # drops misplaced tags
        reasoning, rest = reasoning.replace("<think>", ""), rest.replace("</think>", "")
    return reasoning or None, rest


def _parse_calls_033(text, tools):
    """vLLM 0.33 removes tool call markup even if `tools` is empty."""
    spans = [span for span in SPAN.finditer(text) if FUNCTION.search(span[0])]
    content = SPAN.sub("", text[: spans[0].start()] if spans else text)
    if not spans:
        return content if content.strip() else "", []
    segments = [segment for span in spans for segment in re.split("(?=<function=)", span[0])]
    return content.strip(), _parse_functions(segments, partial=False) if tools else []


def _parse_calls_018(text, tools):
    if not tools or "<function=" not in text:
        return text, []
    before = text.partition("<tool_call>" if "<tool_call>" in text else "<function=")[0]
    return before if before.strip() else "", _parse_functions(
        BLOCK.findall(text) or [text], partial=True
    )


def _parse_calls_sglang(text, tools):
    if not tools or "<tool_call>" not in text:
        return text, []
    calls = _parse_functions(BLOCK.findall(text), partial=True)
    return text.partition("<tool_call>")[0], [call for call in calls if call[0] in tools]


def _parse_functions(segments, partial):
    calls = []
    for name, function_body in (
        function for segment in segments for function in FUNCTION.findall(segment)
    ):
        arguments = (
            dict(PARAMETER.findall(function_body))
            if partial or "</parameter>" in function_body
            else {}
        )
        calls.append((name, json.dumps(arguments, ensure_ascii=False)))
    return calls
