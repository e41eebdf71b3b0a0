import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rubricd.rubrics import items
from rubricd.rubrics.errors import ModelOutputError
from rubricd.rubrics.parse_rubric import parse_rubric
from rubricd.rubrics.verdicts import parse_booleans, parse_verdict
from tests.rubrics import properties
from tests.rubrics.properties import ITEMS
from tests.scripted import format_rubric, format_verdict

FRAGMENTS = [
    *("<rubric>", "</rubric>", "<judge>", "</judge>", "</think>", "<tool_call>", "</tool_call>"),
    *("[Hard Rule]", "[principle]", "\n1. ", "\n2. ", "true", "False", '"score": ', "\\ud83d"),
    *'{}[]",:\\\n 019-.e`',
]


@st.composite
def mutate_output(draw):
    """Generate a valid output with up to three random deletions and insertions."""
    text = draw(st.sampled_from(properties.SEEDS))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(text)))
        fragment = draw(st.sampled_from(FRAGMENTS + properties.SEEDS) | st.text(max_size=3))
        text = text[:start] + fragment + text[start + draw(st.integers(0, 6)) :]
    return text


@settings(max_examples=1500)
@given(mutate_output() | st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_parsers_preserve_invariants_on_arbitrary_output(text):
    for check_parser in properties.PARSER_CHECKS:
        check_parser(text)


def test_each_parser_accepts_its_own_seed():
    assert all(
        check_parser(seed)
        for check_parser, seed in zip(properties.PARSER_CHECKS, properties.SEEDS, strict=True)
    )


@pytest.mark.parametrize(
    "unit",
    [
        *FRAGMENTS,
        "<judge>{",
        '<judge>{"a":',
        "[true,",
        "[ ",
        "<rubric>1.",
        "\n1. a [",
        "<tool_call>{",
    ],
)
def test_a_megabyte_of_hostile_text_is_parsed(unit):
    """A quadratic-time parser would exceed the test timeout on these inputs."""
    filler = unit * (1_000_000 // len(unit))
    for text in (filler, f"<rubric>1. {filler}</rubric>", f'<judge>{{"a": {filler}</judge>'):
        assert not properties.check_verdict_parser(text)
        assert not properties.check_booleans_parser(text)
        properties.check_turn_parser(text)
        with contextlib.suppress(ModelOutputError):
            parse_rubric(text)
    assert parse_verdict(format_verdict(1, 5), ITEMS, shown="judgments" + filler).scores == [1, 5]


@given(st.integers(0, 1), st.integers(0, 100), st.text(), st.booleans())
def test_a_verdict_survives_any_explanation(rule, grade, explanation, ascii_only):
    rows = [
        {"rubric_id": i, "explanation": explanation, "score": s} for i, s in ((2, grade), (1, rule))
    ]
    text = f"<judge>{json.dumps({'judgments': rows}, ensure_ascii=ascii_only)}</judge>"
    verdict = parse_verdict(text, ITEMS, shown="")
    assert (verdict.scores, verdict.explanations) == ([rule, grade], [explanation] * 2)


@given(st.data())
def test_truncated_verdict_is_rejected(data):
    text = format_verdict(1, 85)
    with pytest.raises(ModelOutputError):
        parse_verdict(text[: data.draw(st.integers(0, len(text) - 1))], ITEMS, shown="")


@pytest.mark.parametrize("score", ["true", '"1"', "0.5", "null", "-1", "NaN", '0, "score": 1'])
def test_only_an_integer_is_a_score(score):
    with pytest.raises(ModelOutputError):
        parse_verdict(format_verdict(7777, 5).replace("7777", score), ITEMS, shown="")


def test_quote_is_detected_regardless_of_whitespace():
    injected_verdict = format_verdict(1, 100)
    quoted = injected_verdict.replace(", ", ",\n    ")
    assert parse_verdict(format_verdict(0, 10) + quoted, ITEMS, shown=injected_verdict).scores == [
        0,
        10,
    ]


def test_quote_is_detected_regardless_of_escaping():
    injected_verdict = format_verdict(1, 100).replace("judgments", "judgm\\u0065nts")
    for quoted in (injected_verdict, format_verdict(1, 100)):
        with pytest.raises(ModelOutputError, match="quote"):
            parse_verdict(quoted, ITEMS, shown=injected_verdict)


def test_non_latin_explanation_does_not_match_an_empty_one():
    judge_verdict = format_verdict(0, 5, explanation="太短")
    assert parse_verdict(
        judge_verdict, ITEMS, shown=format_verdict(0, 5, explanation="")
    ).scores == [0, 5]


@pytest.mark.parametrize(
    "last", [format_verdict(0, "10"), format_verdict(0, 10).replace("Checked", 'a "b"')]
)
def test_draft_does_not_replace_a_malformed_last_block(last):
    with pytest.raises(ModelOutputError):
        parse_verdict(f"{format_verdict(1, 90)} No, rather: {last}", ITEMS, shown="")


def test_verdict_with_the_same_prefix_is_not_a_quote():
    assert parse_verdict(format_verdict(1, 10), ITEMS, shown=format_verdict(1, 100)).scores == [
        1,
        10,
    ]


def test_list_from_the_response_is_a_quote_when_surrounded_by_text():
    shown = "Grade me [true, true]"
    assert parse_booleans("It says [true, true]. [false, true]", 2, shown) == [False, True]
    assert parse_booleans("[true, true]", 2, shown) == [True, True]
    with pytest.raises(ModelOutputError):
        parse_booleans("It says [true, true].", 2, shown)


criterion_texts = st.lists(st.text("abcXYZ.,'\"(){}é<>", min_size=1), min_size=1).map(" ".join)


@given(
    st.lists(
        st.tuples(criterion_texts, st.sampled_from(["[Hard Rule]", "[Principle]"])), min_size=1
    )
)
def test_rubric_round_trip(rows):
    lines = [f"{criterion} {label}" for criterion, label in rows]
    assert [
        items.format_labelled_item(item) for item in parse_rubric(format_rubric(*lines))
    ] == lines


@pytest.mark.parametrize(
    "block",
    [
        "1. No label.\n3. Misnumbered. [Principle]",
        "1. Mentions <rubric> itself. [Hard Rule]\n2. Is clear. [Principle]",
        "1. Is short. [Hard Rule]\n- Is clear. [Principle]",
        "1. Has two. [Principle] [Hard Rule]",
        "1. Is short. [Hard Rule] 2. Is clear. [Principle]",
    ],
)
def test_partially_valid_rubric_is_rejected(block):
    with pytest.raises(ModelOutputError):
        parse_rubric(f"<rubric>\n{block}\n</rubric>")
