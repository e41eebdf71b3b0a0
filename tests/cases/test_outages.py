"""Backend failures never produce a score and are never attributed to the response."""

import pytest

from tests.cases.judging import GOOD, GOOD_SCORE, POINTS, TYPED, Trial, get_failure
from tests.harness import Service, build_backend_flags, wait_until
from tests.scripted import DROP, Fail, Gate, Scripted, compute_expected_score

API_KEY = "key-that-must-stay-secret"


@pytest.fixture(scope="module")
def short_timeout_service():
    flags = "--api-key", API_KEY, "--retry-seconds", 1.5, "--job-timeout", 3, "--slots", 8
    with (
        Scripted(api_key=API_KEY) as model,
        Service(*build_backend_flags(model), *flags) as service,
    ):
        yield model, service
        assert API_KEY not in service.log


@pytest.fixture
def trial(short_timeout_service):
    """A trial on a separate service with short timeouts and --slots 8."""
    model, service = short_timeout_service
    trial = Trial(service.client, model)
    wait_until(lambda: trial.score("Is it back?").status == "ok")
    model.calls.clear()
    yield trial
    model.clear()
    model.settings.api_key = API_KEY


def test_hung_call_times_out_and_releases_its_slot(trial):
    responses = [f"Answer {n}" for n in range(7)]
    *completed, timed_out = trial.client.score(trial.prompt, [*responses, "[[hang]]"], rubric=TYPED)
    expected = [compute_expected_score(response, TYPED) for response in responses]
    assert [result.score for result in completed] == pytest.approx(expected)
    assert get_failure(timed_out)[0] == "deadline"
    [call] = trial.model.find("[[hang]]")
    wait_until(lambda: call.aborted)

    gate = Gate()

    def release_on_eighth_call(_):
        if gate.arrived == 7:
            gate.release()
        return gate

    trial.model.always(trial.name, release_on_eighth_call)
    results = trial.client.score(trial.prompt, list("abcdefgh"), rubric=TYPED)
    assert [result.status for result in results] == ["ok"] * 8


@pytest.mark.parametrize("fault", [Fail(503), Fail(429), DROP], ids=["503", "429", "dropped"])
def test_transient_failure_is_retried(trial, fault):
    trial.queue_replies(fault, fault, GOOD)
    assert trial.score().score == GOOD_SCORE
    assert len(trial.calls) == 3


def test_persistent_failure_is_unavailable(trial):
    trial.model.always(trial.name, Fail(503, "the queue is full"))
    result = trial.score()
    assert get_failure(result) == ("unavailable", "backend_down")
    assert trial.model.url in result.error.message
    assert "the queue is full" in result.error.message
    assert len(trial.calls) > 2


def test_unknown_model_is_reported_and_not_retried(trial):
    trial.model.always(trial.name, Fail(404, "The model `scripted` does not exist."))
    result = trial.score()
    assert get_failure(result) == ("unavailable", "backend_misconfigured")
    assert "`scripted` does not exist" in result.error.message
    assert len(trial.calls) == 1


def test_wrong_api_key_is_reported_without_its_value(trial):
    trial.model.settings.api_key = "another"
    result = trial.score()
    assert get_failure(result)[0] == "unavailable"
    assert "401" in result.error.message
    assert "--api-key" in result.error.message
    assert API_KEY not in result.error.message


def test_rejected_request_is_not_retried(trial):
    trial.model.always(trial.name, Fail(400, "top_k is not supported"))
    result = trial.score()
    assert get_failure(result) == ("unavailable", "backend_rejected")
    assert "top_k is not supported" in result.error.message
    assert len(trial.calls) == 1


def test_regex_constraint_is_disabled_after_rejection(trial):
    trial.model.settings.constraints = False
    for response in "One", "Two":
        trial.queue_replies("[]", "[]")
        result = trial.score(response, POINTS)
        assert result.score == pytest.approx(compute_expected_score(response, POINTS))
    assert [call.status for call in trial.calls] == [200, 200, 400, 200, 200, 200, 200]
