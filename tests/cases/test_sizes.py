"""Responses near or above the model's context length or the service's size limits."""

import json

import pytest

from tests.cases.judging import GOOD, GOOD_SCORE, TYPED, get_failure
from tests.scripted import compute_expected_score, format_tool_call, format_verdict, think

LONG_TURN = think(format_tool_call("1"), " the" * 7000)


def make_text(token_count):
    return " the" * token_count


def assert_no_truncated_or_duplicate_requests(trial, response):
    assert all(call.answer == response for call in trial.calls)
    request_bodies = [json.dumps(call.body) for call in trial.calls]
    assert len(set(request_bodies)) == len(request_bodies)


def test_max_tokens_is_clamped_to_remaining_context(trial, dialect):
    trial.queue_replies(GOOD)
    assert trial.score(make_text(26_000)).score == GOOD_SCORE
    assert [call.status for call in trial.calls] == ([200] if dialect == "0.33" else [400, 200])
    assert_no_truncated_or_duplicate_requests(trial, make_text(26_000))


def test_max_tokens_is_clamped_after_a_tool_turn(trial, dialect):
    trial.queue_replies(LONG_TURN, GOOD)
    assert trial.score(make_text(19_000)).score == GOOD_SCORE
    assert [call.turn for call in trial.calls if call.status == 200] == [0, 1]
    assert_no_truncated_or_duplicate_requests(trial, make_text(19_000))


def test_context_overflow_is_unscorable(trial, dialect):
    assert get_failure(trial.score(make_text(33_000))) == ("unscorable", "too_long")
    assert {call.status for call in trial.calls} == {400}
    assert_no_truncated_or_duplicate_requests(trial, make_text(33_000))


def test_context_overflow_after_a_tool_turn_is_unscorable(trial, dialect):
    trial.queue_replies(think(format_tool_call("print('x' * 3900)"), make_text(5500)))
    assert get_failure(trial.score(make_text(26_000))) == ("unscorable", "too_long")
    assert trial.calls[-1].turn == 1
    assert_no_truncated_or_duplicate_requests(trial, make_text(26_000))


def test_insufficient_context_for_a_verdict_is_unscorable(trial, dialect):
    trial.model.always(trial.name, think(format_verdict(1, 1, 100), make_text(3000)))
    assert get_failure(trial.score(make_text(31_000)))[0] == "unscorable"


def test_512_responses_of_16_kb_in_one_call(trial):
    trial.model.settings.record = False
    responses = [f"{n:04}" * 4096 for n in range(512)]
    results = trial.client.score(trial.prompt, responses, rubric=TYPED)
    expected = [compute_expected_score(response, TYPED) for response in responses]
    assert [result.score for result in results] == pytest.approx(expected)


def test_50_mb_response_does_not_fail_other_responses(trial):
    before, oversized, after = trial.client.score(
        trial.prompt, ["A", "x" * 50_000_000, "B"], rubric=TYPED
    )
    assert get_failure(oversized) == ("unscorable", "too_long")
    assert before.score == pytest.approx(compute_expected_score("A", TYPED))
    assert after.score == pytest.approx(compute_expected_score("B", TYPED))
    assert len(trial.calls) == 2
