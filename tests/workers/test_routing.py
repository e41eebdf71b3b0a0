"""Where calls go and how many are taken, on simulated replicas."""

import asyncio
import contextlib
import random
import socket
from collections import Counter

import prometheus_client as prometheus
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import engine, simulator
from benchmarks.model import Model
from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.workers.inference import load_estimator as load_module
from rubricd.workers.inference import replica as replica_module
from rubricd.workers.inference.engine_metrics import EngineCounters, MetricsSnapshot, parse_metrics
from rubricd.workers.inference.load_estimator import (
    STALL_TIMEOUT,
    TARGET_BATCH_SIZE,
    LoadEstimator,
    compute_latency_ratios,
)
from rubricd.workers.inference.pool import Pool
from rubricd.workers.inference.replica_health import ControlResult
from rubricd.workers.inference.session import Session, SessionConfig
from tests.scripted import Scripted

# Reading /metrics. The pages are made as the servers make them, from the names in their source.


def build_metrics_page(*metrics):
    registry = prometheus.CollectorRegistry()
    for kind, name, series in metrics:
        metric = kind(name, "", list(series[0][0]), registry=registry)
        for labels, value in series:
            item = metric.labels(**labels)
            item.observe(value) if kind is prometheus.Histogram else item.inc(value)
    return prometheus.generate_latest(registry).decode()


def test_vllm_metrics_are_summed_over_its_engines():
    def both(first, second):
        return [({"model_name": "a} 1", "engine": str(n)}, v) for n, v in [(0, first), (1, second)]]

    text = build_metrics_page(
        (prometheus.Gauge, "vllm:num_requests_running", both(3, 4)),
        (prometheus.Gauge, "vllm:num_requests_waiting", both(0, 2)),
        (prometheus.Gauge, "vllm:num_requests_waiting_by_reason", both(0, 2)),
        (prometheus.Counter, "vllm:prompt_tokens", both(1000, 2e7)),
        (prometheus.Counter, "vllm:prompt_tokens_cached", both(600, 0)),
        (prometheus.Counter, "vllm:generation_tokens", both(50, 5)),
        (prometheus.Histogram, "vllm:iteration_tokens_total", both(17, 9)),
        (prometheus.Counter, "vllm:spec_decode_num_drafts", both(10, 2)),
        (prometheus.Counter, "vllm:spec_decode_num_accepted_tokens", both(20, 1)),
        (prometheus.Counter, "vllm:spec_decode_num_accepted_tokens_per_pos", both(9, 1)),
    )
    assert parse_metrics(text) == MetricsSnapshot(7, 2, 2, EngineCounters(2, 55, 2e7 + 400, 12, 21))


def test_sglang_metrics_count_no_request_twice():
    def gauge(value):
        placements = [("0", ""), ("0", "5"), ("1", "")]
        return [({"tp_rank": rank, "priority": priority}, value) for rank, priority in placements]

    def modes(**values):
        return [({"tp_rank": "0", "mode": mode}, value) for mode, value in values.items()]

    tokens = modes(decode=90, prefill_compute=500, prefill_cache=7000)
    text = build_metrics_page(
        (prometheus.Gauge, "sglang:num_running_reqs", gauge(6)),
        (prometheus.Gauge, "sglang:num_queue_reqs", gauge(1)),
        (prometheus.Counter, "sglang:realtime_tokens_total", tokens),
        (
            prometheus.Counter,
            "sglang:cuda_graph_passes_total",
            modes(decode_none=2, prefill_none=1),
        ),
    )
    assert parse_metrics(text) == MetricsSnapshot(6, 1, 1, EngineCounters(3, 90, 500))


def test_a_counter_that_moves_only_when_a_request_ends_is_not_progress():
    text = "sglang:num_running_reqs 5.0\nsglang:generation_tokens_total 100.0\n"
    assert parse_metrics(text) == MetricsSnapshot(5, 0, 1, None)


@given(st.one_of(st.text(), st.floats().map(str)))
def test_any_page_gives_a_usable_snapshot_or_none(text):
    load = LoadEstimator()
    for now, whole in enumerate([text, f"vllm:num_requests_running {text}"]):
        load.record_metrics(parse_metrics(whole), 3, now)
        assert 0 < load.slots < 1e4 and load.estimate_step_cost(3) > 1


# The estimates, on the simulator's engine and a clock of the test's.


def take_snapshot(gpu):
    counts = gpu.counts
    work = EngineCounters(
        counts.steps, counts.generated_tokens, counts.prompt_tokens - counts.cached_tokens
    )
    return MetricsSnapshot(len(gpu.running), len(gpu.waiting), 1, work)


def estimate_latency(profile, speed, sequences, output_tokens):
    gpu, load = engine.Engine(profile), LoadEstimator()
    for now in range(0, 10, 2):
        while len(gpu.running) + len(gpu.waiting) < sequences:
            gpu.add(engine.Sequence(f"{random.random():<6000}", "four" * output_tokens))
        gpu.run(2 * speed)
        load.record_metrics(take_snapshot(gpu), sequences, now)
    return load.token_latency


@pytest.mark.parametrize("speed", [1, 0.25])
@pytest.mark.parametrize(
    ("profile", "sequences", "output_tokens"),
    [(engine.QWEN35_4B, 8, 3000), (engine.QWEN35_4B, 256, 3000), (engine.QWEN3_8B, 256, 20)],
)
def test_the_latency_follows_the_gpu_and_not_its_load(profile, sequences, output_tokens, speed):
    token_latency = estimate_latency(profile, speed, sequences, output_tokens)
    assert token_latency == pytest.approx(profile.per_step / speed, rel=0.3)


def test_only_a_clear_difference_in_latency_counts():
    assert compute_latency_ratios([0.005, 0.006, None, 0.02]) == [
        1,
        1,
        1,
        pytest.approx(0.02 / 0.006),
    ]
    assert compute_latency_ratios([0.005, 0.02]) == [1, 4]
    assert compute_latency_ratios([None, None]) == [1, 1]


def test_one_late_reply_is_forgotten_but_a_lasting_slowdown_is_not():
    load = LoadEstimator()
    for now in (0, 2):
        load.record_latency(0.005, now)
    assert not load.needs_timing(0, 4) and load.needs_timing(0, 12)
    for now in (12, 14):
        load.record_latency(0.02, now)
        assert load.token_latency == 0.005 and load.needs_timing(0, now + 2)
    load.record_latency(0.02, 16)
    assert load.token_latency == 0.02 and not load.needs_timing(0, 18)


@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_j13_a_busy_replica_and_its_idle_twin_have_the_same_latency(tokens_per_step):
    step_seconds, running, busy, idle = 0.005, 35, LoadEstimator(), LoadEstimator()
    idle.record_latency(step_seconds / tokens_per_step, 0)  # what timing a few tokens gives
    for now in (0, 2):
        steps = now / (step_seconds * (1 + running / load_module.DOUBLING_BATCH))
        work = EngineCounters(steps, steps * running * tokens_per_step, 0)
        busy.record_metrics(MetricsSnapshot(running, 0, 1, work), running, now)
    assert busy.token_latency == pytest.approx(idle.token_latency)


def settle_slots(count_running):
    """`count_running` gives the requests that /metrics shows, for a number of open calls."""
    load, own_count = LoadEstimator(), 0
    for now in range(0, 40, 2):
        load.record_metrics(
            MetricsSnapshot(count_running(own_count), 0, 1, None), own_count, now, settled=own_count
        )
        own_count = round(load.slots)
    return own_count


@pytest.mark.parametrize("engine_count", [1, 2, 4, 8])
def test_j12_every_engine_behind_a_gateway_gets_a_full_batch(engine_count):
    assert (
        settle_slots(lambda own_count: own_count // engine_count)
        == engine_count * TARGET_BATCH_SIZE
    )


def test_a_proxy_that_queues_calls_does_not_attract_ever_more():
    assert settle_slots(lambda own_count: min(own_count, 128)) == 2 * TARGET_BATCH_SIZE


def test_a_restart_is_not_taken_for_speed():
    load = LoadEstimator()
    load.record_metrics(MetricsSnapshot(50, 0, 1, EngineCounters(10, 9000, 9000)), 0, 0)
    load.record_metrics(MetricsSnapshot(50, 0, 1, EngineCounters(20, 100, 100)), 0, 2)
    assert load.token_latency is None


@pytest.mark.parametrize(("fits", "most"), [(1024, 1.2 * TARGET_BATCH_SIZE), (64, 120)])
@pytest.mark.parametrize("start", [[256, 256, 256], [256, 0, 0]])
def test_workers_with_a_backlog_settle_on_equal_parts_of_one_full_batch(start, fits, most):
    loads, count_open_calls = [LoadEstimator() for _ in start], list(start)
    for now in range(60):
        for number, load in enumerate(loads):
            running = min(sum(count_open_calls), fits)
            load.record_metrics(
                MetricsSnapshot(running, sum(count_open_calls) - running, 1, None),
                count_open_calls[number],
                now,
            )
            count_open_calls[number] = round(load.slots)
    assert min(fits + 1, TARGET_BATCH_SIZE) <= sum(count_open_calls) <= most
    assert min(count_open_calls) > 0.7 * max(count_open_calls)


def test_a_lone_worker_gets_the_whole_batch_by_its_second_snapshot():
    load = LoadEstimator()
    load.record_metrics(MetricsSnapshot(0, 0, 1, None), 0, 0)
    load.record_metrics(MetricsSnapshot(load.slots, 0, 1, None), load.slots, 2)
    assert load.slots == TARGET_BATCH_SIZE


def test_an_idle_engine_is_not_stalled_and_one_token_ends_a_stall():
    load, still = LoadEstimator(), EngineCounters(5, 5, 5)
    for now in range(100):
        load.record_metrics(MetricsSnapshot(0, 0, 1, still), 0, now)
    assert not load.is_stalled()
    load.record_metrics(
        MetricsSnapshot(0, 0, 1, still), 1, 100
    )  # a stuck engine does not update its gauges
    assert not load.is_stalled()
    load.record_metrics(MetricsSnapshot(0, 0, 1, still), 1, 100 + STALL_TIMEOUT)
    assert load.is_stalled()
    load.record_metrics(MetricsSnapshot(1, 0, 1, EngineCounters(6, 6, 5)), 1, 200)
    assert not load.is_stalled()


# Pools on simulated servers.

BODY = {"messages": [{"role": "user", "content": "Write a <rubric>."}]}


@contextlib.asynccontextmanager
async def replicas(*speeds):
    async with contextlib.AsyncExitStack() as stack:
        simulated = [
            simulator.Replica(simulator.Spec("rever", 1, speed), Model()) for speed in speeds
        ]
        yield [await stack.enter_async_context(item.serving()) for item in simulated]


@contextlib.asynccontextmanager
async def open_pool(urls):
    pool = Pool(BackendConfig(name="j", protocol="huatuo", urls=tuple(urls)), WorkerSettings())
    try:
        await pool.refresh()
        yield pool
    finally:
        await pool.close()


def open_session(pool, request_id):
    async def run_control(replica, routing_key):
        return ControlResult.VALID

    return Session(SessionConfig(pool, 0, run_control), request_id)


def set_latencies(pool, *latencies):
    """Timings on a busy machine are no basis for a test of something else."""
    for replica, token_latency in zip(pool.replicas, latencies, strict=True):
        replica.load.token_latency = token_latency
    pool.rate_speeds(pool.replicas)


async def wait_until_async(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def set_speed(servers, speed):
    for server in servers:
        server.spec = server.spec._replace(speed=speed)


def count_open_calls(servers):
    """The chat calls on each."""
    by_server = [[*server.engine.running, *server.engine.waiting] for server in servers]
    return [sum("<rubric>" in item.prompt for item in sequences) for sequences in by_server]


@contextlib.asynccontextmanager
async def calls(pool, servers, groups):
    """One call for each of `groups`, on servers that make no progress meanwhile."""
    set_speed(servers, 0)
    before = sum(count_open_calls(servers))
    sessions = [open_session(pool, str(group)) for group in groups]
    tasks = [asyncio.create_task(session.chat(BODY)) for session in sessions]
    try:
        await wait_until_async(lambda: sum(count_open_calls(servers)) == before + len(tasks))
        yield dict(zip(sessions, tasks, strict=True))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def run_async(test):
    def run():
        asyncio.run(test())

    return run


@run_async
async def test_the_very_first_calls_avoid_a_slow_replica():
    async with replicas(1, 1, 0.05) as servers, open_pool([item.url for item in servers]) as pool:
        assert pool.slots < 3 * TARGET_BATCH_SIZE / 2
        async with calls(pool, servers, range(20)):
            assert count_open_calls(servers)[2] == 0


@run_async
async def test_calls_go_where_another_worker_has_put_less():
    async with replicas(1, 1) as servers, open_pool([servers[0].url]) as other:
        async with open_pool([item.url for item in servers]) as pool:
            async with calls(other, servers, range(30)):
                await pool.replicas[0].probe()
                set_latencies(pool, 1, 1)
                async with calls(pool, servers, range(8)):
                    assert count_open_calls(servers) == [30, 8]


@run_async
async def test_a_conversation_stays_put_unless_its_replica_is_far_slower():
    async with replicas(1, 1) as servers, open_pool([item.url for item in servers]) as pool:
        first, second = pool.replicas
        first.load.other_request_count = 40
        set_latencies(pool, 1, 1)
        assert pool.select_replica(pool.replicas, None, None) is second
        assert pool.select_replica(pool.replicas, first, None) is first
        set_latencies(pool, 4, 1)
        assert pool.select_replica(pool.replicas, first, None) is second


@run_async
async def test_workers_keep_a_prompts_responses_together_and_the_replicas_level():
    async with replicas(1, 1, 1, 1) as servers:
        urls, placements = [item.url for item in servers], Counter()
        groups = [group for group in range(128) for _ in range(2)]
        for order in (urls, urls[::-1]):
            async with open_pool(order) as pool:
                set_latencies(pool, 1, 1, 1, 1)
                async with calls(pool, servers, groups) as open_calls:
                    assert max(count_open_calls(servers)) - min(count_open_calls(servers)) <= 5
                    placements.update(
                        (item._request_id, item._replica.address) for item in open_calls
                    )
            await wait_until_async(lambda: not sum(count_open_calls(servers)))
        assert len(placements) < 2 * 128  # dealt evenly, four calls would reach three replicas


def test_a_stuck_engine_behind_a_live_api_loses_its_calls_and_later_returns(monkeypatch):
    for module in (load_module, replica_module):
        monkeypatch.setattr(module, "STALL_TIMEOUT", 0.01)

    async def scenario():
        async with replicas(1, 1) as servers, open_pool([item.url for item in servers]) as pool:
            set_latencies(pool, 1, 1)
            async with calls(pool, servers, range(2)) as open_calls:
                assert count_open_calls(servers) == [1, 1]
                set_speed(servers[1:], 1000)
                for _ in range(5):
                    if not pool.replicas[0].is_frozen:
                        await pool.refresh()
                        await asyncio.sleep(0.02)
                assert "has written no token" in str(pool.replicas[0].problem)
                replies = await asyncio.gather(*open_calls.values())
            assert all("</rubric>" in reply.content for reply in replies)
            assert [item.totals["calls"] for item in servers] == [0, 2]
            set_speed(servers, 1)
            await pool.refresh()
            assert pool.healthy == pool.replicas

    asyncio.run(scenario())


@run_async
async def test_a_lone_replica_is_never_timed():
    async with replicas(1) as servers, open_pool([servers[0].url]) as pool:
        assert pool.slots and servers[0].engine.counts.steps == 0


@run_async
async def test_a_redirect_is_followed_and_a_server_without_metrics_is_asked_once():
    request_counts = Counter()

    async def redirect(request):
        request_counts[request.path] += 1
        if request.path == "/metrics":
            raise web.HTTPNotFound
        raise web.HTTPTemporaryRedirect(model.url + request.path.removeprefix("/v1"))

    runner = web.ServerRunner(web.Server(redirect))
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener).start()
    with Scripted() as model:
        async with open_pool([f"http://127.0.0.1:{listener.getsockname()[1]}/v1"]) as pool:
            await pool.refresh()
            reply = await open_session(pool, "").chat(
                {"messages": [{"role": "user", "content": "Hello"}]}
            )
            assert "Ready." in reply.content
            assert pool.slots == load_module.DEFAULT_CONCURRENCY and request_counts["/metrics"] == 1
    await runner.cleanup()


def test_no_snapshot_rates_a_replica_out_of_all_work():
    assert compute_latency_ratios([0.00001, 0.005]) == [1, 8]
