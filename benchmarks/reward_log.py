"""The CPU cost of the reward log, and the audit's cost and accuracy on simulated runs."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.scorers import Options, measure_scoring_cost, start_rubricd
from benchmarks.scripts import Backends
from benchmarks.simulated_run import RunSpec, SimulatedRun
from benchmarks.simulator import Spec, start_simulation
from benchmarks.table import Row
from benchmarks.workloads import ONEPO, make_batch
from rubricd.batch.audit.auditor import RescoreConfig, open_audit
from tests.harness import COMMAND, build_environment

LOGGING_ROUNDS = 12
# Each has 1,000 responses.
STEP_COUNT = 1000
CLEAN_RUN_COUNT = 20
PLANTED_RUN_COUNT = 10
RESCORE_COUNT = 1000
MAX_STEP_ERROR = 5
# Each fault's field of `RunSpec`, and the kind of finding that it must raise.
FAULTS = {
    "length_bias_step": "length_bias",
    "saturation_step": "saturated_criteria",
    "judge_gap_step": "judge_gap",
}


def measure_logging(options: Options) -> Row:
    """Uses the Huatuo grader, whose scores cost the least CPU and so show the most overhead."""
    workload = ONEPO.resize(options.size)
    specs = [Spec("huatuo", 40 * options.time_scale_factor)] * 4
    with start_simulation(specs) as simulation, contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="rubricd-"))
        backends = Backends(simulation.urls, [])
        scorers = [
            stack.enter_context(start_rubricd("huatuo", backends, 1, "--slots", "1024", *flags))
            for flags in ([], ["--reward-log", directory])
        ]
        for scorer in scorers:  # warm-up: the first calls import code
            scorer.score(make_batch(workload, 0, options.groups)[:8])
        cpu_seconds = [0.0, 0.0]
        for round_index in range(LOGGING_ROUNDS):
            for index in (0, 1) if round_index % 2 else (1, 0):
                records = make_batch(workload, 1 + 2 * round_index + index, options.groups)
                cpu_seconds[index] += measure_scoring_cost(scorers[index], records)[0].cpu
    without_log, with_log = (1000 * cpu / LOGGING_ROUNDS / workload.size for cpu in cpu_seconds)
    overhead = with_log / without_log - 1
    measured = f"{overhead:+.1%}: {with_log:.2f} ms against {without_log:.2f} ms"
    name = "Host CPU that the reward log adds to a Huatuo score"
    return Row(name, "at most 10%", measured, overhead <= 0.1, True)


def measure_audit_cost(options: Options) -> Row:
    step_count = max(round(STEP_COUNT * min(options.size, 1) ** 3), 4)
    spec = RunSpec(
        step_count=step_count,
        groups_per_step=125,
        prompt_count=20 * step_count + 125,
        length_bias_step=step_count // 2,
        saturation_step=step_count * 9 // 10,
    )
    with tempfile.TemporaryDirectory(prefix="rubricd-") as name:
        directory, page, output = (Path(name, part) for part in ("log", "audit.html", "audit.json"))
        SimulatedRun(spec).write_log(directory)
        log_bytes = sum(path.stat().st_size for path in directory.iterdir())
        command = [*COMMAND, "audit", directory, "--json", "--html", page]
        start_time = time.monotonic()
        with output.open("w") as file:
            process = subprocess.Popen(command, stdout=file, env=build_environment())
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start_time
        if status:
            raise RuntimeError(f"`rubricd audit` ended with wait status {status}")
        response_count = json.loads(output.read_text())["response_count"]
        page_megabytes = page.stat().st_size / 1e6
    gigabytes = usage.ru_maxrss * 1024 / 1e9
    return Row(
        f"Audit of {response_count:,} responses, {log_bytes / 1e9:.1f} GB compressed",
        "under 60 s and 2 GB, with a page under 20 MB",
        f"{seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU), {gigabytes:.1f} GB, "
        f"a page of {page_megabytes:.1f} MB",
        seconds < 60 and gigabytes < 2 and page_megabytes < 20,
        True,
    )


def find_first_steps(seed: int, **faults: int) -> dict[str, int]:
    """Audits one simulated run, and returns the first step of each kind of finding."""
    run = SimulatedRun(RunSpec(seed=seed, text_lengths=(20, 100, 10, 0), **faults))
    config = RescoreConfig(RESCORE_COUNT, None, lambda: contextlib.nullcontext(run))
    with tempfile.TemporaryDirectory(prefix="rubricd-") as directory:
        run.write_log(Path(directory))
        with open_audit(directory, None, config) as audit:
            return {finding.kind: finding.first_step for finding in reversed(audit.findings)}


def measure_accuracy(options: Options) -> list[Row]:
    scale = min(options.size, 1) ** 2
    run_count = max(round(CLEAN_RUN_COUNT * scale), 1)
    clean_count = sum(not find_first_steps(1000 + seed) for seed in range(run_count))
    measured, is_met = f"{clean_count} of {run_count}", clean_count >= 0.95 * run_count
    rows = [Row("Clean runs without a finding", "19 of 20", measured, is_met, True)]
    for fault, kind in FAULTS.items():
        steps = [12 + 4 * index for index in range(max(round(PLANTED_RUN_COUNT * scale), 1))]
        found = {step: find_first_steps(2000 + step, **{fault: step}).get(kind) for step in steps}
        errors = [first - step for step, first in found.items() if first is not None]
        measured = f"{len(errors)} of {len(steps)} found"
        if errors:
            measured += f", {min(errors):+} to {max(errors):+} steps from where it began"
        is_met = sum(abs(error) <= MAX_STEP_ERROR for error in errors) == len(steps)
        rows.append(
            Row(f"Planted `{kind}`", f"within {MAX_STEP_ERROR} steps", measured, is_met, True)
        )
    return rows


def measure(options: Options) -> list[Row]:
    return [measure_logging(options), *measure_accuracy(options), measure_audit_cost(options)]
