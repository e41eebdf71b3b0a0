import contextlib
import json
import signal
import sqlite3
import threading
import uuid

import pytest

from rubricd.batch.checkpoint import Checkpoint, Entry
from rubricd.errors import InputError
from rubricd.rubrics import results
from tests.harness import Process, parse_json_lines, wait_until
from tests.scripted import HANG, Gate, Model, Scripted

RUBRIC = [{"criterion": "Is right.", "points": 1}]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def make_records():
    """Each test gets a unique prompt, because the frontend caches recent results."""
    unique_prompt = uuid.uuid4().hex

    def make_records(count):
        return [
            {"id": n, "prompt": unique_prompt, "response": f"<answer {n}>", "rubrics": RUBRIC}
            for n in range(count)
        ]

    return make_records


def list_judged_answers(model, start=0):
    return [
        n for call in model.calls[start:] for n in range(5) if f"<answer {n}>" in str(call.body)
    ]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_finishes_in_order_and_judges_nothing_twice(
    run, service, model, write, make_records, output, signal_number
):
    path = write(make_records(200))
    model.on("<answer 0>", gate := Gate())
    with Process("score", path, "-o", output, "--server", service.address) as first:
        wait_until(lambda: output.exists() and output.read_text().count("\n") == 199)
        assert "another run is using" in run("score", path, "-o", output).stderr
        first.popen.send_signal(signal_number)
        first.popen.wait()
        assert signal_number == signal.SIGKILL or "same command to resume" in first.log
    gate.release()
    model.wait(lambda: not model.in_flight)
    written, call_count = output.read_text(), len(model.calls)
    output.write_text(written + '{"id": 0, "index": 0, "sta')
    # With another text, it does not join the job that the frontend keeps for a broken stream.
    write([make_records(1)[0] | {"response": "<answer 0> again"}, *make_records(200)[1:]])

    assert run("score", path, "-o", output).exit_code == 0
    assert len(model.calls) - call_count == 1
    assert [line["id"] for line in parse_json_lines(output.read_text())] == list(range(200))
    assert set(written.splitlines()) < set(output.read_text().splitlines())


def test_only_the_failed_responses_are_retried_under_the_same_rubric(run, model, write, output):
    path = write([{"prompt": uuid.uuid4().hex, "responses": ["<answer 0>", "<answer 1>"]}])
    model.always("<answer 1>", "No verdict.")
    assert run("score", path, "-o", output).exit_code == 1
    model.clear()
    assert run("store", "delete", "--all").exit_code == 0
    call_count = len(model.calls)

    assert run("score", path, "-o", output).exit_code == 0
    assert list_judged_answers(model, call_count) == [1]
    first, second = parse_json_lines(output.read_text())
    assert (first["index"], second["index"], second["status"]) == (0, 1, "ok")
    assert first["rubric_key"] == second["rubric_key"]


def test_an_invalid_record_can_be_corrected_and_records_appended(
    run, model, write, make_records, output
):
    path = write([make_records(1)[0], {"prompt": "no response"}])
    first = run("score", path, "-o", output)
    assert first.exit_code == 1
    assert "in.jsonl, line 2: response is missing" in first.stderr
    error = parse_json_lines(output.read_text())[1]["error"]
    assert (error["line"], error["field"]) == (2, "response")
    call_count = len(model.calls)
    assert run("score", write(make_records(3)), "-o", output).exit_code == 0
    assert sorted(list_judged_answers(model, call_count)) == [1, 2]


def test_each_response_of_an_invalid_record_has_its_line(run, write):
    path = write([{"prompt": "p", "responses": ["a", "b"], "rubrics": "[not JSON"}])
    lines = parse_json_lines(run("score", path).stdout)
    assert [(line["index"], line["error"]["field"]) for line in lines] == [
        (0, "rubrics"),
        (1, "rubrics"),
    ]


def test_a_change_stops_the_run_and_leaves_the_output_unchanged(run, write, make_records, output):
    generated = [record | {"rubrics": None} for record in make_records(3)]
    path = write(generated)
    assert run("score", path, "-o", output).exit_code == 0
    written = output.read_text()

    def run_expecting_error(*args):
        result = run(*args, "-o", output)
        assert (result.exit_code, output.read_text()) == (2, written)
        return result.stderr

    assert "--samples is now 2" in run_expecting_error("score", path, "--samples", 2)
    assert "--thinking is now True" in run_expecting_error("score", path, "--thinking")
    assert "the namespace is now other" in run_expecting_error(
        "score", path, "--namespace", "other"
    )
    assert "the command is now `rank`" in run_expecting_error("rank", path)
    assert "no longer in the input" in run_expecting_error("score", write(generated[:2]))
    generated[1]["response"] = "edited"
    assert "line 2 has changed" in run_expecting_error("score", write(generated))
    assert "Resuming" not in run("score", path, "-o", output, "--overwrite", "--samples", 2).stderr
    assert [line["valid_samples"] for line in parse_json_lines(output.read_text())] == [2, 2, 2]


@pytest.mark.parametrize(
    ("changed_model", "expected_message"),
    [
        (Model("newer"), "is now newer (huatuo), but the results so far are from scripted"),
        (Model(root="/models/step-200"), "is now root step-200"),
    ],
)
def test_a_changed_judge_is_detected_on_resume(
    run, write, make_records, output, tmp_path, changed_model, expected_message
):
    assert run("score", write(make_records(1)), "-o", output).exit_code == 0
    with Scripted(models=[changed_model]) as other_server:
        flags = "--grader-url", other_server.url, "--store", f"sqlite:///{tmp_path}/store.db"
        result = run("score", write(make_records(2)), "-o", output, *flags)
    assert (result.exit_code, other_server.calls) == (2, [])
    assert expected_message in result.stderr


@pytest.fixture
def swap_judge(monkeypatch):
    """Gives the selected results a `model_root` that `Info` does not report."""
    convert_result = results.convert_result

    def swap_judge(is_swapped):
        def read_result(message, record_id, index):
            if is_swapped(record_id):
                message.model_root = "step-200"
            return convert_result(message, record_id, index)

        monkeypatch.setattr(results, "convert_result", read_result)

    return swap_judge


def test_a_judge_that_changes_stops_the_run(run, model, write, make_records, output, swap_judge):
    def release_after_first_result():
        wait_until(lambda: output.exists() and output.read_text())
        gate.release()

    swap_judge(lambda record_id: record_id == 1)
    model.on("<answer 1>", gate := Gate())
    threading.Thread(target=release_after_first_result).start()
    result = run("score", write(make_records(2)), "-o", output)
    assert result.exit_code == 2
    assert "line 2: the judge changed from" in result.stderr and "root step-200" in result.stderr
    assert [line["id"] for line in parse_json_lines(output.read_text())] == [0]


def test_a_retried_response_requires_the_judge_of_its_record(run, model, write, output, swap_judge):
    responses = ["<answer 0>", "<answer 1>"]
    path = write([{"prompt": uuid.uuid4().hex, "responses": responses, "rubrics": RUBRIC}])
    model.always("<answer 0>", "No verdict.")
    assert run("score", path, "-o", output).exit_code == 1
    model.clear()
    written = output.read_text()
    swap_judge(lambda record_id: True)
    result = run("score", path, "-o", output)
    assert (result.exit_code, output.read_text()) == (2, written)
    assert "is now root step-200" in result.stderr


def test_auxiliary_files_inherit_the_output_permissions(
    run, service, model, write, make_records, output
):
    def list_modes():
        return {path.name: path.stat().st_mode & 0o777 for path in output.parent.glob("out.*")}

    report = output.with_suffix(".html")
    output.touch(0o600)
    model.on("<answer 0>", gate := Gate())
    flags = "-o", output, "--html", report, "--server", service.address
    with Process("score", write(make_records(1)), *flags) as process:
        gate.wait()
        names = "out.jsonl", "out.jsonl.resume", "out.jsonl.resume-wal"
        assert list_modes() == dict.fromkeys(names, 0o600)
        gate.release()
        assert process.popen.wait() == 0
    expected = dict.fromkeys([*names[:2], report.name], 0o600)
    assert list_modes() == expected
    for name in (names[1], report.name):
        output.with_name(name).chmod(0o644)
    assert run("score", write(make_records(1)), *flags).exit_code == 0
    assert list_modes() == expected


def test_the_checkpoint_rejects_an_entry_from_another_judge():
    with contextlib.closing(Checkpoint()) as checkpoint:
        checkpoint.save_entry(Entry(0, b"", "ok", b""), {"the judge": "first"})
        with pytest.raises(InputError, match="the judge is now second"):
            checkpoint.save_entry(Entry(1, b"", "ok", b""), {"the judge": "second"})
        assert checkpoint.count_entries() == 1


def test_settings_that_gave_only_failures_can_change(run, write, make_records, output):
    path = write(make_records(2))
    assert run("score", path, "-o", output, "--thinking").exit_code == 1
    assert run("score", path, "-o", output).exit_code == 0


def test_an_unrelated_file_is_never_replaced(run, write, make_records, output, tmp_path):
    path = write(make_records(1))
    assert "named twice" in run("score", path, "-o", path, "--overwrite").stderr
    assert "is JSON Lines" in run("score", path, "-o", tmp_path / "out.csv").stderr
    output.write_text("mine\n")
    assert "exists" in run("score", path, "-o", output).stderr
    assert "exists" in run("score", path, "--html", output).stderr
    assert sorted(tmp_path.iterdir()) == [path, output]
    output.unlink()
    assert run("score", path, "-o", output).exit_code == 0
    output.write_text(foreign_line := json.dumps({"id": "mine"}) + "\n")
    assert "not one that this run wrote" in run("score", path, "-o", output).stderr
    assert output.read_text() == foreign_line


def test_fingerprints_stay_as_format_1_stored_them(read):
    """If this fails, old runs look changed: increment `checkpoint.VERSION`."""
    [example] = read([{"id": "é", "question": "p", "response": "r", "rubric": RUBRIC}])
    assert (example.compute_fingerprint().hex(), example.compute_fingerprint(whole=True).hex()) == (
        "77c2ba99e05f4cf753601f4b0aa87b40",
        "66e6db933fe2ac0a16c6b62f1d26f24d",
    )


def test_a_stored_line_parses_to_the_result_that_wrote_it():
    judgments = [results.Judgment(1, "Is right.", "points", 1, "It is.", points=2)]
    error = results.Error("bad_field", "is missing", "response")
    samples = [
        results.Sample("ok", 1, 1, 0.5, judgments, None),
        results.Sample("unscorable", None, None, None, [], error),
    ]
    tool_calls = [results.ToolCall(0, "print(1)", True, "1", None, None)]
    usage = results.Usage(1, 2, 3, 4)
    for result in (
        results.Result("a", 1, "ok", 1, judgments=judgments, samples=samples, usage=usage),
        results.Result("b", 0, "invalid", tool_calls=tool_calls, error=error),
    ):
        assert results.parse_result(json.loads(json.dumps(result.to_dict()))) == result


def test_a_newer_format_is_refused(run, write, make_records, output):
    path = write(make_records(1))
    run("score", path, "-o", output)
    db = sqlite3.connect(f"{output}.resume")
    db.execute("PRAGMA user_version = 3")
    db.close()
    assert "has format 3" in run("score", path, "-o", output).stderr


def test_a_ranking_is_retried_after_an_outage_but_not_for_an_unscorable_response(
    run, model, write, output
):
    unique_prompt = uuid.uuid4().hex
    groups = [["<answer 0>", "<think>cut off"], ["<answer 1>", "<answer 2>"]]
    path = write(
        [{"prompt": unique_prompt, "responses": group, "rubrics": RUBRIC} for group in groups]
    )
    model.always("<answer 2>", HANG)
    run("rank", path, "-o", output, "--samples", 1, "--timeout", 3)
    model.wait(lambda: not model.in_flight)
    model.clear()
    call_count = len(model.calls)
    run("rank", path, "-o", output, "--samples", 1)
    assert 0 not in list_judged_answers(model, call_count)
    statuses = [
        [episode["status"] for episode in line["episodes"]]
        for line in parse_json_lines(output.read_text())
    ]
    assert statuses == [["ok", "unscorable"], ["ok", "ok"]]
