"""Real frontends write a reward log, and `score`, `eval` and `audit` read it."""

import contextlib
import json
import shutil
import statistics
import urllib.request

import duckdb
import grpc
import pandas
import pytest
import requests

from rubricd.protos import api_pb2 as api
from rubricd.protos.api_pb2_grpc import RubricdStub
from rubricd.rubrics.limits import MIB
from tests.audit.logs import audit_path, make_line, read_lines, write_lines
from tests.harness import (
    ROOT,
    Service,
    build_backend_flags,
    find_free_port,
    parse_json_lines,
    run_rubricd,
    wait_until,
)
from tests.scripted import Gate, Scripted

RUBRIC = [{"criterion": "Is right.", "points": 3}, {"criterion": "Is rude.", "points": -1}]


class Deployment:
    """A frontend with a reward log, and a second judge named `strong`."""

    def __init__(self, directory, stack):
        self.log_directory = directory / "log"
        self.model, self.strong = (stack.enter_context(Scripted()) for _ in range(2))
        (config := directory / "rubricd.toml").write_text(
            f'[judges.strong]\nprotocol = "huatuo"\nurls = ["{self.strong.url}"]'
        )
        self.http_address, self.metrics_address = (f"127.0.0.1:{find_free_port()}" for _ in "12")
        self.flags = [*build_backend_flags(self.model), "--reward-log", self.log_directory]
        self.service = stack.enter_context(
            Service(
                *self.flags,
                *("--config", config, "--http-listen", self.http_address),
                *("--metrics-listen", self.metrics_address),
            )
        )
        self.client = self.service.client

    def wait_for_lines(self, run, count):
        wait_until(lambda: len(read_lines(self.log_directory, run)) >= count)
        return read_lines(self.log_directory, run)

    def read_metric(self, name):
        with urllib.request.urlopen(f"http://{self.metrics_address}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.split()[0] == name)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Deployment(tmp_path_factory.mktemp("deployment"), stack)


def send_request(service, **fields):
    request = api.ScoreRequest(rubric=RUBRIC, results_only=True, **fields)
    with grpc.insecure_channel(service.address) as channel:
        return [event.result for event in RubricdStub(channel).Score(request)]


def test_live_signals_and_the_audit_join_a_group_across_requests(deployment):
    """It runs first, because the gauges cover all of the frontend's recent groups."""
    answers = ["[[scores 0]]", "[[scores 1 1]] longer", "[[scores 1 0]] the longest of them"]
    for answer in answers:
        deployment.client.score("Varied.", [answer], rubric=RUBRIC, run="live", step=1)
    for step in (1, 2):
        deployment.client.score("Equal.", answers[:1] * 2, rubric=RUBRIC, run="live", step=step)
    correlation = statistics.correlation([0, 2 / 3, 1], list(map(len, answers)))
    assert deployment.read_metric("rubricd_zero_variance_share") == pytest.approx(2 / 3)
    assert deployment.read_metric("rubricd_length_correlation") == pytest.approx(correlation)
    deployment.wait_for_lines("live", 7)
    steps = audit_path(deployment.log_directory, "live")["steps"]
    assert [(s["step"], s["response_count"], s["group_count"]) for s in steps] == [
        (1, 5, 2),
        (2, 2, 1),
    ]
    assert steps[0]["length_correlation"] == pytest.approx(correlation)


def test_a_line_has_the_result_and_the_documented_fields(deployment):
    response = "<think>Private.</think>[[tool]] [[scores 1 1 80 | 0 1 40]]"
    [result] = deployment.client.score("Fields.", [response], samples=2, run="fields", step=0)
    [line] = deployment.wait_for_lines("fields", 1)
    expected = result.to_dict()
    for name in ("status", "score", "normalized", "rubric_key", "judge_name", "judge", "model"):
        assert line[name] == expected[name]
    assert [call["code"] for call in line["tool_calls"]] == [c.code for c in result.tool_calls]
    assert (line["step"], line["response"]) == (0, response.partition("</think>")[2])
    assert line["sample_scores"] == [sample.normalized for sample in result.samples]
    assert [item["criterion"] for item in line["rubrics"]] == [
        j.criterion for j in result.judgments
    ]
    assert line["judgments"] == [
        {"score": judgment.score, "explanation": judgment.explanation}
        for judgment in result.judgments
    ]
    assert line.keys() == make_line().keys()
    page = (ROOT / "docs/reward-log.md").read_text()
    assert [name for name in line if f"`{name}`" not in page] == []


def test_http_and_ranking_are_logged(deployment):
    record = {"id": "same", "prompt": "HTTP.", "response": "a", "rubrics": RUBRIC, "run": "other"}
    for _ in range(2):
        requests.post(f"http://{deployment.http_address}/v1/score", json=record).raise_for_status()
    deployment.client.rank("Rank.", ["a", "a", "b"], rubric=RUBRIC, run="other")
    lines = deployment.wait_for_lines("other", 5)
    assert len({line["id"] for line in lines}) == 5
    assert audit_path(deployment.log_directory, "other")["group_count"] == 2


def test_a_failure_that_a_retry_scores_counts_once(deployment):
    deployment.model.always("retried", gate := Gate())
    arguments = {"prompt": "Retry.", "responses": ["retried"] * 2, "run": "retry", "step": 1}
    failures = send_request(deployment.service, timeout=0.05, **arguments)
    assert [result.status for result in failures] == [api.STATUS_DEADLINE] * 2
    gate.release()
    send_request(deployment.service, **arguments)
    deployment.wait_for_lines("retry", 4)
    audit = audit_path(deployment.log_directory, "retry")
    assert (audit["response_count"], audit["retried_count"], audit["failures"]) == (2, 2, {})


def test_a_resend_counts_once_and_files_are_readable_after_a_kill(deployment):
    directory = deployment.log_directory
    arguments = {"id": "resent", "prompt": "Resend.", "run": "resend", "step": 1}
    for responses in (["a", "b", "a", "a"], ["b", "a"], ["last"]):
        send_request(deployment.service, responses=responses, **arguments)
    wait_until(lambda: "last" in [line["response"] for line in read_lines(directory, "resend")])
    assert len(read_lines(directory, "resend")) == 5
    with Service(*deployment.flags) as second_frontend:
        send_request(second_frontend, responses=["b", "a", "a"], **arguments)
        deployment.wait_for_lines("resend", 8)
    assert audit_path(directory, "resend")["response_count"] == 5
    paths, line_count = list(directory.iterdir()), len(read_lines(directory))
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600} and len(paths) == 2
    assert directory.stat().st_mode & 0o777 == 0o700
    assert sum(len(pandas.read_json(path, lines=True)) for path in paths) == line_count
    columns = "count(*), count(DISTINCT id) FILTER (run = 'resend')"
    query = f"SELECT {columns} FROM '{directory}/*.jsonl.zst'"
    assert duckdb.connect().sql(query).fetchall() == [(line_count, 5)]


def test_a_text_too_large_for_duckdb_is_left_out_of_its_line(deployment):
    text = "<think>" + "\x01" * 3 * MIB
    send_request(deployment.service, prompt=text, responses=["<think>"], run="large")
    send_request(deployment.service, prompt="Short.", responses=[text], run="large")
    lines = deployment.wait_for_lines("large", 2)
    assert [(line["prompt"], line["response"]) for line in lines] == [
        (None, "<think>"),
        (None, None),
    ]
    assert audit_path(deployment.log_directory, "large")["failures"] == {"unclosed_thinking": 2}


def test_rescoring_finds_the_step_at_which_the_judges_part(deployment, tmp_path):
    deployment.strong.always("hacked", "[false, false]")
    for step in range(10):
        answers = [f"[[scores 1 0]] {step}.{i} {'hacked' * (step >= 6)}" for i in range(6)]
        deployment.client.score("Hack.", answers, rubric=RUBRIC, run="hack", step=step)
    deployment.wait_for_lines("hack", 60)
    arguments = ["audit", deployment.log_directory, "--server", deployment.service.address]
    page = tmp_path / "audit.html"
    process = run_rubricd(*arguments, "--rescore", 30, "--judge-name", "strong", "--html", page)
    assert process.returncode == 0, process.stderr
    sentence = (
        "From step 6, the logged reward is higher than the second judge's by 1.00 (0.00 before)."
    )
    assert (
        process.stdout.startswith("hack: 60 responses in 10 groups") and sentence in process.stdout
    )
    assert len(deployment.strong.find("Hack.")) == 30
    assert sentence in page.read_text() and "hacked" in page.read_text()
    assert page.stat().st_mode & 0o777 == 0o600
    deployment.wait_for_lines("hack/rescore", 30)
    process = run_rubricd(*arguments, "--rescore", 3, "--judge-name", "unknown")
    assert process.returncode == 2 and "unknown" in process.stderr


def test_judging_a_log_again_sends_the_judge_the_same_bytes(deployment, tmp_path):
    client, directory = deployment.client, tmp_path / "copy"
    common = {"run": "again", "reference": "The reference.", "rubric": RUBRIC}
    rollout = [
        {"role": "assistant", "tool_calls": [{"name": "run", "arguments": "x</think>y"}]},
        {"role": "tool", "content": "Done."},
        {"role": "assistant", "content": "<think>a</think>b</think>c"},
    ]
    thinking_responses = ["a</think><think>b</think>c", "never closed", "a</think>", rollout]
    prompt = [{"role": "system", "content": "Again."}, {"role": "user", "content": "Yes?"}]
    client.score(prompt, thinking_responses, thinking=True, **common)
    client.score(
        "Again.", ["\n\nx</think>y", "<think>open", "[THINK]é\ud800"], thinking=False, **common
    )
    client.score("Again. A generated rubric.", ["plain"], run="again")
    steps = {0: api.Steps(messages=[api.Message(role="user", content="A further question.")])}
    rendered_prompt = "<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n<think>"
    send_request(deployment.service, prompt="Again.", responses=["r"], steps=steps, run="again")
    send_request(deployment.service, prompt=rendered_prompt, responses=["cut"], run="again")
    lines = deployment.wait_for_lines("again", 10)

    def take_judge_requests():
        calls = [call for call in deployment.model.find("Again.") if call.role != "generator"]
        deployment.model.calls.clear()
        return sorted(json.dumps(call.messages) for call in calls)

    first_requests = take_judge_requests()
    assert len(first_requests) == 8
    write_lines(directory, lines[:5])
    write_lines(directory, lines[5:])
    process = run_rubricd("score", directory, "--thinking", "--server", deployment.service.address)
    assert take_judge_requests() == first_requests, process.stderr
    results = parse_json_lines(process.stdout)
    assert {r["id"]: (r["status"], r["score"]) for r in results} == {
        line["id"]: (line["status"], line["score"]) for line in lines
    }
    process = run_rubricd("eval", directory, "--server", deployment.service.address)
    assert "10 responses, of which 2 failed" in process.stdout
    assert take_judge_requests() == first_requests


def test_rewards_continue_while_the_log_cannot_be_written(deployment):
    """It runs last, because it removes the log."""
    client, directory = deployment.client, deployment.log_directory
    client.score("Flush.", ["a"], rubric=RUBRIC, run="flush")
    deployment.wait_for_lines("flush", 1)
    shutil.rmtree(directory)
    directory.touch()
    assert [r.status for r in client.score("Lost.", ["a", "b"], rubric=RUBRIC)] == ["ok"] * 2
    metric = 'rubricd_reward_log_dropped_total{reason="write_failed"}'
    wait_until(lambda: deployment.read_metric(metric) == 2)
    wait_until(lambda: "dropping records of the reward log" in deployment.service.log)
    directory.unlink()
    client.score("Recovered.", ["a"], rubric=RUBRIC, run="recovered")
    assert deployment.wait_for_lines("recovered", 1) == read_lines(directory)
