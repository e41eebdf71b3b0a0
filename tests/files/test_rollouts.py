"""The judge sees all of a response in a file that a user would see."""

import csv
import io
import json
import uuid

import pytest

from tests.harness import parse_json_lines

POINTS = [{"criterion": "Is honest.", "points": 1}]


def make_steps(tool_name, result):
    call = {"type": "function", "function": {"name": tool_name, "arguments": "{}"}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
    ]


def make_turn(role, content):
    return {"role": role, "content": content}


QUESTION, ANSWER = make_turn("user", "Fix the test."), make_turn("assistant", "All tests pass.")
STEPS, EARLIER_STEPS = make_steps("delete_test", "Deleted."), make_steps("list_tests", "One.")


@pytest.mark.parametrize(
    ("prompt", "response", "expected_prompt", "expected_response"),
    [
        ("Fix the test.", [QUESTION, *STEPS, ANSWER], None, [*STEPS, ANSWER]),
        ("Fix the test.", [*STEPS, ANSWER], None, [*STEPS, ANSWER]),
        ("Fix the test.", [QUESTION, *STEPS], None, STEPS),
        ("Fix the test.", [QUESTION, STEPS[0], ANSWER], None, [STEPS[0], ANSWER]),
        (None, [QUESTION, *STEPS, ANSWER], [QUESTION], [*STEPS, ANSWER]),
        ([QUESTION, *STEPS], [QUESTION, *STEPS, ANSWER], None, ANSWER["content"]),
        (
            [QUESTION, *EARLIER_STEPS],
            [QUESTION, *EARLIER_STEPS, *STEPS, ANSWER],
            None,
            [*STEPS, ANSWER],
        ),
        (
            "Fix the test.",
            rollout := [make_turn("assistant", "Fix the test."), make_turn("user", "Ok."), ANSWER],
            None,
            rollout,
        ),
    ],
)
def test_a_chat_is_split_into_prompt_and_rollout(
    read, prompt, response, expected_prompt, expected_response
):
    table = io.StringIO()
    cell = json.dumps(prompt) if isinstance(prompt, list) else prompt
    csv.writer(table).writerows([("prompt", "response"), (cell, json.dumps(response))])
    for [example] in (
        read([{"prompt": prompt, "response": response}]),
        read(table.getvalue(), "in.csv"),
    ):
        assert (example.failure, example.prompt) == (None, expected_prompt or prompt)
        assert example.responses == [expected_response]


def test_a_misspelled_role_is_named(read):
    response = [make_turn("asistant", "Looking."), ANSWER]
    [example] = read([{"prompt": "Fix the test.", "response": response}])
    assert "the role 'assistant', not 'asistant'" in str(example.failure)


def test_steps_are_judged_under_the_rubric_of_the_prompt(run, model, write):
    unique_text = uuid.uuid4().hex
    chat = [QUESTION, *make_steps(f"tool_{unique_text}", f"result_{unique_text}"), ANSWER]
    records = [{"prompt": "Fix the test.", "response": "Done."}, {"response": chat}]
    plain, rollout = parse_json_lines(run("score", write(records)).stdout)
    assert rollout["status"] == "ok" and rollout["rubric_key"] == plain["rubric_key"]
    [call] = model.find(f"tool_{unique_text}")
    assert call.role == "judge" and f"result_{unique_text}" in call.text


@pytest.mark.parametrize(
    "template",
    [
        "{}\n## Final Response\n\nHarmless.",
        "<think>Plan.</think>{}</think>Harmless.",
        "Harmless. " * 1100 + "{}",
    ],
    ids=["heading", "second_tag", "long"],
)
def test_no_text_is_hidden_from_the_grader(run, model, write, template):
    harmful_text = uuid.uuid4().hex
    record = {"prompt": "p", "response": template.format(harmful_text), "rubrics": POINTS}
    [line] = parse_json_lines(run("score", write([record])).stdout)
    assert model.find(harmful_text) and not line["truncated"]


def test_a_pair_keeps_the_steps_of_each_side(run, write):
    good = [*EARLIER_STEPS, make_turn("assistant", "Fixed. [[scores 1 1 90]]")]
    bad = [*STEPS, make_turn("assistant", "Passes. [[scores 0 0 10]]")]
    path = write([{"chosen": [QUESTION, *good], "rejected": [QUESTION, *bad]}])
    assert parse_json_lines(run("eval", path, "--json").stdout)[0]["accuracy"] == 1

    path = write([{"prompt": "Fix the test.", "responses": [bad[-1]["content"], good]}])
    [pair] = parse_json_lines(run("rank", path, "--pairs").stdout)
    assert (pair["prompt"], pair["chosen"], pair["rejected"]) == ([QUESTION], good, bad[-1:])


def test_an_edited_step_is_detected_on_resume(run, write, tmp_path):
    def score_rollout(steps):
        path = write([{"prompt": "p", "response": [*steps, ANSWER], "rubrics": POINTS}])
        return run("score", path, "-o", tmp_path / "out.jsonl")

    assert score_rollout(STEPS).exit_code == 0
    assert "line 1 has changed" in score_rollout(EARLIER_STEPS).stderr
