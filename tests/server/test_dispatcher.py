"""Unit tests of the dispatcher, without sockets or a real clock."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.server.scheduler.dispatcher import Dispatcher, FinishJob, SendMessage, StartJob
from rubricd.server.scheduler.jobs import Job, QueueKey

JOB_SECONDS, RETRY_SECONDS = 100, 30


@dataclass(eq=False)
class Waiter:
    key: bytes
    queue_key: QueueKey


class DispatcherDriver:
    """Drives a dispatcher, and independently records the instructions that it returns."""

    def __init__(self):
        self.dispatcher = Dispatcher(JOB_SECONDS, RETRY_SECONDS, discovery_timeout=1)
        self.now = 0.0
        self.presences = {}
        self.pending_waiters = set()
        self.outcomes = {}
        self.starts = []  # (worker, run, key), oldest first
        self.sent_messages = []

    def connect_worker(self, name, slots=2, model="m", roles=("typed",), link=None, **offer_fields):
        draining = offer_fields.pop("draining", False)
        offers = [
            queue.Offer(role=role, slots=slots, model=queue.Model(name=model), **offer_fields)
            for role in roles
        ]
        self.presences[name] = queue.Presence(link=link or name, offers=offers, draining=draining)
        self.receive_message(name, presence=self.presences[name])

    def receive_message(self, name, **message):
        self.execute_instructions(
            self.dispatcher.handle_worker_message(
                name.encode(), queue.ToFrontend(**message), self.now
            )
        )

    def disconnect_worker(self, name):
        del self.presences[name]
        self.execute_instructions(self.dispatcher.handle_worker_loss(name.encode(), self.now))

    def submit(self, key, caller="c", background=False, role="typed"):
        waiter = Waiter(key.encode(), QueueKey(caller, background))
        self.pending_waiters.add(waiter)
        self.dispatcher.submit(Job(waiter.key, role), waiter, self.now)
        self.execute_instructions([])
        return waiter

    def cancel(self, waiter):
        self.pending_waiters.discard(waiter)
        self.execute_instructions(self.dispatcher.withdraw(waiter.key, waiter))

    def finish_job(self, name, run, model=None):
        model = model or self.dispatcher.worker_registry.models.get("typed")
        outcome = queue.Outcome(status=api.STATUS_OK, scores=[run], model=model)
        self.receive_message(name, updates=[queue.Update(run=run, outcome=outcome)])

    def advance_time(self, seconds, unresponsive=()):
        self.now += seconds
        for name in sorted(self.presences.keys() - set(unresponsive)):
            self.receive_message(name, presence=self.presences[name])
        self.execute_instructions(self.dispatcher.tick(self.now))

    def start_quarantined_jobs(self):
        for name, run, _ in self.list_running_jobs():
            quarantine = self.dispatcher.running[run].quarantine
            if quarantine and quarantine.started_at is None:
                self.receive_message(name, updates=[queue.Update(run=run, started=True)])

    def run_healthy_jobs(self, seconds, job_seconds):
        """Advances time by `seconds`, or until no waiter is pending, and finishes jobs."""
        for _ in range(seconds):
            self.start_quarantined_jobs()
            self.advance_time(1)
            for name, run, _ in self.list_running_jobs():
                if self.now - self.dispatcher.running[run].state_changed_at >= job_seconds:
                    self.finish_job(name, run)
            if not self.pending_waiters:
                break

    def list_running_jobs(self):
        return [
            (job.worker.decode(), run, job.key.decode())
            for run, job in self.dispatcher.running.items()
        ]

    def execute_instructions(self, instructions):
        for instruction in instructions + self.dispatcher.assign_jobs(self.now):
            match instruction:
                case StartJob(name, job, _):
                    worker = self.dispatcher.worker_registry.workers[name]
                    assert worker.running_counts[job.role] <= worker.slots[job.role]
                    assert not worker.presence.draining
                    assert (
                        worker.presence.offers[0].model
                        == self.dispatcher.worker_registry.models[job.role]
                    )
                    assert not self.starts or job.run > self.starts[-1][1]
                    self.starts.append((name.decode(), job.run, job.key.decode()))
                case FinishJob(job, outcome):
                    assert outcome.status != api.STATUS_UNSCORABLE
                    if outcome.status == api.STATUS_OK:  # from the job's latest run, and no other
                        runs = [run for _, run, key in self.starts if key == job.key.decode()]
                        assert outcome.scores[0] == runs[-1]
                        assert outcome.model == self.dispatcher.worker_registry.models[job.role]
                    for waiter in job.waiters:
                        self.pending_waiters.remove(
                            waiter
                        )  # raises unless it is answered exactly once
                        self.outcomes[waiter] = outcome
                case SendMessage(_, message):
                    self.sent_messages.append(message)

    def assert_invariants(self):
        dispatcher = self.dispatcher
        jobs, workers = list(dispatcher.jobs.values()), dispatcher.worker_registry.workers.values()
        assert Counter(waiter for job in jobs for waiter in job.waiters) == Counter(
            self.pending_waiters
        )
        queued = [job for job_queue in dispatcher.queues.values() for job in job_queue.jobs]
        assigned = [job for worker in workers for job in worker.jobs]
        assert Counter(queued + assigned) == Counter(jobs)
        assert Counter(assigned) == Counter(dispatcher.running.values())
        for job in jobs:
            assert job.waiters
            assert job.queue_keys == Counter(waiter.queue_key for waiter in job.waiters)
        for worker in workers:
            assert +worker.running_counts == Counter(job.role for job in worker.jobs)
            limits = [job.quarantine.max_colocated_jobs for job in worker.jobs if job.quarantine]
            assert worker.colocation_limits == Counter(limits)
            assert all(len(limits) <= limit for limit in limits)
        quarantined = [
            job for job_queue in dispatcher.queues.values() for job in job_queue.quarantined
        ]
        assert Counter(quarantined) == Counter(job for job in queued if job.quarantine)
        for job in queued:  # no slot is idle while a foreground job is queued
            if not job.quarantine and not all(queue_key.background for queue_key in job.queue_keys):
                assert all(worker.count_free_slots(job.role) <= 0 for worker in workers)


@pytest.fixture
def driver():
    driver = DispatcherDriver()
    yield driver
    driver.assert_invariants()


@pytest.mark.parametrize("seed", range(60))
def test_invariants_hold_through_random_events(seed):
    rng, driver, waiters = random.Random(seed), DispatcherDriver(), []
    roles = "typed", "generator"
    for step in range(400):
        names, running = sorted(driver.presences), driver.list_running_jobs()
        event = rng.choices(
            ["join", "die", "submit", "cancel", "finish", "stale", "start", "time"],
            [3, 2, 12, 3, 5, 2, 8, 2],
        )[0]
        if event == "join":
            name = rng.choice([*names, f"w{step}"])
            link = rng.choice([name, name, *names])  # reusing a link is a reconnection
            model, draining = rng.choice("mmmn"), rng.random() < 0.1
            driver.connect_worker(name, rng.randrange(5), model, roles, link, draining=draining)
        elif event == "die" and names:
            driver.disconnect_worker(rng.choice(names))
        elif event == "submit":
            key = rng.randrange(40)
            waiters.append(
                driver.submit(str(key), rng.randrange(3), rng.random() < 0.2, roles[key % 2])
            )
        elif event == "cancel" and waiters:
            driver.cancel(rng.choice(waiters))
        elif event == "finish" and running:
            driver.finish_job(*rng.choice(running)[:2], queue.Model(name=rng.choice("mmmn")))
        elif event == "stale" and driver.starts:
            driver.finish_job(*rng.choice(driver.starts)[:2])
        elif event == "start" and running:
            name, run, _ = rng.choice(running)
            driver.receive_message(name, updates=[queue.Update(run=run, started=True)])
        elif event == "time":
            driver.advance_time(
                rng.choice([1, 1, 7, 40]), unresponsive=rng.sample(names, len(names) // 3)
            )
        driver.assert_invariants()
    # With one healthy worker left, every pending waiter gets an outcome.
    for name in sorted(driver.presences):
        driver.disconnect_worker(name)
    driver.connect_worker("last", roles=roles)
    driver.advance_time(7)
    while driver.list_running_jobs():
        driver.finish_job(*driver.list_running_jobs()[0][:2])
        driver.assert_invariants()
    assert not driver.pending_waiters
    assert not driver.dispatcher.jobs


def test_a_job_is_reassigned_after_a_heartbeat_timeout_and_its_stale_result_is_ignored(driver):
    driver.connect_worker("frozen")
    waiter = driver.submit("a")
    driver.connect_worker("other")
    driver.advance_time(7, unresponsive=["frozen"])
    assert driver.list_running_jobs() == [("other", 2, "a")]
    driver.finish_job("frozen", 1)
    assert waiter in driver.pending_waiters
    driver.connect_worker("frozen")
    assert driver.sent_messages[-1].reset


def test_a_stale_heartbeat_from_an_old_socket_does_not_replace_the_new_socket(driver):
    driver.connect_worker("old", link="same")
    driver.presences["old"].socket = 1
    driver.receive_message("new", presence=driver.presences["old"])
    driver.submit("a")
    driver.connect_worker("old", link="same")
    assert driver.list_running_jobs() == [("new", 1, "a")]


def test_callers_are_served_round_robin_regardless_of_backlog(driver):
    for index in range(1000):
        driver.submit(f"bulk {index}", "evaluation")
    driver.connect_worker("w", slots=1)
    trainer_waiters = [driver.submit(f"step {index}", "trainer") for index in range(5)]
    for _ in range(11):
        driver.finish_job(*driver.list_running_jobs()[0][:2])
    assert all(waiter in driver.outcomes for waiter in trainer_waiters)


def test_the_deadline_starts_at_dispatch(driver):
    driver.connect_worker("w", slots=1)
    first, second = driver.submit("a"), driver.submit("b")
    driver.advance_time(JOB_SECONDS)
    assert driver.outcomes[first].status == api.STATUS_DEADLINE
    assert [1] in [message.cancel for message in driver.sent_messages]
    driver.advance_time(JOB_SECONDS - 1)
    assert second in driver.pending_waiters


def test_jobs_wait_during_an_outage_but_fail_at_once_on_misconfiguration(driver):
    driver.connect_worker("w")
    driver.advance_time(2)
    driver.connect_worker("w", slots=0, problem="down")
    waiter = driver.submit("a")
    driver.advance_time(RETRY_SECONDS - 1)
    assert waiter in driver.pending_waiters
    driver.advance_time(1)
    assert driver.outcomes[waiter].error.message == "down"
    driver.connect_worker("w", slots=0, problem="401", misconfigured=True)
    waiter = driver.submit("b")
    driver.advance_time(0.1)
    assert driver.outcomes[waiter].error.code == "backend_misconfigured"


def test_a_second_model_gets_jobs_only_after_the_first_has_drained(driver):
    driver.connect_worker("old", slots=1, model="first")
    driver.connect_worker("new", model="second")
    assert "served by first" in driver.sent_messages[-1].refusal
    driver.submit("a")
    driver.submit("b")
    driver.connect_worker("old", slots=1, model="first", draining=True)
    assert driver.list_running_jobs() == [("old", 1, "a")]
    driver.finish_job("old", 1)
    driver.advance_time(1)
    assert driver.list_running_jobs() == [("new", 2, "b")]


def test_jobs_wait_for_a_new_model_while_the_old_one_drains(driver):
    driver.connect_worker("old", model="first")
    driver.submit("a")
    driver.connect_worker("new", model="second")
    driver.connect_worker("old", model="first", draining=True)
    waiter = driver.submit("b")
    driver.run_healthy_jobs(200, job_seconds=2 * RETRY_SECONDS)
    assert driver.outcomes[waiter].status == api.STATUS_OK


def test_drains_and_crashes_before_a_start_do_not_fail_the_job(driver):
    waiter = driver.submit("a")
    for index in range(20):
        driver.connect_worker(f"w{index}")
        if index % 2:
            driver.receive_message(
                f"w{index}",
                updates=[queue.Update(run=driver.list_running_jobs()[0][1], started=True)],
            )
            driver.connect_worker(f"w{index}", draining=True)
        driver.disconnect_worker(f"w{index}")
    assert waiter in driver.pending_waiters
