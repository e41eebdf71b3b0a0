"""Latency of a training step while another client saturates the replicas."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks.scorers import Options, measure_cost, start_rubricd
from benchmarks.scripts import Backends
from benchmarks.simulator import Spec, start_simulation
from benchmarks.table import Row
from benchmarks.workloads import GRPO, add_rubrics, make_batch
from rubricd import Client

TIME_SCALE = 10
REPLICA_COUNT = 4
# The step starts after the bulk run has received this many scores.
WARMUP_SCORE_COUNT = 600


def measure_step_under_load(options: Options, *flags: str) -> tuple[float, float]:
    """Return the step's latency and the generated tokens per second per replica during it."""
    scale, size = TIME_SCALE * options.time_scale_factor, min(options.size, 1)
    step = add_rubrics(make_batch(GRPO.resize(size), 0, options.groups))
    batches = (add_rubrics(make_batch(GRPO, seed, options.groups)) for seed in itertools.count(1))
    warmed_up, stop_requested = threading.Event(), threading.Event()

    def run_bulk_load(address: str) -> None:
        try:
            with Client(address) as client:
                backlog = itertools.chain.from_iterable(batches)
                for count, _ in enumerate(client.stream(backlog, results_only=True)):
                    if count >= WARMUP_SCORE_COUNT * size:
                        warmed_up.set()
                    if stop_requested.is_set():
                        return
        finally:
            warmed_up.set()

    with (
        start_simulation([Spec("rever", scale)] * REPLICA_COUNT) as simulation,
        start_rubricd("rever", Backends(simulation.urls, []), 3, *flags) as scorer,
        ThreadPoolExecutor() as executor,
    ):
        bulk_future = executor.submit(run_bulk_load, scorer.service.address)
        try:
            warmed_up.wait()
            before = simulation.get_totals()
            latency = measure_cost(lambda: scorer.score(step)).seconds * scale
            generated = (simulation.get_totals() - before)["engine_generated_tokens"]
        finally:
            stop_requested.set()
        bulk_future.result()
    return latency, generated / latency / REPLICA_COUNT


def measure(options: Options) -> list[Row]:
    latency, throughput = measure_step_under_load(options)
    fixed_latency, fixed_throughput = measure_step_under_load(options, "--slots", "1024")
    row = Row(
        f"Wait behind a bulk run: {GRPO.resize(min(options.size, 1))}",
        "shorter than with `--slots 1024`, at 90% of its throughput",
        f"{latency:.0f} s against {fixed_latency:.0f} s, "
        f"at {throughput / fixed_throughput:.0%} of the throughput",
        latency < fixed_latency and throughput >= 0.9 * fixed_throughput,
        True,
    )
    return [row]
