"""Assigns jobs to workers. A state machine from events to instructions, without I/O or a clock.

Every job has waiters, and is either queued or running on exactly one worker under a unique run id.
It ends with one `FinishJob`, or with none if its last waiter withdraws. Updates for a superseded
run are ignored.
"""

import itertools
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import DeadlineError, StatusError
from rubricd.server.scheduler.crash_policy import CrashPolicy, get_eligible_workers
from rubricd.server.scheduler.jobs import Job, JobQueue, Waiter
from rubricd.server.scheduler.worker_registry import WorkerRegistry, WorkerState

HEARTBEAT_TIMEOUT = 6.0


class StartJob(NamedTuple):
    worker: bytes
    job: Job
    wait_seconds: float


class SendMessage(NamedTuple):
    worker: bytes
    message: queue.ToWorker


class ForwardToolCall(NamedTuple):
    job: Job
    call: api.ToolCall


class FinishJob(NamedTuple):
    job: Job
    outcome: queue.Outcome


class WorkerCrashed(NamedTuple):
    job_count: int


Instruction = StartJob | SendMessage | ForwardToolCall | FinishJob | WorkerCrashed


class Dispatcher:
    def __init__(
        self, job_timeout: float, retry_seconds: float, discovery_timeout: float, first_run: int = 1
    ) -> None:
        """`discovery_timeout` is the time after the first worker connects for others to connect."""
        self.worker_registry = WorkerRegistry(has_uniform_workers=not discovery_timeout)
        self.jobs: dict[bytes, Job] = {}
        self.queues: defaultdict[str, JobQueue] = defaultdict(JobQueue)
        self.running: OrderedDict[int, Job] = OrderedDict()  # by run, oldest first
        self._job_timeout = job_timeout
        self._retry_seconds = retry_seconds
        self._discovery_timeout = discovery_timeout
        self._run_ids = itertools.count(first_run)
        self._last_served_at: dict[str, float] = {}
        self._first_connected_at: float | None = None
        self._crash_policy = CrashPolicy()
        # Resends that `assign_jobs` fails, so that no waiter is called back inside `submit`.
        self._rejected_jobs: dict[Job, StatusError] = {}

    # Events from callers.

    def submit(self, job: Job, waiter: Waiter, now: float) -> None:
        """Queues `job`, or adds `waiter` to the existing job with the same key."""
        active_job = self.jobs.setdefault(job.key, job)
        if active_job is job:
            job.state_changed_at = now
            if failure := self._crash_policy.admit_job(job, now):
                self._rejected_jobs[job] = failure
            self.queues[job.role].add(job)
        active_job.waiters[waiter] = None
        active_job.queue_keys[waiter.queue_key] = active_job.queue_keys.get(waiter.queue_key, 0) + 1
        if active_job.worker is None and active_job.queue_keys[waiter.queue_key] == 1:
            self.queues[active_job.role].add_to_caller_queue(active_job, waiter.queue_key)

    def withdraw(self, key: bytes, waiter: Waiter) -> list[Instruction]:
        job = self.jobs.get(key)
        if not job or waiter not in job.waiters:
            return []
        del job.waiters[waiter]
        if not job.waiters:
            return self._remove_job(job)
        job.queue_keys[waiter.queue_key] -= 1
        if not job.queue_keys[waiter.queue_key]:
            del job.queue_keys[waiter.queue_key]
            if job.worker is None:
                self.queues[job.role].remove_from_caller_queue(job, waiter.queue_key)
        return []

    # Events from workers.

    def handle_worker_message(
        self, identity: bytes, message: queue.ToFrontend, now: float
    ) -> list[Instruction]:
        instructions: list[Instruction] = []
        if message.HasField("presence"):
            instructions += self._handle_presence(identity, message.presence, now)
        if worker := self.worker_registry.workers.get(identity):
            worker.last_seen_at = now
        for update in message.updates:
            job = self.running.get(update.run)
            if not job or job.worker != identity:
                continue
            match update.WhichOneof("update"):
                case "started" if job.quarantine:
                    job.quarantine.started_at = now
                case "tool_call":
                    instructions.append(ForwardToolCall(job, update.tool_call))
                case "outcome" if self._is_from_other_model(job, update.outcome):
                    self._unassign_job(job)
                    self._requeue_job(job, now)
                case "outcome":
                    self._unassign_job(job)
                    del self.jobs[job.key]
                    self._crash_policy.record_completion(job)
                    instructions.append(FinishJob(job, update.outcome))
        return instructions

    def handle_worker_loss(
        self, identity: bytes, now: float, is_crash: bool = True
    ) -> list[Instruction]:
        if not (worker := self.worker_registry.workers.get(identity)):
            return []
        return self._remove_worker(worker, now, is_crash and not worker.presence.draining)

    # Timer events.

    def tick(self, now: float) -> list[Instruction]:
        instructions: list[Instruction] = []
        for worker in list(self.worker_registry.workers.values()):
            if now - worker.last_seen_at > HEARTBEAT_TIMEOUT:
                instructions += self.handle_worker_loss(worker.identity, now)
        while self.running:
            job = next(iter(self.running.values()))
            if now - job.state_changed_at < self._job_timeout:
                break
            timeout_error = DeadlineError(
                "job_timeout", f"job exceeded job_timeout={self._job_timeout:g} s"
            )
            instructions += self._fail_job(job, timeout_error)
        for role, job_queue in list(self.queues.items()):
            instructions += self._fail_unserved_jobs(role, now)
            if not job_queue.jobs and role not in self.worker_registry.roles:
                del self.queues[role]
        return instructions

    def assign_jobs(self, now: float) -> list[Instruction]:
        """Assigns queued jobs to free slots. Call it after each batch of other events."""
        instructions: list[Instruction] = []
        for rejected_job, failure in list(self._rejected_jobs.items()):
            instructions += self._fail_job(rejected_job, failure)
        for role, job_queue in self.queues.items():
            workers = self.worker_registry.list_serving_workers(role) if job_queue.jobs else []
            while job_queue.quarantined:
                eligible_workers = get_eligible_workers(job_queue.quarantined[0], workers)
                if not (worker := _select_least_loaded_worker(eligible_workers, role)):
                    break
                instructions.append(self._start_job(job_queue.quarantined[0], worker, now))
            while job_queue.jobs and (worker := _select_least_loaded_worker(workers, role)):
                # Background jobs leave half of the slots free for foreground requests.
                job = job_queue.select_next_job(
                    include_background=2 * worker.running_counts[role] < worker.slots[role]
                )
                if not job:
                    break
                instructions.append(self._start_job(job, worker, now))
        return instructions

    def _handle_presence(
        self, identity: bytes, presence: queue.Presence, now: float
    ) -> list[Instruction]:
        instructions: list[Instruction] = []
        reply = queue.ToWorker(released=presence.draining)
        worker = self.worker_registry.workers.get(identity)
        if not worker:
            for previous_worker in list(self.worker_registry.workers.values()):
                if previous_worker.presence.link == presence.link:  # it reconnected
                    if previous_worker.presence.socket > presence.socket:
                        return []
                    instructions += self._remove_worker(previous_worker, now, is_crash=False)
            worker = self.worker_registry.workers[identity] = WorkerState(
                identity, presence, now, now
            )
            if self._first_connected_at is None:
                self._first_connected_at = now
            reply.reset = True
        worker.presence = presence
        self.worker_registry.update_slots()
        if worker.refusal != worker.last_sent_refusal:
            reply.refusal = worker.last_sent_refusal = worker.refusal
        return [*instructions, SendMessage(identity, reply)]

    def _start_job(self, job: Job, worker: WorkerState, now: float) -> StartJob:
        self.queues[job.role].remove(job)
        wait_seconds, job.state_changed_at = now - job.state_changed_at, now
        job.worker, job.run = worker.identity, next(self._run_ids)
        self.running[job.run] = job
        worker.jobs[job] = None
        worker.running_counts[job.role] += 1
        if job.quarantine:
            job.quarantine.started_at = None
            worker.colocation_limits[job.quarantine.max_colocated_jobs] += 1
        return StartJob(worker.identity, job, wait_seconds)

    def _unassign_job(self, job: Job) -> None:
        assert job.worker is not None
        worker = self.worker_registry.workers[job.worker]
        del self.running[job.run], worker.jobs[job]
        if job.quarantine:
            worker.colocation_limits -= Counter([job.quarantine.max_colocated_jobs])
        worker.running_counts[job.role] -= 1
        job.worker = None

    def _requeue_job(self, job: Job, now: float) -> None:
        job.state_changed_at = now
        self.queues[job.role].add(job, front=True)

    def _is_from_other_model(self, job: Job, outcome: queue.Outcome) -> bool:
        """Detects a worker whose inference servers changed their model while `job` was running."""
        return (
            outcome.status == api.STATUS_OK
            and outcome.model != self.worker_registry.models[job.role]
        )

    def _remove_job(self, job: Job) -> list[Instruction]:
        del self.jobs[job.key]
        self._rejected_jobs.pop(job, None)
        if job.worker is None:
            self.queues[job.role].remove(job)
            return []
        cancellation = SendMessage(job.worker, queue.ToWorker(cancel=[job.run]))
        self._unassign_job(job)
        return [cancellation]

    def _fail_job(self, job: Job, failure: StatusError) -> list[Instruction]:
        outcome = queue.Outcome(status=failure.status, error=failure.error)
        return [*self._remove_job(job), FinishJob(job, outcome)]

    def _remove_worker(self, worker: WorkerState, now: float, is_crash: bool) -> list[Instruction]:
        jobs = list(worker.jobs)
        for job in jobs:
            self._unassign_job(job)
        del self.worker_registry.workers[worker.identity]
        self.worker_registry.update_slots()
        if is_crash:
            self._crash_policy.record_crash(jobs, now)
        for job in reversed(jobs):
            self._requeue_job(job, now)
        if not is_crash:
            return []
        instructions: list[Instruction] = [WorkerCrashed(len(jobs))]
        for job_queue in self.queues.values():
            for job in list(job_queue.quarantined):
                if failure := self._crash_policy.check_job(job, now):
                    instructions += self._fail_job(job, failure)
        return instructions

    def _fail_unserved_jobs(self, role: str, now: float) -> list[Instruction]:
        """Fails jobs whose `role` has had no slots for too long. A busy role has no time limit."""
        if self.worker_registry.count_slots(role) or self.worker_registry.is_changing_model(role):
            self._last_served_at[role] = now
            return []
        is_discovered = (
            self._first_connected_at is not None
            and now - self._first_connected_at >= self._discovery_timeout
        )
        no_worker_timeout = (
            0
            if is_discovered and self.worker_registry.is_role_misconfigured(role)
            else self._retry_seconds
        )
        failure = self.worker_registry.get_unavailable_reason(role)
        instructions: list[Instruction] = []
        for job in list(self.queues[role].jobs):
            if (
                now - max(job.state_changed_at, self._last_served_at.get(role, 0))
                < no_worker_timeout
            ):
                break
            instructions += self._fail_job(job, failure)
        return instructions


def _select_least_loaded_worker(workers: list[WorkerState], role: str) -> WorkerState | None:
    least_loaded = max(workers, key=lambda worker: worker.count_free_slots(role), default=None)
    return least_loaded if least_loaded and least_loaded.count_free_slots(role) > 0 else None
