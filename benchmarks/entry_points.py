"""Latency of each rubricd entry point with a zero-latency model."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.scorers import Options, build_backend_flags, open_script, start_rubricd
from benchmarks.scripts import Backends, Script
from benchmarks.simulator import Spec, start_simulation
from benchmarks.table import Row
from benchmarks.workloads import ONEPO, Record, make_batch
from rubricd.client.trl import RubricReward
from tests import harness

# Start-up is timed with bytecode cached, as it is for a user from the second run on.
BYTECODE_CACHE_ENV = {"PYTHONDONTWRITEBYTECODE": ""}


def measure_seconds(function: Callable[..., object], *args: object) -> float:
    start_time = time.monotonic()
    function(*args)
    return time.monotonic() - start_time


def run_python(code: str) -> None:
    subprocess.run(
        [sys.executable, "-c", code],
        check=True,
        env=harness.build_environment(**BYTECODE_CACHE_ENV),
    )


def run_score_command(records: list[Record], flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "records.jsonl")
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        output_path = Path(directory, "out.jsonl")
        process = harness.run_rubricd(
            "score", path, "-o", output_path, *flags, env=BYTECODE_CACHE_ENV, timeout=600
        )
    if process.returncode:
        raise RuntimeError(f"rubricd score failed: {process.stderr}")


def score_with_trl(reward: RubricReward, records: list[Record]) -> None:
    rows = [
        (record["prompt"], text, record["rubrics"])
        for record in records
        for text in record["responses"]
    ]
    prompts, completions, rubrics = map(list, zip(*rows, strict=True))
    reward(prompts, completions, rubrics=rubrics)


def measure(options: Options) -> list[Row]:
    workload = ONEPO.resize(options.size)
    steps = [
        make_batch(workload, seed, options.groups) for seed in range(min(options.steps, 2) + 1)
    ]
    groups = [[record] for record in steps[0][:30]]

    def measure_median(
        function: Callable[[list[Record]], object], batches: list[list[Record]]
    ) -> float:
        return median(measure_seconds(function, records) for records in batches)

    with start_simulation([Spec("huatuo", math.inf)]) as simulation:
        backends = Backends(simulation.urls, [])
        with open_script(Script, backends) as baseline:
            baseline_group, baseline_step = (
                measure_median(baseline.score, groups),
                measure_median(baseline.score, steps),
            )
        baseline_startup = measure_median(lambda _: run_python("import openai"), steps)
        with start_rubricd("huatuo", backends, 1) as scorer:
            client, address = scorer.service.client, scorer.service.address
            reward = RubricReward(address, thinking=False)

            def score_records(records: list[Record]) -> None:
                for record in records:
                    client.score(record["prompt"], record["responses"], rubric=record["rubrics"])

            timings = {
                "`Client.score`, 8 responses": (
                    measure_median(score_records, groups),
                    baseline_group,
                ),
                f"`Client.stream` with every event, {workload.size:,} responses": (
                    measure_median(lambda records: list(client.stream(records)), steps),
                    baseline_step,
                ),
                f"The TRL plug-in, {workload.size:,} responses": (
                    measure_median(lambda records: score_with_trl(reward, records), steps),
                    baseline_step,
                ),
                f"`rubricd score --server` with start-up, {workload.size:,} responses": (
                    measure_median(
                        lambda records: run_score_command(records, ["--server", address]), steps
                    ),
                    baseline_startup + baseline_step,
                ),
            }
        flags = build_backend_flags("huatuo", backends)
        for count, batches, baseline_seconds in (
            (workload.size, steps, baseline_step),
            (8, groups[: len(steps)], baseline_group),
        ):
            timings[f"`rubricd score` that starts its own service, {count:,} responses"] = (
                measure_median(lambda records: run_score_command(records, flags), batches),
                baseline_startup + baseline_seconds,
            )
    timings["`from rubricd import Client`, against `import openai`"] = (
        measure_median(lambda _: run_python("from rubricd import Client"), steps),
        baseline_startup,
    )
    return [
        Row(
            name,
            "no slower than the script",
            f"{rubricd_seconds * 1000:,.0f} ms against {script_seconds * 1000:,.0f} ms",
            rubricd_seconds <= script_seconds,
            "import" not in name,
        )
        for name, (rubricd_seconds, script_seconds) in timings.items()
    ]
