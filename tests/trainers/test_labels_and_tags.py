"""Classification of a trainer's free-form labels and thinking tags."""

import json

import pytest

from rubricd.rubrics import items, records
from rubricd.rubrics.chat_templates import parse_rendered_prompt, starts_in_thinking
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.rows import (
    extract_completion_answer,
    find_prompt,
    find_rubric,
    merge_rows,
    parse_label,
)

ITEM = {"criterion": "Names Paris.", "points": 5}


@pytest.mark.parametrize(
    "label",
    [
        ["Is polite", "Names Paris. [Hard Rule]"],
        ITEM,
        [{"text": "Names Paris.", "points": 5}],
        "\ufeff" + json.dumps([ITEM]),
    ],
)
def test_a_malformed_rubric_is_still_a_rubric(label):
    assert parse_label(label)["rubrics"]


def test_a_rubric_in_python_syntax_is_rejected():
    with pytest.raises(StatusError, match="not JSON"):
        parse_label(str([{"description": "d", "weight": 5}]))


@pytest.mark.parametrize(
    "label",
    [
        "[1] By the Cauchy criterion it converges",
        [{"role": "assistant", "content": "Paris"}],
        [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Paris"}],
    ],
)
def test_a_reference_answer_is_neither_prompt_nor_rubric(label):
    assert parse_label(label) == {}


def test_an_empty_cell_erases_no_rubric():
    assert merge_rows({"rubrics": [ITEM]}, {"rubrics": []}) == {"rubrics": [ITEM]}


@pytest.mark.parametrize(
    ("opener", "closer"),
    [
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<seed:think>", "</seed:think>"),
        ("[THINK]", "[/THINK]"),
    ],
)
def test_other_families_thinking_is_never_the_answer(opener, closer):
    assert extract_completion_answer(f"{opener}plan{closer}Hi", None) == "Hi"
    assert extract_completion_answer(f"{opener}plan", None) is None
    assert starts_in_thinking(f"prompt{opener}", "plan") is True


def test_another_templates_markers_in_a_prompt_are_text():
    question = "Fix [INST] hi [/INST] and explain <|user|>."
    rendered = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    assert parse_rendered_prompt(rendered) == [{"role": "user", "content": question}]


@pytest.mark.parametrize("column", ["Rubric", "RUBRICS", " rubrics "])
def test_names_match_in_any_letter_case(column):
    title_case_items = [{name.title(): value for name, value in ITEM.items()}]
    for label in (title_case_items, title_case_items[0], {column: title_case_items}):
        assert find_rubric(parse_label(json.dumps(label))) == [ITEM]
    assert find_rubric(merge_rows({"rubrics": ["Earlier. [Principle]"]}, {column: [ITEM]})) == [
        ITEM
    ]
    assert find_prompt(merge_rows({"prompt": "rendered"}, {"Prompt": "p"})) == "p"


def test_labelled_lines_are_a_rubric():
    lines = ["Names Paris. [Hard Rule]", "Is kind. [principle]"]
    assert find_rubric(parse_label("\n".join(lines))) == lines
    assert find_rubric(parse_label(json.dumps(json.dumps(lines)))) == lines


@pytest.mark.parametrize(
    "label",
    [
        "['Names Paris. [Hard Rule]']",
        '["Names Paris. [Hard Rule]",]',
        "[Hard Rule] Names Paris.",
        "[{'description': 'Names Paris.', 'weight': 5}]",
        "{'Rubrics': ['Names Paris.']}",
        '[{criterion: "Names Paris.", points: 5}]',
        f"```json\n{json.dumps([ITEM])}\n```",
        "('Names Paris. [Hard Rule]',)",
        ["[Hard Rule] Names Paris."],
        [{"title": "Names Paris. [Hard Rule]"}],
        [json.dumps(ITEM)],
        [[ITEM]],
    ],
)
def test_a_malformed_rubric_label_is_rejected_and_never_replaced(label):
    with pytest.raises(StatusError):
        items.validate_rubric(records.parse_rubric_items(find_rubric(parse_label(label))))


@pytest.mark.parametrize(
    "label",
    [
        "Use {'criterion': 'gini'}.",
        '```json\n{"name": "Ann", "weight": 70}\n```',
        "{weight: 70}",
        ['{"name": "bmi", "arguments": {"weight": 70}}'],
        [{"name": "add_event", "arguments": {"description": "Lunch"}}],
    ],
)
def test_an_answer_with_a_rubrics_words_is_no_rubric(label):
    assert parse_label(label) == {}


def test_a_prompt_that_ends_in_one_marker_is_text():
    assert parse_rendered_prompt("Explain this token: [/INST]") is None
    assert parse_rendered_prompt("Explain the tokens [INST] and [/INST]") is None


def test_a_data_frames_missing_rubric_is_missing_as_text_too():
    assert find_rubric({"rubrics": json.dumps(float("nan"))}) is None
