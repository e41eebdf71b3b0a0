"""Latency of a training step's rewards, and the step's GPU cost."""

import contextlib
import math
import random
import sys
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from benchmarks.scorers import (
    Options,
    Scorer,
    get_bare_python,
    measure_scoring_cost,
    open_script,
    start_rubricd,
)
from benchmarks.scripts import (
    FEW_THREADS_PER_REPLICA,
    THREADS_PER_REPLICA,
    Backends,
    Direct,
    Scores,
    Script,
)
from benchmarks.simulator import Simulation, Spec, start_simulation
from benchmarks.table import Row
from benchmarks.workloads import BEST_OF_16, GRPO, ONEPO, Record, Workload, add_rubrics, make_batch

HEALTHY = (1, 1, 1, 1)
ONE_SLOW = (1, 1, 1, 0.25)
# The time scale also multiplies host time, which is negligible only for ReVeR's long steps.
TIME_SCALES: dict[tuple[str, tuple[float, ...]], float] = {
    ("rever", HEALTHY): 8,
    ("rever", ONE_SLOW): 12,
    ("huatuo", HEALTHY): 1,
    ("huatuo", ONE_SLOW): 1,
}
# Relative latency differences below this are run-to-run noise.
NOISE_TOLERANCE = 0.03

RUBRICD, DIRECT, ROUND_ROBIN, LEAST_IN_FLIGHT = (
    "rubricd",
    "direct",
    "round-robin",
    "least in flight",
)
FEW_THREADS = "least in flight, with few threads"


class Run(NamedTuple):
    """One scorer's steps from a cold start. Times are in simulated seconds."""

    latencies: list[float]
    scores: Scores
    totals: Counter[str]

    @property
    def latency(self) -> float:
        return fmean(self.latencies)


class Comparison(NamedTuple):
    workload: Workload
    runs: dict[str, Run]

    @property
    def baseline(self) -> Run:
        scripts = [
            self.runs[name]
            for name in (ROUND_ROBIN, LEAST_IN_FLIGHT, FEW_THREADS)
            if name in self.runs
        ]
        return min(scripts, key=lambda run: run.latency)


@contextlib.contextmanager
def start_scorer(
    name: str, workload: Workload, speeds: tuple[float, ...], scale: float, options: Options
) -> Iterator[tuple[Scorer, Simulation]]:
    """Yield the scorer `name` and its own new judge replicas."""
    with contextlib.ExitStack() as stack:
        backends, urls = options.real_backends.get(workload.judge), []
        if not backends:
            specs = [Spec(workload.judge, scale, speed) for speed in speeds]
            generator = Spec("rever", math.inf if workload.prefetched else scale)
            *urls, generator_url = stack.enter_context(start_simulation([*specs, generator])).urls
            backends = Backends(urls, [generator_url] if workload.judge == "rever" else [])
        if name == RUBRICD:
            yield stack.enter_context(start_rubricd(workload.judge, backends)), Simulation(urls)
        else:
            script_class, python = (
                Direct if name == DIRECT else Script,
                get_bare_python() if urls else None,
            )
            threads = FEW_THREADS_PER_REPLICA if name == FEW_THREADS else THREADS_PER_REPLICA
            least_in_flight = name in (LEAST_IN_FLIGHT, FEW_THREADS)
            scorer = stack.enter_context(
                open_script(script_class, backends, python, least_in_flight, threads)
            )
            scorer.warm_up()
            yield scorer, Simulation(urls)


def compare_scorers(
    workload: Workload, speeds: tuple[float, ...], names: list[str], options: Options
) -> Comparison:
    workload = workload.resize(options.size)
    scale = (
        1
        if options.real_backends
        else TIME_SCALES[workload.judge, speeds] * options.time_scale_factor
    )
    backends = options.real_backends.get(workload.judge)
    if workload.size <= FEW_THREADS_PER_REPLICA * len(backends.judges if backends else speeds):
        names = [name for name in names if name != FEW_THREADS]  # it would equal LEAST_IN_FLIGHT
    runs = {}
    for name in names:
        latencies, scores = [], []
        with start_scorer(name, workload, speeds, scale, options) as (scorer, simulation):
            for step in range(options.steps):
                records = _make_records(workload, step, options)
                if workload.prefetched:
                    scorer.prefetch(records)
                cost, step_scores = measure_scoring_cost(scorer, records)
                latencies.append(cost.seconds * scale)
                scores += step_scores
            runs[name] = Run(latencies, scores, simulation.get_totals())
        if not options.real_backends and scores != runs[names[0]].scores:
            raise RuntimeError(f"{name} and {names[0]} gave different scores on {workload}")
    return Comparison(workload, runs)


def _make_records(workload: Workload, step: int, options: Options) -> list[Record]:
    backends = options.real_backends.get(workload.judge)
    if not backends:
        return make_batch(workload, step, options.groups)
    # Real replicas are shared by all scorers, so a nonce prevents prefix cache hits between them.
    nonce = f"{random.getrandbits(32):08x}"
    records = make_batch(workload, step, options.groups)
    unique_records = [record | {"prompt": f"{nonce} {record['prompt']}"} for record in records]
    return unique_records if backends.generators else add_rubrics(unique_records)


def measure_healthy_replicas(workload: Workload, options: Options) -> tuple[Comparison, list[Row]]:
    comparison = compare_scorers(
        workload, HEALTHY, [RUBRICD, DIRECT, ROUND_ROBIN, LEAST_IN_FLIGHT, FEW_THREADS], options
    )
    run, direct, baseline = comparison.runs[RUBRICD], comparison.runs[DIRECT], comparison.baseline
    backends = options.real_backends.get(workload.judge)
    replicas = f"{len(backends.judges)} real" if backends else "4 healthy"
    latency_row = Row(
        f"Wait on {replicas} replicas: {comparison.workload}",
        "within 5% of direct calls, and no worse than the script",
        f"{run.latency:.1f} s: {run.latency / direct.latency - 1:+.1%} on direct calls, "
        f"{run.latency / baseline.latency - 1:+.1%} on the script",
        run.latency <= min(1.05 * direct.latency, (1 + NOISE_TOLERANCE) * baseline.latency),
        not backends,
    )
    return comparison, [latency_row] if backends else [
        _build_gpu_row(comparison, options.steps),
        latency_row,
    ]


def _build_gpu_row(comparison: Comparison, steps: int) -> Row:
    totals, baseline_totals = comparison.runs[RUBRICD].totals, comparison.baseline.totals
    ratios = {
        name: totals[name] / baseline_totals[name]
        for name in baseline_totals
        if baseline_totals[name]
    }
    return Row(
        f"GPU-seconds: {comparison.workload}",
        "no more than the script",
        f"{totals['busy_seconds'] / steps:.0f} s, {ratios['busy_seconds']:.2f}x the script's; "
        f"tokens prefilled {ratios['prefilled_tokens']:.2f}x, "
        f"generated {ratios['generated_tokens']:.2f}x",
        ratios["busy_seconds"] <= 1 + NOISE_TOLERANCE,
        True,
    )


def measure_slow_replica(workload: Workload, options: Options) -> tuple[Comparison, list[Row]]:
    comparison = compare_scorers(
        workload, ONE_SLOW, [RUBRICD, ROUND_ROBIN, LEAST_IN_FLIGHT, FEW_THREADS], options
    )
    run, baseline = comparison.runs[RUBRICD], comparison.baseline
    ratios = [
        baseline_value / value
        for baseline_value, value in zip(baseline.latencies, run.latencies, strict=True)
    ]
    later_steps = f", {fmean(ratios[1:]):.1f}x on later ones" if ratios[1:] else ""
    busy_ratio = run.totals["busy_seconds"] / baseline.totals["busy_seconds"]
    summaries = [
        f"{name} {other.latency:.1f} s"
        for name, other in comparison.runs.items()
        if name != RUBRICD
    ]
    details = "; ".join(summaries)
    print(f"{comparison.workload}, one slow replica: {details}", file=sys.stderr)
    row = Row(
        f"Wait when one of 4 replicas has a quarter of its speed: {comparison.workload}",
        "2x shorter than the script",
        f"{run.latency:.1f} s against {baseline.latency:.1f} s: "
        f"{ratios[0]:.1f}x on the first step{later_steps}; GPU-seconds {busy_ratio:.2f}x",
        min(ratios) >= 2,
        True,
    )
    return comparison, [row]


def measure_best_of_16(options: Options) -> list[Row]:
    comparison = compare_scorers(BEST_OF_16, HEALTHY, [RUBRICD, ROUND_ROBIN], options)
    run, baseline = comparison.runs[RUBRICD], comparison.baseline
    row = Row(
        f"Wait for a new rubric and one judgment each: {comparison.workload}",
        "no worse than the script",
        f"{run.latency:.1f} s: {run.latency / baseline.latency - 1:+.1%} on the script",
        run.latency <= (1 + NOISE_TOLERANCE) * baseline.latency,
        not options.real_backends,
    )
    return [row]


def measure(options: Options) -> tuple[list[Row], dict[str, Comparison]]:
    """Return the table rows, and the comparisons that the chart shows."""
    rows, comparisons = [], {}
    for workload in (GRPO, ONEPO):
        if options.real_backends and workload.judge not in options.real_backends:
            continue
        comparisons[f"{workload.name}, healthy replicas"], new_rows = measure_healthy_replicas(
            workload, options
        )
        rows += new_rows
        if not options.real_backends:
            comparisons[f"{workload.name}, one slow replica"], new_rows = measure_slow_replica(
                workload, options
            )
            rows += new_rows
    if not options.real_backends or "rever" in options.real_backends:
        rows += measure_best_of_16(options)
    return rows, comparisons
