"""Races the worker's speed model against queue depth with a latency average from replies."""

import asyncio
import functools
import random
import time
from collections import deque
from statistics import fmean
from typing import override

from benchmarks import model_cards
from benchmarks.engine import count_tokens
from benchmarks.model import Model
from benchmarks.scorers import Options
from benchmarks.simulator import PROFILES
from benchmarks.sizing import Turns, record_turns
from benchmarks.table import Row
from benchmarks.virtual_cluster import Scenario, VirtualCluster, run_on_virtual_clock
from benchmarks.workloads import GRPO, ONEPO, Workload, add_rubrics, make_batch
from rubricd.prompts import rever
from rubricd.runtime import logs, process
from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.workers.inference.load_estimator import compute_latency_ratios
from rubricd.workers.inference.pool import Pool
from rubricd.workers.inference.replica import Replica

WORKER_COUNT = 3
STEP_COUNT = 5
# The trainer's update and sampling, between two steps' rewards.
STEP_GAP_SECONDS = 30
# How often the frontend learns of a change in a worker's slots.
SLOT_UPDATE_SECONDS = 0.25
# The weight of one reply in a latency average.
REPLY_WEIGHT = 0.2


def get_speed_with_moving_fault(gpu_index: int, step: int) -> float:
    return 0.25 if gpu_index == step // 2 else 1


SCENARIOS = {
    "healthy replicas": Scenario(),
    "one at quarter speed": Scenario(get_speed=lambda gpu, step: 0.25 if gpu == 0 else 1),
    "another at quarter speed every two steps": Scenario(get_speed=get_speed_with_moving_fault),
    "all speculative, timing calls easy to draft": Scenario(
        draft_tokens=(3, 3, 3, 3), timing_acceptance_rate=1
    ),
    "all speculative, timing calls hard to draft": Scenario(
        draft_tokens=(3, 3, 3, 3), timing_acceptance_rate=0.2
    ),
    "all speculative, and another at quarter speed every two steps": Scenario(
        get_speed=get_speed_with_moving_fault, draft_tokens=(3, 3, 3, 3)
    ),
    "two speculative": Scenario(draft_tokens=(3, 3, 0, 0)),
    "two on one GPU": Scenario(gpu_indexes=(0, 0, 1, 2)),
    "one beside a busy generator": Scenario(neighbor_idle_seconds=0),
    "one beside an intermittent generator": Scenario(neighbor_idle_seconds=30),
}

# The routing group and the turns of one judgment.
type Job = tuple[str, Turns]


class SpeedModelPool(Pool):
    """The worker's own routing."""

    engine_owner = "vllm"

    def record_reply(self, replica: Replica, token_seconds: float, start_cost: float) -> None:
        """`start_cost` is the replica's step cost when the call started."""


class QueueDepthPool(SpeedModelPool):
    """Selects the least (queue depth + 1) x mean seconds per token, and sends no timing call."""

    engine_owner = "untimed"

    def __init__(self, config: BackendConfig, settings: WorkerSettings) -> None:
        super().__init__(config, settings)
        self._latencies: dict[Replica, float] = {}

    @override
    def record_reply(self, replica: Replica, token_seconds: float, start_cost: float) -> None:
        mean = self._latencies.get(replica, token_seconds)
        self._latencies[replica] = mean + REPLY_WEIGHT * (token_seconds - mean)

    @override
    def rate_speeds(self, replicas: list[Replica]) -> bool:
        ratios = compute_latency_ratios([self._latencies.get(replica) for replica in replicas])
        self._latency_ratios = dict(zip(replicas, ratios, strict=True))
        return False

    @override
    def _estimate_token_time(self, replica: Replica, more_calls: int = 0) -> float:
        depth = replica.in_flight + replica.load.other_request_count + more_calls
        return (depth + 1) * self._latency_ratios.get(replica, 1)


class BatchAwarePool(QueueDepthPool):
    """Also takes latencies only from replies, but keeps the speed model's cost of a batch."""

    _estimate_token_time = Pool._estimate_token_time

    @override
    def record_reply(self, replica: Replica, token_seconds: float, start_cost: float) -> None:
        mean_cost = (start_cost + replica.load.estimate_step_cost(replica.in_flight)) / 2
        super().record_reply(replica, token_seconds / mean_cost, start_cost)


@functools.cache
def make_jobs(workload: Workload, seed: int) -> list[Job]:
    prompts, model = rever.load_rever_prompts(rever.BUILTIN), Model()
    return [
        (record["prompt"], record_turns(model_cards.score_response(prompts, record, text), model))
        for record in add_rubrics(make_batch(workload, seed))
        for text in record["responses"]
    ]


async def run_job(pool: SpeedModelPool, job: Job) -> None:
    (group, turns), replica = job, None
    for prompt, output in turns:
        replica = pool.select_replica(await pool.wait_for_capacity(60), replica, None, group)
        start_time = time.monotonic()
        start_cost = replica.load.estimate_step_cost(replica.in_flight)
        await replica.post("/chat/completions", {"prompt": prompt, "output": output}, {})
        token_seconds = (time.monotonic() - start_time) / count_tokens(output)
        pool.record_reply(replica, token_seconds, start_cost)


async def run_step(pools: list[SpeedModelPool], jobs: list[Job]) -> float:
    """Assigns each job to the worker with the most free slots. Returns the step's wait."""
    start_time, queue = time.monotonic(), deque(jobs)
    pools_by_task: dict[asyncio.Task[None], SpeedModelPool] = {}
    while queue or pools_by_task:
        free_slots = {pool: pool.slots for pool in pools}
        for pool in pools_by_task.values():
            free_slots[pool] -= 1
        while queue and free_slots[pool := max(pools, key=free_slots.__getitem__)] > 0:
            free_slots[pool] -= 1
            pools_by_task[asyncio.create_task(run_job(pool, queue.popleft()))] = pool
        done, _ = await asyncio.wait(pools_by_task, timeout=SLOT_UPDATE_SECONDS)
        for task in done:
            task.result()
            del pools_by_task[task]
    return time.monotonic() - start_time


def simulate_run(
    pool_class: type[SpeedModelPool],
    scenario: Scenario,
    workload: Workload,
    seed: int,
    step_count: int = STEP_COUNT,
) -> list[float]:
    """Returns the wait of each training step, from a cold start."""
    cluster = VirtualCluster(scenario, PROFILES[workload.judge], seed, pool_class.engine_owner)
    config = BackendConfig(name="judge", protocol=workload.judge, urls=(*cluster.engines_by_url,))

    async def run_steps() -> list[float]:
        pools = [pool_class(config, WorkerSettings()) for _ in range(WORKER_COUNT)]
        loops = [pool.watch_replicas() for pool in pools]
        waits = []
        async with process.run_in_background(cluster.run_gpus(), cluster.run_neighbor(), *loops):
            for cluster.step in range(step_count):
                await asyncio.sleep(STEP_GAP_SECONDS)
                jobs = make_jobs(workload, seed * step_count + cluster.step)
                waits.append(await run_step(pools, jobs))
        return waits

    random.seed(seed)  # `Pool` breaks ties at random
    with cluster.intercept_requests():
        return run_on_virtual_clock(run_steps())


def measure(options: Options) -> list[Row]:
    """`options.steps` is the number of seeded runs, each of STEP_COUNT steps."""
    logs.configure_logging("warning")
    rows = []
    for workload in (GRPO.resize(options.size), ONEPO.resize(options.size)):
        for name, scenario in SCENARIOS.items():
            model_wait, depth_wait, batch_aware_wait = (
                fmean(
                    fmean(simulate_run(pool_class, scenario, workload, seed)[1:])
                    for seed in range(options.steps)
                )
                for pool_class in (SpeedModelPool, QueueDepthPool, BatchAwarePool)
            )
            measured = (
                f"{model_wait:.1f} s; queue depth {depth_wait / model_wait:.2f}x, "
                f"batch-aware {batch_aware_wait / model_wait:.2f}x"
            )
            is_met = model_wait <= 1.1 * min(depth_wait, batch_aware_wait)
            title = f"Wait after the first step, {name}: {workload}"
            rows.append(Row(title, "within 10% of both simpler routers", measured, is_met, True))
    return rows
