"""Judges behind hosted APIs: strict about fields, limited in rate, and billed for every call."""

import itertools
import time
import urllib.request

import httpx2
import openai
import pytest

from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.workers.inference import errors
from rubricd.workers.inference.replica import Replica
from tests.cases.judging import POINTS, TYPED, Trial, get_failure
from tests.harness import find_free_port, wait_until
from tests.scripted import PLAY, Fail, Finish, Model, Scripted, compute_expected_score
from tests.workers.general_judges import ONE_POINT, serve_judges

KEY, OTHER_KEY, QUERY_KEY = "first-secret", "second-secret", "secret-in-the-query-string"
QUERY = f"api-version=2026-01-01&sig=a%2Fb%2B%3D&code={QUERY_KEY}"
REASONING_MODEL = {"unsupported_fields": ("max_tokens", "temperature")}
# By judge name: the keys of its table, and the settings of its own server.
JUDGES = {
    "default": ({}, {}),
    "checklist": ({"protocol": "checklist"}, {}),
    "checklist-reasoning": ({"protocol": "checklist"}, REASONING_MODEL),
    "checklist-thinking": ({"protocol": "checklist"}, {"models": [Model(id="thinking")]}),
    "legacy": ({}, {"unsupported_fields": ("max_completion_tokens", "response_format")}),
    "request": ({"request": {"temperature": 0.0, "max_tokens": 500}}, {}),
    "rejected": ({"request": {"temperature": 0.0}}, REASONING_MODEL),
    "keyed": ({"api_key_env": "FIRST_KEY"}, {"api_key": KEY, "query": QUERY}),
    "other-key": ({"api_key_env": "OTHER_KEY"}, {"api_key": OTHER_KEY}),
    "no-listing": ({"model": "scripted"}, {"models_status": 404}),
    "no-permission": ({"model": "scripted"}, {"models_status": 403}),
    "unknown-model": ({"model": "typo"}, {}),
    "limited": ({"max_concurrency": 3}, {"delay": 0.03}),
    "rate-limited": ({}, {}),
    "no-credit": ({}, {}),
    "faulty": ({"model": "scripted"}, {}),
}


@pytest.fixture(scope="module")
def deployment():
    servers = {name: Scripted(hosted=True, **pair[1]).start() for name, pair in JUDGES.items()}
    tables = {
        name: {
            "protocol": "per_item",
            "urls": ["?".join(filter(None, [server.url, server.settings.query]))],
            **JUDGES[name][0],
        }
        for name, server in servers.items()
    }
    port = find_free_port()
    flags = "--retry-seconds", 2, "--log-level", "debug", "--metrics-listen", f"127.0.0.1:{port}"
    environment = {"FIRST_KEY": KEY, "OTHER_KEY": OTHER_KEY, "RUBRICD_API_KEY": "flag-secret"}
    with serve_judges(tables, *flags, env=environment) as service:
        service.worker_metrics_url = f"http://127.0.0.1:{port + 1}/metrics"
        yield service, servers
    for server in servers.values():
        server.__exit__()


class HostedTrial(Trial):
    def __init__(self, deployment, judge):
        self.service, self.judge = deployment[0], judge
        super().__init__(self.service.client, deployment[1][judge])

    def score(self, response="An answer.", rubric=ONE_POINT):
        return super().score(response, rubric, judge=self.judge)

    def assert_scores(self, rubric=POINTS):
        result = self.score(rubric=rubric)
        assert result.score == pytest.approx(compute_expected_score("An answer.", rubric)), result


@pytest.mark.parametrize("judge", ["default", "checklist"])
def test_a_strict_server_rejects_no_request(deployment, judge):
    trial = HostedTrial(deployment, judge)
    trial.assert_scores(TYPED)
    trial.assert_scores(POINTS)
    assert [call.status for call in trial.calls] == [200] * 6


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        ("legacy", {"max_tokens"}),
        ("checklist-reasoning", {"max_completion_tokens", "logprobs", "top_logprobs"}),
    ],
)
def test_rejected_optional_fields_are_left_out_of_later_calls(deployment, judge, expected):
    trial = HostedTrial(deployment, judge)
    trial.assert_scores()
    assert [call.status for call in trial.calls] == [400, 400, 200, 200, 200]
    assert trial.calls[-1].body.keys() == {"model", "messages", *expected}


def test_checklist_disables_the_thinking_of_a_model_behind_a_gateway(deployment):
    trial = HostedTrial(deployment, "checklist-thinking")
    trial.queue_replies(Finish({"message": {"reasoning": "Okay"}}))
    trial.assert_scores()
    sent = ["chat_template_kwargs" in call.body for call in trial.calls]
    assert sent[:2] == [False, True]


def test_request_fields_replace_the_protocols(deployment):
    trial = HostedTrial(deployment, "request")
    trial.assert_scores()
    body = trial.calls[0].body
    assert (body["temperature"], body["max_tokens"]) == (0, 500)
    assert "max_completion_tokens" not in body


def test_a_rejected_request_field_is_reported_and_never_dropped(deployment):
    trial = HostedTrial(deployment, "rejected")
    result = trial.score()
    assert get_failure(result) == ("unavailable", "backend_rejected")
    assert "'temperature' is not supported" in result.error.message
    assert len(trial.calls) == 1


def test_each_key_reaches_only_its_own_server(deployment):
    keys = {"keyed": KEY, "other-key": OTHER_KEY, "default": "EMPTY"}
    for judge, key in keys.items():
        trial = HostedTrial(deployment, judge)
        trial.assert_scores()
        sent = {value for call in trial.calls for value in call.headers.values()}
        assert {value for value in sent if "Bearer" in value or "secret" in value} == {
            f"Bearer {key}"
        }


def test_no_key_reaches_a_result_log_or_metric(deployment):
    trial = HostedTrial(deployment, "keyed")
    trial.assert_scores()
    trial.model.always(trial.name, Fail(400, f"Bad request by {KEY} to /v1?{QUERY}, {QUERY_KEY}"))
    message = trial.score().error.message
    with urllib.request.urlopen(trial.service.worker_metrics_url) as reply:
        metrics = reply.read().decode()
    for text in message, metrics, trial.service.log:
        assert trial.model.url in text
        assert "secret" not in text
    assert "secret" not in str(trial.client.info())


@pytest.mark.parametrize("judge", ["no-listing", "no-permission"])
def test_a_named_model_needs_no_listing(deployment, judge):
    trial = HostedTrial(deployment, judge)
    trial.assert_scores()
    assert trial.score().model == "scripted"


def test_an_unknown_model_is_reported_at_its_first_call(deployment):
    trial = HostedTrial(deployment, "unknown-model")
    result = trial.score()
    assert get_failure(result) == ("unavailable", "backend_misconfigured")
    assert "`typo` does not exist" in result.error.message


def test_max_concurrency_bounds_fan_out_and_control_requests(deployment):
    trial = HostedTrial(deployment, "limited")
    rubric = [{"criterion": f"Item {n}.", "points": 1} for n in range(8)]
    trial.assert_scores(rubric)
    assert trial.model.peak == 3
    trial.model.on("Item 3.", *["No verdict."] * 2)
    for kind in rubric, TYPED:
        responses = [f"Response {n}" for n in range(6)]
        results = trial.client.score(trial.prompt, responses, rubric=kind, judge="limited")
        assert [result.status for result in results] == ["ok"] * 6
    assert trial.model.peak == 3


def test_retry_after_delays_every_call_of_the_judge(deployment):
    trial = HostedTrial(deployment, "rate-limited")
    replies, call_times = itertools.chain([Fail(429, retry_after="1")], itertools.repeat(PLAY)), []
    trial.model.always("", lambda call: call_times.append(time.monotonic()) or next(replies))
    trial.assert_scores()
    assert min(call_times[1:]) - call_times[0] >= 1


def test_an_exhausted_quota_is_reported_without_retries(deployment):
    trial = HostedTrial(deployment, "no-credit")
    trial.queue_replies(Fail(429, "You exceeded your current quota.", code="insufficient_quota"))
    result = trial.score()
    assert get_failure(result) == ("unavailable", "backend_misconfigured")
    assert "no credit" in result.error.message
    trial.assert_scores()


def test_an_ejected_api_gets_control_requests_only_while_jobs_wait(deployment):
    trial = HostedTrial(deployment, "faulty")
    trial.model.settings.fault = "nonsense"
    assert get_failure(trial.score()) == ("unavailable", "backend_down")

    def awaits_demand():
        backends = [backend for backend in trial.client.info().backends if backend.warnings]
        return any(trial.model.url in str(item.warnings) and item.slots for item in backends)

    wait_until(awaits_demand)
    call_count = len(trial.model.calls)
    time.sleep(2)
    assert len(trial.model.calls) == call_count
    assert awaits_demand()
    trial.model.settings.fault = None
    trial.assert_scores()
    assert set(trial.model.paths) == {"/v1/chat/completions", "/v1/models", "/metrics"}


@pytest.mark.parametrize(
    ("url", "owner", "expected"),
    [
        ("http://127.0.0.1/v1", "vllm", False),
        ("https://127.0.0.1/v1", "vllm", True),
        ("http://127.0.0.1/v1", "openai", True),
    ],
)
def test_only_a_private_engine_counts_as_free(url, owner, expected):
    config = BackendConfig(name="mine", protocol="per_item", urls=(url,))
    replica = Replica(url, url, config, WorkerSettings())
    replica.model_entry = {"id": "model", "owned_by": owner}
    assert replica.is_billed == expected


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (400, {"message": "Too much.", "code": "context_length_exceeded"}, "ContextLength"),
        (400, {"message": "prompt is too long: 213462 tokens > 200000"}, "ContextLength"),
        (400, [{"error": {"message": "The input token count (9) exceeds"}}], "ContextLength"),
        (400, {"message": "request exceeds the available context size"}, "ContextLength"),
        (413, {"message": "Request too large for model m on tokens per minute"}, "RequestRejected"),
        (429, {"message": "You exceeded your current quota", "code": 429}, "Overloaded"),
        (529, {"message": "Overloaded"}, "Overloaded"),
        (402, {"message": "Insufficient Balance"}, "MisconfiguredBackend"),
        (400, {"message": "Your credit balance is too low"}, "MisconfiguredBackend"),
        (400, {"message": "litellm.ContentPolicyViolationError"}, "ContentFilter"),
    ],
)
def test_errors_of_hosted_apis_are_classified(status, body, expected):
    response = httpx2.Response(status, request=httpx2.Request("POST", "http://127.0.0.1"))
    error = openai.APIStatusError("", response=response, body=body)
    assert type(errors.classify_http_error(error, "api", [])).__name__ == f"{expected}Error"


@pytest.mark.parametrize(
    ("api_key", "query", "text", "expected"),
    [
        (None, "version=2&key=short-key", "short-key in version 2", "[key] in version 2"),
        (None, "a=1&sig=a%2Fb", "a%2Fb or a/b", "[key] or [key]"),
        ("x", "", "x: max_tokens exceeds the context", "[key]: max_tokens exceeds the context"),
        (QUERY_KEY, "", f"Bearer%20{QUERY_KEY}", "Bearer%20[key]"),
    ],
)
def test_redaction_removes_every_key_and_no_other_text(api_key, query, text, expected):
    assert errors.redact_secrets(text, errors.list_secrets(api_key, query)) == expected
