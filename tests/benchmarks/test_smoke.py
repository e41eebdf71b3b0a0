"""The benchmark runs, and all scorers do the same work. No timing is asserted."""

import math
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import latency, model_cards, sizing
from benchmarks.scorers import Options
from benchmarks.simulator import Spec, start_simulation
from benchmarks.workloads import GRPO
from tests.harness import ROOT


def run_benchmark(*flags):
    command = [sys.executable, "-m", "benchmarks", *map(str, flags)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_rubricd_and_the_script_get_the_same_scores_from_the_same_calls():
    names = [latency.RUBRICD, latency.LEAST_IN_FLIGHT]
    comparison = latency.compare_scorers(
        GRPO, (1, 1, 1, 1), names, Options(size=0.05, steps=1, time_scale_factor=50)
    )
    rubricd_run, script_run = comparison.runs.values()
    assert len(set(rubricd_run.scores)) > 6 and rubricd_run.scores == script_run.scores
    assert rubricd_run.totals["calls"] == script_run.totals["calls"] > 12
    assert rubricd_run.totals["generated_tokens"] == script_run.totals["generated_tokens"]


def test_rubricd_and_the_script_send_the_same_long_answer_to_the_grader(client, model):
    record = {"prompt": "A long benchmark answer", "rubrics": [{"criterion": "c", "points": 1}]}
    response = "word " * 2500 + "end."
    client.score(record["prompt"], [response], rubric=record["rubrics"], thinking=False)
    [call] = model.find(record["prompt"])
    assert call.messages == next(model_cards.score_response(None, record, response))["messages"]


def test_command_accepts_a_file_and_external_replicas(tmp_path):
    input_path, chart = tmp_path / "texts.jsonl", tmp_path / "waits.svg"
    input_path.write_text('{"prompt": "Why?", "response": "Because."}\n')
    with start_simulation([Spec("huatuo", math.inf)]) as simulation:
        process = run_benchmark(
            "--quick", "--file", input_path, "--grader-url", *simulation.urls, "--chart", chart
        )
        assert simulation.get_totals()["calls"] == 5 * 256, process.stderr
    assert "| Wait on 1 real replicas: OnePO step, 32 x 8 |" in process.stdout
    assert "rubricd" in "".join(ElementTree.parse(chart).getroot().itertext())


def test_invalid_file_is_reported_before_the_run(tmp_path):
    (input_path := tmp_path / "texts.jsonl").write_text('{"prompt": "Why?"}\n')
    process = run_benchmark("--file", input_path)
    assert process.returncode == 2 and "response" in process.stderr


def test_latency_is_bounded_below_by_the_longest_judgment():
    latencies = sizing.compute_latencies(GRPO.resize(0.1), 0, Options())
    assert latencies[0] > latencies[-1] > 0.5 * latencies[0]


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_a_quick_run_prints_every_part():
    process = run_benchmark("--quick")
    assert process.returncode == 0, process.stderr
    for expected in ("GPU-seconds", "best of 16", "per tool call", "TRL", "this many GPUs"):
        assert expected in process.stdout
