"""The crash policy in the dispatcher, with simulated workers and time. `-s` shows the figures."""

import itertools
import math
import random
from collections import Counter

import pytest

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.server.scheduler.crash_policy import CRASH_LOOP_THRESHOLD
from rubricd.workers.frontend_connection import MAX_STAGGER_SECONDS, STAGGER_WINDOW_SECONDS
from tests.server.test_dispatcher import DispatcherDriver

STEP_SECONDS = 0.125
RESTART_SECONDS = 2.0


class Simulation(DispatcherDriver):
    """Workers that stagger quarantined jobs, and restart RESTART_SECONDS after a crash."""

    def __init__(self, worker_count=1, slots=256, job_seconds=3):
        super().__init__()
        self.job_seconds = job_seconds
        self.crash_after = {}  # by job key: seconds from its start to the crash that it causes
        self.crash_count = 0
        self._slots = slots
        self._names = (f"worker {index}" for index in itertools.count())
        self._restart_times = []
        self._start_times = {}  # by run
        self._next_start_times = Counter()  # by worker
        for _ in range(worker_count):
            self.connect_worker(next(self._names), slots)

    def crash_worker(self, name):
        self.disconnect_worker(name)
        self.crash_count += 1
        self._restart_times.append(self.now + RESTART_SECONDS)

    def step(self):
        self.advance_time(STEP_SECONDS)
        while self._restart_times and self._restart_times[0] <= self.now:
            self._restart_times.pop(0)
            self.connect_worker(next(self._names), self._slots)
        for name, run, key in self.list_running_jobs():
            if run in self.dispatcher.running and self._start_run(name, run):
                runtime = self.now - self._start_times[run]
                if runtime >= self.crash_after.get(key, math.inf):
                    self.crash_worker(name)
                elif runtime >= self.job_seconds:
                    self.finish_job(name, run)

    def run_until_answered(self, timeout):
        deadline = self.now + timeout
        while self.pending_waiters:
            assert self.now < deadline
            self.step()
        self.assert_invariants()

    def get_error_codes(self, waiters):
        codes = {waiter.key.decode(): self.outcomes[waiter].error.code for waiter in waiters}
        return {key: code for key, code in codes.items() if code}

    def _start_run(self, name, run):
        """Returns whether the run has started, now or earlier."""
        if run not in self._start_times and self.dispatcher.running[run].quarantine:
            start_time = max(self._next_start_times[name], self.now - STEP_SECONDS)
            if start_time >= self.now:
                return False
            job_count = self.dispatcher.worker_registry.workers[
                name.encode()
            ].colocation_limits.total()
            interval = min(STAGGER_WINDOW_SECONDS / job_count, MAX_STAGGER_SECONDS)
            self._next_start_times[name] = start_time + interval
            self.receive_message(name, updates=[queue.Update(run=run, started=True)])
        self._start_times.setdefault(run, self.now)
        return True


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("worker_count", "slots"), [(1, 256), (3, 256), (1, 8)])
@pytest.mark.parametrize(("crash_after", "timeout"), [(0, 60), (3, 60), (1.5, 150)])
def test_three_crashing_jobs_fail_and_29_healthy_jobs_finish(
    seed, worker_count, slots, crash_after, timeout
):
    """All times are simulated, so `timeout` does not depend on the machine."""
    simulation = Simulation(worker_count, slots)
    keys = [str(index) for index in range(32)]
    simulation.crash_after = dict.fromkeys(random.Random(seed).sample(keys, 3), crash_after)
    waiters = [simulation.submit(key) for key in keys]
    simulation.run_until_answered(timeout if slots >= len(keys) else 2 * timeout)
    expected = dict.fromkeys(simulation.crash_after, "kills_workers")
    assert simulation.get_error_codes(waiters) == expected
    statuses = Counter(outcome.status for outcome in simulation.outcomes.values())
    assert statuses == {api.STATUS_OK: 29, api.STATUS_UNAVAILABLE: 3}


@pytest.mark.parametrize("crash_after", [0, 1.5, 3])
def test_one_crashing_job_among_500_fails_alone(crash_after):
    simulation = Simulation(slots=512)
    simulation.crash_after = {"250": crash_after}
    waiters = [simulation.submit(str(index)) for index in range(500)]
    simulation.run_until_answered(300)
    assert simulation.get_error_codes(waiters) == {"250": "kills_workers"}
    assert simulation.crash_count <= 12


@pytest.mark.parametrize("crash_after", [0, 3])
def test_ten_minutes_of_resends_cause_few_crashes_and_fail_no_other_job(crash_after):
    simulation = Simulation()
    simulation.crash_after = dict.fromkeys("abc", crash_after)
    crashing = {key: simulation.submit(key) for key in "abc"}
    healthy = []
    for second in range(600):
        healthy.append(simulation.submit(f"healthy {second}"))
        for key, waiter in crashing.items():
            if waiter in simulation.outcomes:
                assert simulation.outcomes[waiter].error.code == "kills_workers"
                crashing[key] = simulation.submit(key)
        while simulation.now < second + 1:
            simulation.step()
        if second == 120:
            initial_crash_count = simulation.crash_count
    simulation.run_until_answered(60)
    print(f"{simulation.crash_count} crashes")
    assert simulation.get_error_codes(healthy) == {}
    assert simulation.crash_count <= 21
    assert simulation.crash_count - initial_crash_count <= 6


def test_a_resend_is_refused_during_the_backoff_and_runs_after_it():
    simulation = Simulation()
    simulation.crash_after = {"a": 0}
    simulation.submit("a")
    simulation.run_until_answered(60)
    simulation.crash_after = {}
    refused = simulation.submit("a")
    assert simulation.outcomes[refused].error.code == "kills_workers"
    while simulation.now < 70:
        simulation.step()
    waiter = simulation.submit("a")
    simulation.run_until_answered(60)
    assert simulation.outcomes[waiter].status == api.STATUS_OK
    simulation.submit("a")
    assert [job.quarantine for job in simulation.dispatcher.running.values()] == [None]


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_healthy_jobs_nearly_always_finish_under_random_kills(worker_count, seed):
    """32 jobs of 3 s arrive every 10 s, and a worker is killed every 15 s on average."""
    rng, simulation, waiters = random.Random(seed), Simulation(worker_count), []
    for batch_index in range(100):
        waiters += [simulation.submit(f"{batch_index} {index}") for index in range(32)]
        while simulation.now < 10 * (batch_index + 1):
            simulation.step()
            if simulation.presences and rng.random() < STEP_SECONDS / 15:
                simulation.crash_worker(rng.choice(sorted(simulation.presences)))
    simulation.run_until_answered(120)
    failure_count = len(simulation.get_error_codes(waiters))
    print(f"{failure_count} of {len(waiters)} jobs failed in {simulation.crash_count} kills")
    assert simulation.crash_count > 40
    assert failure_count <= len(waiters) * 0.002


@pytest.mark.parametrize("worker_count", [1, 3])
def test_a_crash_loop_fails_its_jobs_while_new_jobs_keep_arriving(worker_count):
    """Every worker lives for 20 s, and no job finishes."""
    simulation = Simulation(worker_count, job_seconds=90)
    waiters = [simulation.submit(str(index)) for index in range(100)]
    for index in range(CRASH_LOOP_THRESHOLD + 1):
        simulation.submit(f"new {index}")
        while simulation.now < 20 * (index + 1):
            simulation.step()
        for name in sorted(simulation.presences):
            simulation.crash_worker(name)
    assert {simulation.outcomes[waiter].status for waiter in waiters} == {api.STATUS_UNAVAILABLE}
    assert "workers_dying" in simulation.get_error_codes(waiters).values()
    simulation.assert_invariants()


def test_a_worker_that_crashes_by_itself_fails_no_job():
    driver = DispatcherDriver()
    driver.connect_worker("stable", slots=2)
    waiters = [driver.submit(str(index)) for index in range(6)]
    for index in range(30):
        driver.connect_worker(f"crashing {index}", slots=4)
        driver.start_quarantined_jobs()
        driver.advance_time(2)
        driver.disconnect_worker(f"crashing {index}")
    driver.run_healthy_jobs(100, job_seconds=1)
    assert {driver.outcomes[waiter].status for waiter in waiters} == {api.STATUS_OK}


def test_one_outage_of_many_workers_fails_no_job():
    simulation = Simulation(worker_count=2 * CRASH_LOOP_THRESHOLD)
    waiters = [simulation.submit(str(index)) for index in range(100)]
    for name in sorted(simulation.presences):
        simulation.crash_worker(name)
    simulation.run_until_answered(60)
    assert simulation.get_error_codes(waiters) == {}
