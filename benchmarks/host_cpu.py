"""Host CPU cost of scoring, summed over every process except the simulator."""

import asyncio
import contextlib
import random
import sys
from collections.abc import Callable, Sequence
from statistics import median

import psutil

from benchmarks import frontend, scripts
from benchmarks.model import generate_program
from benchmarks.scorers import (
    Options,
    Scorer,
    get_bare_python,
    measure_cost,
    measure_scoring_cost,
    open_script,
    start_rubricd,
)
from benchmarks.scripts import AsyncScript, Backends, RequestsLoop, Script
from benchmarks.simulator import Spec, start_simulation
from benchmarks.table import Row
from benchmarks.workloads import GRPO, ONEPO, Record, add_rubrics, generate_text, make_batch
from rubricd.sandbox import Sandbox

ROUNDS = 3


def measure_interleaved(timers: Sequence[Callable[[int], float]], options: Options) -> list[float]:
    """Return the first timer's CPU seconds and each other timer's ratio to it, as medians.

    Machine speed drifts, so only runs of the same round are compared.
    """
    count = ROUNDS if options.size == 1 else 1
    rounds = [[measure_cpu(round_index) for measure_cpu in timers] for round_index in range(count)]
    ratios = [
        [rubricd_cpu, *(baseline_cpu / rubricd_cpu for baseline_cpu in baselines)]
        for rubricd_cpu, *baselines in rounds
    ]
    return [median(column) for column in zip(*ratios, strict=True)]


def _format_cpu_ratios(rubricd_cpu: float, bare_ratio: float, current_ratio: float) -> str:
    return (
        f"{rubricd_cpu * 1000:.1f} ms: "
        f"{bare_ratio:.1f}x less if the script's Python is in a bare environment, "
        f"{current_ratio:.1f}x less if in this one"
    )


def measure_tool_calls(options: Options) -> Row:
    count = round(60 * min(options.size, 1))
    code = generate_program(generate_text(random.Random(0), GRPO.response_length))

    def make_subprocess_timer(python: str) -> Callable[[int], float]:
        def run_programs() -> None:
            for _ in range(count):
                scripts.run_program(python, code)

        return lambda _: measure_cost(run_programs).cpu / count

    async def run_programs() -> None:
        for _ in range(4 * count):  # CPU time is counted in hundredths of a second
            if not (reply := await sandbox.run(code)).ok:
                raise RuntimeError(f"the program failed in the sandbox: {reply.error}")

    def time_sandbox(_: int) -> float:
        return measure_cost(lambda: runner.run(run_programs()), sandbox_processes).cpu / (4 * count)

    with asyncio.Runner() as runner:
        existing_children = set(psutil.Process().children())
        sandbox = runner.run(Sandbox().__aenter__())
        sandbox_processes = list(set(psutil.Process().children()) - existing_children)
        try:
            results = measure_interleaved(
                [
                    time_sandbox,
                    make_subprocess_timer(get_bare_python()),
                    make_subprocess_timer(sys.executable),
                ],
                options,
            )
        finally:
            runner.run(sandbox.__aexit__())
    target = "5x less than `subprocess`"
    return Row("CPU per tool call", target, _format_cpu_ratios(*results), results[1] >= 5, False)


def measure_cpu_per_score(
    scorers: Sequence[Scorer], make_records: Callable[[int], list[Record]], options: Options
) -> list[float]:
    """`make_records` builds a batch from a seed. Each run has its own seed, to avoid cache hits."""

    def make_timer(index: int) -> Callable[[int], float]:
        def measure_cpu(round_index: int) -> float:
            cost, scores = measure_scoring_cost(
                scorers[index], make_records(1 + round_index + index * ROUNDS)
            )
            if None in scores:
                raise RuntimeError("a response was not scored")
            return cost.cpu / len(scores)

        return measure_cpu

    for scorer in scorers:  # warm-up: the first calls import code
        scorer.score(make_records(0)[:1])
    return measure_interleaved([make_timer(index) for index in range(len(scorers))], options)


def measure_rever(options: Options) -> Row:
    workload = GRPO.resize(options.size)
    specs = [Spec("rever", 30 * options.time_scale_factor, tool_calls=1)] * 4
    with start_simulation(specs) as simulation, contextlib.ExitStack() as stack:
        backends = Backends(simulation.urls, [])
        scorers: list[Scorer] = [
            stack.enter_context(start_rubricd("rever", backends)),
            stack.enter_context(open_script(Script, backends, get_bare_python())),
            stack.enter_context(open_script(Script, backends, sys.executable)),
        ]
        results = measure_cpu_per_score(
            scorers, lambda seed: add_rubrics(make_batch(workload, seed, options.groups)), options
        )
    name, target = "Host CPU per ReVeR score with one tool call", "4x less than the script"
    return Row(name, target, _format_cpu_ratios(*results), results[1] >= 4, True)


def measure_huatuo(options: Options) -> Row:
    """Send at least three steps at once, to keep four replicas at 256 concurrent calls each."""
    workload = ONEPO.resize(max(options.size, min(3 * options.size, 3)))
    specs = [Spec("huatuo", 4 * options.time_scale_factor)] * 4
    with start_simulation(specs) as simulation, contextlib.ExitStack() as stack:
        backends = Backends(simulation.urls, [])
        scorers: list[Scorer] = [
            stack.enter_context(start_rubricd("huatuo", backends, 1, "--slots", "1024")),
            stack.enter_context(open_script(AsyncScript, backends)),
            stack.enter_context(open_script(RequestsLoop, backends)),
        ]
        rubricd_cpu, openai_ratio, requests_ratio = measure_cpu_per_score(
            scorers, lambda seed: make_batch(workload, seed, options.groups), options
        )
    return Row(
        "Host CPU per Huatuo score at 1,000 in flight",
        "2x less than `AsyncOpenAI`; aim for no more than `requests.post`",
        f"{rubricd_cpu * 1000:.2f} ms: {openai_ratio:.1f}x less than `AsyncOpenAI`, "
        f"{requests_ratio:.1f}x less than `requests.post`",
        openai_ratio >= 2,
        True,
    )


def measure(options: Options) -> list[Row]:
    return [
        part(options)
        for part in (measure_tool_calls, measure_rever, measure_huatuo, frontend.measure)
    ]
