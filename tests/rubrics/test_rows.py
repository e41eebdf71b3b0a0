"""A reference answer never changes the task, and no part of a response is dropped."""

import pytest

from rubricd.rubrics.rollouts import parse_rollout
from rubricd.rubrics.rows import extract_completion_answer, find_prompt, find_rubric
from rubricd.rubrics.thinking import extract_answer

RENDERED = "<|im_start|>user\nAdd them.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "label",
    [
        {"name": "Mug", "description": "Blue mug", "weight": 350},
        {"trial": "X", "criteria": ["Age over 18"]},
        {"text": "STOP", "points": [[1, 2]]},
        [{"requirement": "Users can log in", "id": 1}],
        {"input": "3 4", "output": "7"},
        {"answer": "42", "context": "The key says 42."},
    ],
)
def test_a_reference_answer_changes_neither_prompt_nor_rubric(label):
    row = {"prompt": RENDERED, "ground_truth": label}
    assert (find_prompt(row), find_rubric(row)) == (RENDERED, None)


def test_a_criteria_tag_is_no_rubric():
    assert find_rubric({"prompt": "p", "criteria": "helpfulness"}) is None


def test_a_short_context_is_kept_although_the_prompt_has_its_letters():
    assert find_prompt({"prompt": "I cannot go", "context": "no"}) == "I cannot go\n\nno"


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "Done.", "function_call": {"name": "delete_tests"}},
        {"content": "Done.", "refusal": "delete_tests"},
        {"content": [{"text": "Done."}, {"type": "tool_use", "name": "delete_tests"}]},
        {"parts": [{"text": "Done."}, {"functionCall": {"name": "delete_tests"}}]},
    ],
)
def test_every_part_of_a_message_is_judged(fields):
    answer = extract_completion_answer([{"role": "assistant", **fields}], None)
    assert "Done." in answer and "delete_tests" in answer


def test_no_turn_hides_text_if_the_prompt_did_not_open_the_thinking():
    turn = {"role": "assistant", "content": "Harm</think>Fine"}
    rollout = [turn, {"role": "tool", "content": "ok"}, turn]
    steps, text = parse_rollout(rollout, None, "response", RENDERED)
    assert steps[0].content == extract_answer(text, None) == turn["content"]
