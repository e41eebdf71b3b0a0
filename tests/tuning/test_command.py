"""`rubricd tune` through the launcher, on simulated engines whose speed is a typed-in delay."""

import tomllib

import pytest

from tests.comparison.judges import write_lines
from tests.harness import run_rubricd
from tests.launcher.machine import FakeMachine

CONFIG = """\
# Our judges.
[engines.huatuo]
args = [
    "--seed", "7",  # for reproducibility
]
"""
RUBRIC = [{"criterion": f"Meets requirement {number}.", "points": 1} for number in range(8)]
RECORDS = [
    {
        "prompt": f"Question {i}.",
        "responses": [f"Answer {i}.{j}" for j in range(5)],
        "rubrics": RUBRIC,
    }
    for i in range(24)
]


@pytest.mark.timeout(400)
def test_tune_picks_the_faster_engine_and_rejects_a_still_faster_corrupt_one(tmp_path):
    machine = FakeMachine(
        tmp_path,
        rules=[
            {"match": "", "settings": {"delay": 1.2}, "hook": "tests.tuning.engines:add_noise"},
            {"match": "fp8", "settings": {"delay": 0.2}},
            {"match": "batched-tokens", "error": "the batch does not fit"},
            {
                "match": "kv-cache-dtype",
                "settings": {"delay": 0},
                "hook": "tests.tuning.engines:corrupt_verdicts",
            },
        ],
    )
    config = tmp_path / "rubricd.toml"
    config.write_text(CONFIG)
    command = "tune", write_lines(tmp_path / "in.jsonl", RECORDS), "--launch", "huatuo"
    result = run_rubricd(*command, env=machine.environment, cwd=tmp_path, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Winner: fp8 ("), result.stdout
    assert "fp8+kv-fp8: different rewards" in result.stdout
    assert "batch-16384: did not start" in result.stdout
    assert "the batch does not fit" in result.stdout
    assert "Trials left: 6, of 120 responses each. Expected duration: " in result.stderr
    written = config.read_text()
    assert tomllib.loads(written)["engines"]["huatuo"]["args"] == [
        "--seed",
        "7",
        "--quantization",
        "fp8",
    ]
    assert written.startswith(CONFIG.removesuffix("]\n"))
    assert all("--seed" in start["argv"] for start in machine.list_starts())
    assert not machine.list_running_pids()

    changed_flags = "--grader", "onepo", "--slots", "1"
    result = run_rubricd(*command, *changed_flags, env=machine.environment, cwd=tmp_path)
    assert "its trials differ in --grader and --slots." in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["rever"], "rever judges typed rubrics, and these have points rubrics"),
        (["huatuo", "--quantization", "fp8"], "tune tests --quantization fp8 as a candidate"),
    ],
)
def test_unusable_input_is_refused_before_any_engine_starts(tmp_path, flags, message):
    machine = FakeMachine(tmp_path)
    source = write_lines(tmp_path / "in.jsonl", RECORDS)
    result = run_rubricd("tune", source, "--launch", *flags, env=machine.environment, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert not machine.list_starts()
    assert not list(tmp_path.glob("rubricd.toml*"))
