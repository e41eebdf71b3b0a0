"""The worker's routing on the virtual cluster, whose waits do not depend on the machine."""

import pytest

from benchmarks import routing
from benchmarks.virtual_cluster import Scenario
from benchmarks.workloads import GRPO, ONEPO

WORKLOAD = GRPO.resize(0.25)


@pytest.fixture(autouse=True)
def shorten_step_gap(monkeypatch):
    monkeypatch.setattr(routing, "STEP_GAP_SECONDS", 5)


def simulate_wait(scenario, pool_class=routing.SpeedModelPool):
    [wait] = routing.simulate_run(pool_class, scenario, WORKLOAD, seed=0, step_count=1)
    return wait


def test_the_first_step_avoids_a_replica_whose_gpu_is_shared():
    shared = Scenario(neighbor_idle_seconds=0)
    assert simulate_wait(shared) < 1.1 * simulate_wait(Scenario())
    assert simulate_wait(shared, routing.QueueDepthPool) > 1.2 * simulate_wait(shared)


@pytest.mark.parametrize("timing_acceptance_rate", [0, 1])
def test_speculative_replicas_stay_level_whatever_a_timing_call_accepts(timing_acceptance_rate):
    scenario = Scenario(draft_tokens=(3, 3, 3, 3), timing_acceptance_rate=timing_acceptance_rate)
    level_wait = simulate_wait(scenario, routing.QueueDepthPool)  # it has no reply to go by yet
    assert simulate_wait(scenario) == pytest.approx(level_wait, rel=0.05)


def test_speculation_attracts_no_calls_that_are_mostly_prefill(monkeypatch):
    monkeypatch.setattr(routing, "STEP_GAP_SECONDS", 15)  # each idle replica is timed again
    mixed_waits, level_waits = (
        routing.simulate_run(routing.SpeedModelPool, scenario, ONEPO.resize(0.5), 0, step_count=2)
        for scenario in (Scenario(draft_tokens=(3, 3, 0, 0)), Scenario())
    )
    assert mixed_waits[1] < 1.1 * level_waits[1]
