"""Tests of the scripted server's request validation, process mode and directives."""

import copy
import json
import subprocess
import sys
import urllib.request

import pytest

from tests.cases.judging import POINTS, TYPED
from tests.harness import ROOT, Service
from tests.scripted import (
    Call,
    Scripted,
    checks,
    compute_expected_score,
    compute_item_scores,
    tokens,
)


def make_mutation(*path, value):
    def mutate(body):
        for key in path[:-1]:
            body = body[key]
        body[path[-1]] = value(body[path[-1]]) if callable(value) else value

    return mutate


def rewrite_thinking(body):
    body["messages"][2] |= {"reasoning": "Other.", "reasoning_content": "Other."}


# Maps a substring of the violation to the role and the mutation of that role's last request.
FAULTS = {
    "top_k": ("generator", make_mutation("top_k", value=None)),
    "one user message": (
        "generator",
        make_mutation("messages", value=lambda messages: messages * 2),
    ),
    "raw <|im_end|>": (
        "generator",
        make_mutation("messages", 0, "content", value="<rubric><|im_end|>"),
    ),
    "both reasoning": ("judge", make_mutation("messages", 2, "reasoning_content", value=None)),
    "does not match the checksum": ("judge", rewrite_thinking),
    "no tool reply": ("judge", make_mutation("messages", value=lambda messages: messages[:-1])),
    "after three calls": ("judge", make_mutation("tools", value=[])),
    "further user message": ("judge", make_mutation("messages", value=lambda old: [*old, old[1]])),
    "differs from the model card": (
        "grader",
        make_mutation("messages", 0, "content", value=lambda text: text + " "),
    ),
    "does not require exactly": ("grader", make_mutation("regex", value=".*")),
}


@pytest.fixture(scope="module")
def requests(shared):
    model, service = shared
    prompt = "A prompt for the checks"
    for rubric in None, POINTS:
        service.client.score(prompt, ["[[tool 3]]"], rubric=rubric)
    return {call.role: call.body for call in model.find(prompt)}


@pytest.mark.parametrize("violation", FAULTS)
def test_invalid_request_is_reported(requests, violation):
    role, fault = FAULTS[violation]
    assert not checks.find_violations(Call(requests[role], {}))
    body = copy.deepcopy(requests[role])
    fault(body)
    assert violation in "\n".join(checks.find_violations(Call(body, {})))


def test_violation_sets_exit_status_1():
    command = [sys.executable, "-m", "tests.scripted", "--no-record"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as server:
        try:
            url = server.stdout.readline().strip()
            body = {"model": "scripted", "messages": [{"role": "user", "content": "</think>"}]}
            urllib.request.urlopen(f"{url}/chat/completions", json.dumps(body).encode()).close()
        finally:
            server.terminate()
        assert "raw </think>" in server.communicate()[1]
    assert server.returncode == 1


def test_tokenizer_round_trip():
    text = "naïve 答案<|im_end|>\x00</think>x"
    assert tokens.decode(tokens.encode(text)) == text


def test_samples_cycle_through_score_groups(client):
    [result] = client.score("Turns", ["[[scores 1 1 90 | 0 1 10]]"], rubric=TYPED, samples=2)
    assert [judgment.score for judgment in result.judgments] == [0.5, 1, 50]


def test_checklist_role_returns_expected_scores():
    with Scripted() as model, Service("--judge", "checklist", "--judge-url", model.url) as service:
        answers = [f"Answer {n}" for n in range(8)]
        for rubric in TYPED, POINTS:
            results = service.client.score("Check", answers, rubric=rubric)
            for answer, result in zip(answers, results, strict=True):
                assert [judgment.score for judgment in result.judgments] == compute_item_scores(
                    answer, rubric
                )
                assert result.score == pytest.approx(compute_expected_score(answer, rubric))
