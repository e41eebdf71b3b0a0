"""Parser invariants for arbitrary model output, shared by the property tests and the fuzzer.

Each check asserts its invariants and returns whether the parser found anything in `text`.
"""

import re

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import ModelOutputError
from rubricd.rubrics.parse_rubric import parse_rubric
from rubricd.rubrics.verdicts import parse_booleans, parse_verdict
from rubricd.workers.protocols.qwen_output_parser import parse_turn

ITEMS = [
    api.RubricItem(criterion="rule", kind=api.KIND_HARD_RULE),
    api.RubricItem(criterion="quality", kind=api.KIND_PRINCIPLE),
]


def check_rubric_parser(text):
    try:
        rubric_items = parse_rubric(text)
    except ModelOutputError:
        return False
    assert rubric_items
    for item in rubric_items:
        assert item.kind in (api.KIND_HARD_RULE, api.KIND_PRINCIPLE)
        assert item.criterion.strip()
        assert all(word in text for word in item.criterion.split())
    return True


def check_verdict_parser(text):
    try:
        verdict = parse_verdict(text, ITEMS, shown="")
    except ModelOutputError:
        return False
    numbers_in_text = {
        float(n) for n in re.findall(r":\s*(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)", text, re.ASCII)
    }
    assert verdict.scores[0] in (0, 1)
    assert 0 <= verdict.scores[1] <= 100
    assert set(verdict.scores) <= numbers_in_text
    "".join(verdict.explanations).encode()
    # A verdict that also occurs in the response is a quote, and must be rejected.
    try:
        parse_verdict(text, ITEMS, shown=text)
    except ModelOutputError:
        return True
    raise AssertionError("parse_verdict accepted a verdict quoted from the response")


def check_booleans_parser(text):
    try:
        met = parse_booleans(text, 2, shown="")
    except ModelOutputError:
        return False
    assert "[{},{}".format(*met).lower() in "".join(text.lower().split())
    return True


def check_turn_parser(text):
    turn = parse_turn(text, "</judge>", opens_thinking=True)
    assert turn.thinking in text
    assert turn.content in text
    assert not turn.content or "</think>" in text
    return bool(turn.calls)


PARSER_CHECKS = [
    check_rubric_parser,
    check_verdict_parser,
    check_booleans_parser,
    check_turn_parser,
]
SEEDS = [
    "<rubric>\n1. Is short. [Hard Rule]\n2. Is clear\n   and kind. [Principle]\n</rubric>",
    '<judge>{"judgments": [{"rubric_id": 1, "explanation": "a \\(b\\)", "score": 1},\n'
    '{"rubric_id": 2, "explanation": "c", "score": 85}]}</judge>',
    "So: [true, False]",
    "plan</think><tool_call>\n<function=python>\n<parameter=code>\n1\n</parameter>\n</function>\n"
    "</tool_call>",
]
