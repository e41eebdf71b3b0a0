"""Which lines an audit counts, and what it says about its input."""

import json

import pytest

from rubricd.batch.audit.auditor import open_audit
from rubricd.batch.audit.page import write_audit_page
from rubricd.errors import InputError
from rubricd.rubrics.results import Error, Judgment, Result
from tests.audit.logs import audit_path, make_line, write_lines


@pytest.mark.parametrize(
    ("attempts", "response_count", "failure_count"),
    [
        pytest.param([(0, "e"), (2, "e"), (4, None)], 1, 0, id="scored at the third attempt"),
        pytest.param([(0, "e"), (2, "e")], 1, 1, id="never scored"),
        pytest.param([(0, "e"), (0, "e"), (2, None), (2, "e")], 2, 1, id="two identical rollouts"),
        pytest.param([(0, None), (0.5, "e")], 2, 1, id="a failure after its twin's score"),
        pytest.param([(0, "e"), (0.5, None)], 2, 1, id="a twin that was sent before the failure"),
    ],
)
def test_a_retry_replaces_one_failure(tmp_path, attempts, response_count, failure_count):
    write_lines(tmp_path, [make_line(seconds=s, code=c, response_key="r") for s, c in attempts])
    audit = audit_path(tmp_path)
    assert audit["response_count"] == response_count
    assert sum(audit["failures"].values()) == failure_count
    assert audit["retried_count"] == len(attempts) - response_count


def test_the_default_run_is_the_newest_training_run(tmp_path):
    names = ["old", "new", "new/eval", "eval", "new/rescore"]
    write_lines(tmp_path, [make_line(run=name, seconds=i) for i, name in enumerate(names)])
    audit = audit_path(tmp_path)
    assert (audit["run"], audit["runs"], audit["response_count"]) == ("new", names[::-1], 1)
    assert audit_path(tmp_path, "eval")["run"] == "eval"
    with pytest.raises(InputError, match=r"has no run 'newer'; it has .*'old'"):
        audit_path(tmp_path, "newer")


@pytest.mark.parametrize("run", ["training", None])
def test_later_file_commands_do_not_replace_the_training_run(tmp_path, run):
    lines = [make_line(run=run, step=step, seconds=step) for step in range(10)]
    lines += [make_line(step=None, seconds=100) for _ in range(30)]
    write_lines(tmp_path, lines)
    audit = audit_path(tmp_path)
    assert (audit["run"], audit["axis"], audit["response_count"]) == (run, "step", 10)


@pytest.mark.parametrize(
    ("steps", "is_repeated"),
    [
        pytest.param([*range(30), *range(12, 40)], True, id="a restart from step 12"),
        pytest.param([s for i in range(30) for s in (i + 4, i)], False, id="late rollouts"),
    ],
)
def test_steps_that_were_logged_twice_are_noted(tmp_path, steps, is_repeated):
    write_lines(tmp_path, [make_line(step=step, seconds=i) for i, step in enumerate(steps)])
    notes = [note for note in audit_path(tmp_path)["notes"] if "restart" in note]
    assert [note.startswith("From step 12,") for note in notes] == [True] * is_repeated


def test_requests_without_steps_are_grouped_in_time_windows(tmp_path):
    write_lines(tmp_path, [make_line(seconds=seconds, step=None) for seconds in (1, 50, 200)])
    audit = audit_path(tmp_path)
    assert audit["axis"] == "time"
    assert [(s["start_time"], s["response_count"], s["group_count"]) for s in audit["steps"]] == [
        ("2027-01-01T00:00:00+00:00", 2, 1),
        ("2027-01-01T00:03:00+00:00", 1, 1),
    ]


def test_a_damaged_or_deleted_file_is_noted_and_other_files_are_ignored(tmp_path):
    directory = tmp_path / "run=a [*]"
    write_lines(directory, [make_line()])
    [path] = directory.iterdir()
    path.rename(path.with_name(path.name.replace("-000000", "-000003")))
    path.with_name(path.name.replace("-000000", "-000004")).write_bytes(b"damaged")
    (directory / "results.jsonl.zst").write_text("{}")
    audit = audit_path(directory)
    assert audit["response_count"] == 1
    assert "have been deleted" in audit["notes"][0] and "000004" in audit["notes"][1]


def test_input_that_is_not_a_log_is_refused(tmp_path):
    with pytest.raises(InputError, match="no reward log files"):
        audit_path(tmp_path)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "p", "response": "r"}\n')
    with pytest.raises(InputError, match="line 1: record is not a result"):
        audit_path(tmp_path / "prompts.jsonl")
    write_lines(tmp_path, [make_line(reward_log_format=2)])
    with pytest.raises(InputError, match="reward_log_format is 2"):
        audit_path(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_result_file_has_one_group_for_each_id(tmp_path, encoding):
    judgments = [Judgment(1, "Is polite.", "hard_rule", 1, "Yes.")]
    results = [Result(i // 2, i % 2, "ok", 1, 1, judgments=judgments) for i in range(80)]
    results.append(Result("last", 0, "deadline", error=Error("timeout", "m")))
    text = "".join(json.dumps(result.to_dict()) + "\r\n" for result in results)
    (path := tmp_path / "results.jsonl").write_text(text + '{"id": 4', encoding)
    audit = audit_path(path)
    assert (audit["response_count"], audit["group_count"]) == (81, 41)
    assert (audit["steps"][0]["step"], audit["failures"]) == (None, {"timeout": 1})
    assert "line 82" in audit["notes"][0]
    assert [(f["kind"], f["first_step"], f["subject"]) for f in audit["findings"]] == [
        ("saturated_criteria", None, None),
        ("saturated_criteria", None, "Is polite."),
        ("zero_variance_groups", None, None),
    ]
    with open_audit(str(path)) as opened:
        write_audit_page(opened, str(tmp_path / "page.html"))
        with pytest.raises(InputError, match="needs the texts"):
            audit_path(path, rescore_count=5, client=object())
    assert audit["findings"][0]["example_ids"][0] in (tmp_path / "page.html").read_text()


def test_an_episode_that_has_ended_does_not_hide_a_later_one(tmp_path):
    lines = [
        make_line(reward * (step in range(20, 30)), f"g{group}", step=step)
        for step in range(35)
        for group in range(10)
        for reward in (0, 1)
    ]
    write_lines(tmp_path, lines)
    findings = [f for f in audit_path(tmp_path)["findings"] if f["kind"] == "zero_variance_groups"]
    assert [(f["first_step"], f["last_step"]) for f in findings] == [(0, 19), (30, None)]
