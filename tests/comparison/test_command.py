"""`rubricd compare` on files as users have them."""

import contextlib
import copy
import gzip
import json
import random
import sqlite3
import uuid

import pytest
from click.testing import CliRunner
from pytest import approx

from rubricd.cli.main import rubricd
from tests.comparison.judges import Simulation, build_lines, write_lines
from tests.harness import ROOT, parse_json_lines

SIMULATION = Simulation("precise", 0, group_count=40)
A, B = (build_lines(SIMULATION.judge_input()) for _ in range(2))


def invoke_command(*args, **options):
    return CliRunner().invoke(rubricd, list(map(str, args)), catch_exceptions=False, **options)


@pytest.fixture
def run_compare(tmp_path):
    def run_compare(a, b, *flags):
        paths = write_lines(tmp_path / "a.jsonl", a), write_lines(tmp_path / "b.jsonl", b)
        return invoke_command("compare", *paths, *flags)

    return run_compare


@pytest.fixture
def get_figures(run_compare):
    def get_figures(a, b):
        result = run_compare(a, b, "--json")
        figures = json.loads(result.stdout, parse_constant=pytest.fail)
        assert result.exit_code == int(figures["outcome"] != "equivalent")
        return figures

    return get_figures


def fail_lines(lines, status, stride):
    failure = {"status": status, "score": None, "normalized": None, "judgments": []}
    return [line if index % stride else line | failure for index, line in enumerate(lines)]


def test_the_summary_and_exit_status_of_each_outcome(run_compare):
    rerun = run_compare(A, B)
    assert rerun.exit_code == 0
    assert rerun.stdout.startswith("Rewards: equivalent (320 paired responses in 40 groups)")
    flipped = run_compare(A, build_lines(SIMULATION.judge_input(2, flip_rate=0.2)))
    assert flipped.exit_code == 1
    assert flipped.stdout.startswith("Rewards: different")
    assert "Noise of B" in flipped.stdout
    assert "one file is noisier" in flipped.stdout
    few = run_compare(A[:16], B[:16])
    assert few.exit_code == 1
    assert few.stdout.startswith("Rewards: cannot tell")
    assert "About 160 paired responses are needed" in few.stdout


def test_row_order_and_compression_change_nothing(get_figures, tmp_path):
    expected = get_figures(A, B)
    assert get_figures(A[::-1], random.Random(0).sample(B, len(B))) == expected
    content = gzip.compress((tmp_path / "b.jsonl").read_bytes())
    (tmp_path / "b.jsonl").write_bytes(content)
    result = invoke_command("compare", tmp_path / "a.jsonl", tmp_path / "b.jsonl", "--json")
    assert json.loads(result.stdout) == expected


def test_missing_failed_and_truncated_rows_are_counted(run_compare, tmp_path):
    run_compare(A[8:], fail_lines(B[:-16], "unavailable", 50))
    with (tmp_path / "b.jsonl").open("a") as file:
        file.write(json.dumps(B[-1])[:100])
    result = invoke_command("compare", tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    assert result.exit_code == 0
    assert (
        "Left out: 16 only in A, 8 only in B, 6 failed in either file, 1 unreadable."
        in result.stdout
    )
    assert "b.jsonl, line 305" in result.stdout


def test_many_outages_are_undecided_and_many_unscorable_responses_are_different(get_figures):
    outages = get_figures(A, fail_lines(B, "deadline", 5))
    assert (outages["outcome"], outages["excluded"]["failed"]) == ("cannot_tell", 64)
    unscorable = get_figures(A, fail_lines(B, "unscorable", 10))
    assert (unscorable["outcome"], unscorable["checks"]["unscorable"]["value"]) == (
        "different",
        0.1,
    )
    same_rate = get_figures(fail_lines(A, "unscorable", 10), fail_lines(B, "unscorable", 10))
    assert same_rate["outcome"] == "equivalent"


def test_a_prompt_with_another_rubric_is_left_out(get_figures):
    changed = [line | {"rubric_key": "other", "score": 9} for line in B[:8]]
    figures = get_figures(A, changed + B[8:])
    assert figures["excluded"]["different_rubric"] == 8
    assert figures["mean_difference"] == get_figures(A[8:], B[8:])["mean_difference"]


def test_one_row_per_response_is_grouped_by_rubric_or_by_id(get_figures):
    expected = get_figures(A, B)
    for get_id in (lambda index, line: index, lambda index, line: line["id"]):
        rows = (
            [line | {"id": get_id(index, line), "index": 0} for index, line in enumerate(lines)]
            for lines in (A, B)
        )
        figures = get_figures(*rows)
        assert figures["groups"] == 40
        assert figures["spread"] == approx(expected["spread"])


def test_prompts_that_share_an_id_are_separate_groups(get_figures):
    shards = ([line | {"id": i // 8 % 20} for i, line in enumerate(lines)] for lines in (A, B))
    figures = get_figures(*shards)
    assert (figures["groups"], figures["spread"]) == (40, approx(get_figures(A, B)["spread"]))


def test_rows_with_one_rubric_are_grouped_by_the_prompts_of_the_input(
    run_compare, get_figures, tmp_path
):
    rows = [
        [line | {"id": i, "index": 0, "rubric_key": "shared"} for i, line in enumerate(lines)]
        for lines in (A, B)
    ]
    assert "group them with --input" in run_compare(*rows).stdout
    source = write_lines(tmp_path / "in.jsonl", [{"prompt": x["id"], "response": "r"} for x in A])
    figures = json.loads(run_compare(*rows, "--input", source, "--json").stdout)
    assert (figures["groups"], figures["spread"]) == (40, approx(get_figures(A, B)["spread"]))


def test_constant_scores_have_a_finite_margin(get_figures):
    constant = [line | {"score": 1.0} for line in A]
    assert get_figures(constant, constant)["outcome"] == "equivalent"
    assert get_figures(constant, [line | {"score": 0.9} for line in A])["outcome"] == "different"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "b.jsonl is empty"),
        ([{"prompt": "p", "response": "r"}], "line 1: it has no `status`"),
        ([{"id": 0, "best": 0, "episodes": []}], "it is a ranking"),
        ([B[0] | {"score": "high"}], "`score` must be a number"),
        ([B[0] | {"score": 10**400}], "`score` must be a number"),
        ([B[0] | {"judgments": [1]}], "`judgments` must be a non-empty list"),
        ([B[0] | {"status": ["ok"]}], "`status` must be one of"),
        ([B[0] | {"id": "other"}], "share no id and index"),
        ([line | {"rubric_key": "other"} for line in B], "a different rubric for every shared id"),
        (fail_lines(B, "unavailable", 1), "no response has a score in both"),
    ],
)
def test_files_that_cannot_be_compared_exit_with_2(run_compare, lines, message):
    result = run_compare(A, lines)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_released_result_file_is_read(get_figures, run_compare, tmp_path):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript((ROOT / "tests/files/resume_v1.sql").read_text())
        lines = parse_json_lines(
            b"".join(row[0] for row in db.execute("SELECT lines FROM records"))
        )
    figures = get_figures(lines, lines)
    is_scored = [{s["status"] for s in line.get("samples", [line])} == {"ok"} for line in lines]
    assert (figures["responses"], figures["a"]["samples"]) == (sum(is_scored), 2)
    changed = copy.deepcopy(lines)
    changed[0]["samples"][0]["score"] += 1
    assert "Wrote the report" in run_compare(lines, changed, "--html", tmp_path / "p.html").stderr


def test_the_page_never_replaces_another_file(run_compare, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("notes")
    assert run_compare(A, B, "--html", page).exit_code == 2
    assert run_compare(A, B, "--html", tmp_path / "a.jsonl", "--overwrite").exit_code == 2
    assert page.read_text() == "notes"
    assert run_compare(A, B, "--html", page, "--overwrite").exit_code == 0
    assert run_compare(A, B, "--html", page).exit_code == 0


def test_the_page_of_two_real_runs_starts_with_the_largest_disagreement(service, tmp_path):
    name = uuid.uuid4().hex
    scripts = {3: "1 90 | 1 50", 7: "1 90 | 0 90"}
    records = [
        {
            "id": f"case-{number}",
            "prompt": f"Prompt {number} of {name}.",
            "responses": [f"</script>{name} {number} [[scores {scripts.get(number, 1)}]]", name],
            "rubrics": ["Is right. [Hard Rule]", "Is kind. [Principle]"],
        }
        for number in range(10)
    ]
    source, a, b, page = (tmp_path / name for name in ("in.jsonl", "a.jsonl", "b.jsonl", "p.html"))
    for output in (a, b):
        invoke_command(
            "score", write_lines(source, records), "-o", output, "--server", service.address
        )
    a.chmod(0o600)
    result = invoke_command("compare", a, b, "--json", "--html", page, "--input", source)
    assert json.loads(result.stdout)["mean_difference"]["value"] == approx(-(1 + 40 / 101) / 20)
    text = page.read_text()
    assert text.index(f"Prompt 7 of {name}") < text.index(f"Prompt 3 of {name}")
    assert "case-5" not in text
    assert str(tmp_path) not in text
    assert f"</script>{name}" not in text
    assert page.stat().st_mode & 0o077 == 0
