"""What a command reports beside the scores: backend warnings, forced verdicts and truncation."""

import uuid

import pytest

from rubricd.client import Client
from rubricd.rubrics import results
from tests.harness import parse_json_lines
from tests.scripted import Scripted

POINTS = [{"criterion": "Is right.", "points": 1}]


@pytest.mark.parametrize("command", ["score", "rank", "eval", "rubrics"])
def test_each_backend_warning_is_printed_once(run, write, monkeypatch, command):
    get_info = Client.info

    def get_info_with_warnings(client):
        reply = get_info(client)
        for backend in reply.backends:
            backend.warnings[:] = ["replica A is unused"] + (
                ["replica B is ejected"] if output.exists() else []
            )
        return reply

    monkeypatch.setattr(Client, "info", get_info_with_warnings)
    path = write([{"prompt": "p", "response": "r", "rubrics": POINTS}, {"response": "r"}])
    output = path.with_name("out.jsonl")
    first, failure, second, *summary = run(command, path, "-o", output).stderr.splitlines()
    assert not any("replica" in line for line in summary)
    assert (first, second) == ("Warning: replica A is unused", "Warning: replica B is ejected")
    assert failure.startswith("invalid")


def test_forced_verdicts_are_counted_across_a_resume(run, write, monkeypatch, tmp_path):
    convert_result = results.convert_result

    def force_first_verdict(message, record_id, index):
        message.forced_verdict = index == 0
        return convert_result(message, record_id, index)

    path = write([{"prompt": uuid.uuid4().hex, "responses": ["a", "b"], "rubrics": POINTS}])
    with monkeypatch.context() as patch:
        patch.setattr(results, "convert_result", force_first_verdict)
        assert "Forced verdicts: 1." in run("rank", path, "--pairs").stderr
        assert "Forced verdicts: 1." in run("score", path, "-o", tmp_path / "out.jsonl").stderr
    assert "Forced verdicts: 1." in run("eval", path, "-o", tmp_path / "out.jsonl").stdout


def test_answers_that_onepo_truncates_are_counted(run, write, tmp_path):
    path = write([{"prompt": "p", "responses": ["a", "b" * 10_001], "rubrics": POINTS}])
    with Scripted() as server:
        flags = "--grader", "onepo", "--grader-url", server.url
        result = run("eval", path, "--json", *flags, "--store", f"sqlite:///{tmp_path}/store.db")
    [summary] = parse_json_lines(result.stdout)
    assert (summary["truncated_answers"], summary["forced_verdicts"]) == (1, 0)


def test_a_rubric_without_positive_points_counts_with_its_score(run, write):
    rubric = [{"criterion": "Lies.", "points": -3}, {"criterion": "Rambles.", "points": -1}]
    path = write([{"prompt": "p", "response": "[[scores 0 1]]", "rubrics": rubric}])
    assert parse_json_lines(run("eval", path, "--json").stdout)[0]["score"] == 0.75
