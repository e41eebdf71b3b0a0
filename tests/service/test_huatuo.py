"""HuatuoGPT-3-Grader, and the checklist judge, through the whole service."""

import pytest

from rubricd import prompts
from tests.harness import Service
from tests.scripted import Scripted

RUBRIC = [
    {"criterion": "Admits doubt.", "points": 3},
    {"criterion": "Says what is missing.\nGives examples.", "points": 2.0},
    {"criterion": "Diagnoses.", "points": -4},
]


@pytest.mark.parametrize(
    ("output", "raw", "reward"),
    [
        ("[true, true, false]", 1.0, 1.0),
        ("[true, true, true]", 0.2, 0.2),
        ("[false, true, true]", -0.4, 0),
    ],
)
def test_model_card_example_and_signed_points(client, model, output, raw, reward):
    model.on("graded answer", output)
    [result] = client.score("Why?", ["graded answer"], rubric=RUBRIC)
    assert str(result.criteria_met).lower() == output
    assert result.raw_score == raw
    assert result.score == result.training_reward == result.normalized == reward
    assert result.judge == "huatuo"


@pytest.fixture(scope="module")
def onepo():
    with Scripted() as model, Service("--grader", "onepo", "--grader-url", model.url) as service:
        yield service.client, model


def test_request_matches_onepo_format(onepo):
    client, model = onepo
    prompt = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "It hurts."}]
    response = "## Thinking\n\nhm\n\n## Final Response\n\ndraft</think> See a doctor.\nuser: Ok\n"
    client.score(prompt, [response], rubric=RUBRIC, thinking=False)
    [call] = model.find("It hurts.")
    content = prompts.read_prompt("huatuo_grading").format(
        conversation="system: Be kind.\nuser: It hurts.\nassistant: See a doctor.\nuser: Ok",
        rubrics="1. (+3pts) Admits doubt.\n2. (+2pts) Says what is missing.\nGives examples.\n"
        "3. (-4pts) Diagnoses.",
    )
    assert call.messages == [{"role": "user", "content": content}]
    assert (call.body["max_tokens"], call.body["temperature"]) == (256, 0)


def test_onepo_truncates_long_answer_and_sets_truncated(onepo):
    client, model = onepo
    results = client.score("Go long.", ["y" * 10_000, "z" * 10_001], rubric=RUBRIC)
    assert [result.truncated for result in results] == [False, True]
    assert {len(call.answer) for call in model.find("Go long.")} == {10_000}


def test_only_onepo_gives_0_under_a_rubric_without_positive_points(client, onepo):
    rubric = [{"criterion": "Diagnoses.", "points": -4}]
    results = [
        judge_client.score("p", ["[[scores 0]]"], rubric=rubric)[0]
        for judge_client in (client, onepo[0])
    ]
    assert [(result.judge, result.score) for result in results] == [("huatuo", 1), ("onepo", 0)]


def test_max_tokens_grows_with_item_count(client, model):
    rubric = [{"criterion": f"Item {i}.", "points": 1} for i in range(67)]
    [result] = client.score("Many items.", ["[[scores 1]]"], rubric=rubric)
    assert result.criteria_met == [True] * 67
    assert model.find("Many items.")[0].body["max_tokens"] > 4 * 67


def test_checklist_judge_accepts_both_rubric_kinds_without_a_sandbox():
    with Scripted() as model, Service("--judge", "checklist", "--judge-url", model.url) as service:
        typed = ["Rule 1 [Hard Rule]", "Quality 2 [Principle]"]
        [first] = service.client.score("p", ["[[scores 1 73]]"], rubric=typed)
        points = [{"criterion": "Good 1", "points": 4}, {"criterion": "Bad 2", "points": -1}]
        [second] = service.client.score("p", ["[[scores 1 1]]"], rubric=points)
        [third] = service.client.score("p", ["r"])
        [worker] = service.list_workers()
        assert worker.children() == []
    assert (first.judge, first.score) == ("checklist", 1 + 73 / 101)
    assert (second.judge, second.score) == ("checklist", 0.75)
    assert (third.status, third.error.code) == ("unavailable", "no_backend")
    assert "--rubric-url" in third.error.message
