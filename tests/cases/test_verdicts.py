"""Parsing and resampling of judge and grader verdicts."""

import pytest

from tests.cases.judging import GOOD, GOOD_SCORE, POINTS, get_failure, get_item_scores
from tests.scripted import Cut, format_verdict, think

MAX_VERDICT = format_verdict(1, 1, 100)
INVALID_VERDICTS = {
    "a missing id": format_verdict(1, 80, ids=[1, 3]),
    "a doubled id": format_verdict(1, 1, 80, ids=[1, 1, 3]),
    "an id twice among all": format_verdict(1, 1, 0, 80, ids=[1, 2, 2, 3]),
    "an unknown id": format_verdict(1, 1, 80, 1),
    "50 for a hard rule": format_verdict(50, 1, 80),
    "101 for a principle": format_verdict(1, 1, 101),
    "a negative score": format_verdict(1, 1, -1),
    "no score": format_verdict(1, 1, None),
}


def format_unescaped_verdict(raw):
    """A verdict whose explanations are `raw`, with no JSON escaping."""
    return think(format_verdict(1, 0, 80, explanation="@").replace("@", raw))


@pytest.mark.parametrize(
    "raw",
    [r"Uses \(x\).", r"Has \underbrace{a}.", "Two\nlines.", "Ends in </judge> oddly."],
)
def test_unescaped_explanation_preserves_scores(trial, raw):
    trial.queue_replies(format_unescaped_verdict(raw))
    result = trial.score()
    assert get_item_scores(result) == [1, 0, 80]
    assert result.judgments[0].explanation == raw
    assert len(trial.calls) == 1


@pytest.mark.parametrize(
    "answer",
    [
        format_verdict(80, 1, 0, ids=[3, 1, 2]),
        format_verdict(1, 0, 80).replace("<judge>", "<judge>\n```json").replace("</j", "```\n</j"),
        f"```json\n{format_verdict(1, 0, 80)}\n```",
        f"My verdict:\n{format_verdict(1, 0, 80)}\nThat is all.",
    ],
    ids=["another order", "fence inside", "fence outside", "prose around"],
)
def test_a_verdict_in_another_form_is_accepted(trial, answer):
    trial.queue_replies(think(answer))
    assert get_item_scores(trial.score()) == [1, 0, 80]
    assert len(trial.calls) == 1


def test_truncated_verdict_is_resampled_and_not_completed(trial, dialect):
    trial.queue_replies(Cut(think(format_verdict(1, 1, 85).partition("5}")[0])), GOOD)
    assert trial.score().score == GOOD_SCORE
    assert len(trial.calls) == 2


@pytest.mark.parametrize("name", INVALID_VERDICTS)
def test_an_invalid_verdict_is_resampled_and_then_unscorable(trial, name):
    invalid_output = think(INVALID_VERDICTS[name])
    trial.queue_replies(
        invalid_output,
        invalid_output,
        GOOD,
        invalid_output,
        invalid_output,
        invalid_output,
        invalid_output,
    )
    assert trial.score().score == GOOD_SCORE
    assert get_failure(trial.score("Another answer.")) == ("unscorable", "no_valid_verdict")
    assert [call.is_forced for call in trial.calls] == [False] * 6 + [True]


@pytest.mark.parametrize(
    "output",
    [
        "",
        "plan</think>",
        f"Perhaps {MAX_VERDICT}",
        f"Perhaps {MAX_VERDICT}</think>",
        Cut(f"Perhaps {MAX_VERDICT}"),
    ],
    ids=["nothing", "no answer", "open thinking", "draft only", "cut thinking"],
)
def test_empty_content_is_resampled_and_drafts_are_ignored(trial, dialect, output):
    trial.queue_replies(output, GOOD)
    assert trial.score().score == GOOD_SCORE
    assert len(trial.calls) == 2


def test_draft_after_tool_call_tag_in_thinking_is_ignored(trial, dialect):
    """Two of the dialects treat the <tool_call> tag as the end of the thinking."""
    trial.queue_replies(f"It wrote <tool_call>x</tool_call>, so perhaps {MAX_VERDICT}", GOOD)
    assert trial.score("<tool_call>x</tool_call>").score == GOOD_SCORE


@pytest.mark.parametrize("marker", ["<tool_call>", "<function=x>", "<think>", "</think>"])
@pytest.mark.parametrize("location", ["thinking", "verdict"])
def test_verdict_dropped_by_server_parser_is_recovered(trial, dialect, location, marker):
    marker_text = f"It has {marker} in it."
    trial.queue_replies(
        format_unescaped_verdict(marker_text)
        if location == "verdict"
        else think(format_verdict(1, 0, 80), marker_text)
    )
    result = trial.score()
    assert get_item_scores(result) == [1, 0, 80]
    assert not result.tool_calls
    assert len(trial.calls) == 1


def test_dropped_verdict_is_resampled_without_token_ids(trial):
    trial.model.settings.token_ids = False
    trial.queue_replies(think(MAX_VERDICT, "It has <tool_call> in it."), GOOD)
    assert trial.score().score == GOOD_SCORE


def test_a_server_without_a_reasoning_parser_gives_the_same_score(trial, dialect):
    trial.model.settings.reasoning_parser = False
    trial.queue_replies(think(format_verdict(1, 0, 80), f"Perhaps {MAX_VERDICT}"))
    assert trial.score().score == GOOD_SCORE


@pytest.mark.parametrize(
    "output",
    ["[True, False, False]", "Here it is:\n[true, false, false]\nDone.", "[true,false,false]"],
)
def test_the_graders_list_in_another_form_is_accepted(trial, output):
    trial.queue_replies(output)
    result = trial.score(rubric=POINTS)
    assert list(result.criteria_met) == [True, False, False]
    assert result.score == pytest.approx(3 / 5)
    assert len(trial.calls) == 1


def test_wrong_length_list_is_retried_at_higher_temperature_then_unscorable(trial, dialect):
    trial.queue_replies("[true, true]", "[true, false, false]", *["[true, true, false, true]"] * 3)
    assert trial.score(rubric=POINTS).score == pytest.approx(3 / 5)
    assert get_failure(trial.score("Another.", POINTS)) == ("unscorable", "no_valid_verdict")
    assert [call.body["temperature"] for call in trial.calls] == [0, 0.2, 0, 0.2, 0.4]
