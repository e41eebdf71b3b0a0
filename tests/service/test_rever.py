"""ReVeR through the whole service. The scripted server checks the protocol of every request."""

import json

import pytest

from tests.scripted import Gate, format_rubric, format_tool_call, format_verdict, think


def make_typed_rubric(rule_count, principle_count):
    return [f"Rule {i}. [Hard Rule]" for i in range(rule_count)] + [
        {"criterion": f"Quality {i}.", "kind": "principle"} for i in range(principle_count)
    ]


@pytest.mark.parametrize(
    ("rules", "principles", "expected"),
    [
        ([1, 1, 1], [100, 90], 3.9406),
        ([0, 0, 0], [45, 20], 0.3218),
        ([0, 1, 1, 1], [10], 3.0990),
        ([0, 1, 0, 1], [0], 2.0000),
    ],
)
def test_scores_match_paper_examples(client, model, rules, principles, expected):
    model.on("worked value", think(format_verdict(*rules, *principles)))
    [result] = client.score(
        "p", ["worked value"], rubric=make_typed_rubric(len(rules), len(principles))
    )
    assert round(result.score, 4) == expected
    assert result.normalized == pytest.approx(result.score / (len(rules) + 100 / 101))
    assert [judgment.score for judgment in result.judgments] == rules + principles
    assert (result.judge, result.model) == ("rever", "scripted")


def test_the_judge_gets_one_json_message_with_labelled_criteria(client, model):
    client.score("Écris.", ["plan</think>\n\nVoilà"], rubric=make_typed_rubric(1, 1))
    [call] = model.find("Voilà")
    rubrics = [
        {"rubric_id": 1, "criterion": "Rule 0. [Hard Rule]"},
        {"rubric_id": 2, "criterion": "Quality 0. [Principle]"},
    ]
    expected = {"instruction": "Écris.", "response": "Voilà", "rubrics": rubrics}
    assert call.messages[1]["content"] == json.dumps(expected, ensure_ascii=False)


def test_generated_rubric_is_used_for_judging(client, model):
    block = format_rubric("Names a bird. [Hard Rule]", "Is vivid. [Principle]")
    model.on("Name a bird", think(block))
    [result] = client.score("Name a bird", ["Wren [[scores 1 95]]"])
    judged = [(item.rubric_id, item.criterion, item.kind, item.score) for item in result.judgments]
    assert judged == [(1, "Names a bird.", "hard_rule", 1), (2, "Is vivid.", "principle", 95)]
    assert result.rubric_key == client.rubric("Name a bird").key


def test_three_tool_calls_run_and_the_fourth_model_call_has_no_tools(client, model):
    programs = ["len(response.split())", "print(instruction)", "1 / 0"]
    turns = [think(format_tool_call(code), f"Thought {i}.") for i, code in enumerate(programs)]
    model.on("count these words", *turns, think(format_verdict(1)))
    [result] = client.score("Count.", ["count these words"], rubric=make_typed_rubric(1, 0))
    calls = model.find("count these words")
    assert ["tools" in call.body for call in calls] == [True, True, True, False]
    assistant_messages = [
        message for message in calls[-1].messages if message["role"] == "assistant"
    ]
    assert [message["reasoning"].strip() for message in assistant_messages] == [
        "Thought 0.",
        "Thought 1.",
        "Thought 2.",
    ]
    replies = [
        json.loads(message["content"])
        for message in calls[-1].messages
        if message["role"] == "tool"
    ]
    assert replies[0] == {"ok": True, "stdout": "", "result": "3", "error": None}
    assert replies[1]["stdout"] == "Count.\n"
    assert "ZeroDivisionError" in replies[2]["error"]
    assert [(call.code, call.ok) for call in result.tool_calls] == list(
        zip(programs, [True, True, False], strict=True)
    )
    assert (result.score, result.usage.model_calls) == (1, 4)


def test_samples_are_averaged_and_each_is_reported(client):
    [result] = client.score(
        "p", ["[[scores 1 80 | 0 20 | 1 50]]"], rubric=make_typed_rubric(1, 1), samples=3
    )
    scores = sorted(sample.score for sample in result.samples)
    assert scores == pytest.approx([20 / 101, 1 + 50 / 101, 1 + 80 / 101])
    assert result.score == pytest.approx(2 / 3 + 50 / 101)
    assert result.valid_samples == 3


def test_an_empty_answer_is_judged_like_any_other(client, model):
    model.on("Say nothing", think(format_verdict(1)))
    assert client.score("Say nothing", [""], rubric=make_typed_rubric(1, 0))[0].score == 1


def test_events_arrive_before_the_slowest_response_is_done(client, model):
    model.on("the slow one", gate := Gate())
    events = client.stream(
        [{"id": "q", "prompt": "Race.", "responses": ["the slow one", "[[tool]]"]}]
    )
    early_events = [next(events) for _ in range(7)]
    assert [event.type for event in early_events] == [
        *("rubric", "tool_call", "judgment", "judgment", "judgment", "result", "progress")
    ]
    assert {(event.id, event.index) for event in early_events[1:6]} == {("q", 1)}
    assert early_events[1].tool_call.result == "42"
    assert (early_events[-1].progress.done, early_events[-1].progress.total) == (1, 2)
    gate.release()
    assert [(event.index, event.result.status) for event in events if event.result] == [(0, "ok")]
