"""Jobs, and the fair queue that orders the jobs of one role."""

import bisect
import math
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Protocol

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue


@dataclass(frozen=True, slots=True)
class QueueKey:
    """Identifies a caller's queue. Background queues are served only when all others are empty."""

    caller: Hashable
    background: bool = False


class Waiter(Protocol):
    @property
    def queue_key(self) -> QueueKey: ...

    def on_tool_call(self, call: api.ToolCall) -> None: ...

    def on_outcome(self, outcome: queue.Outcome) -> None: ...


@dataclass(slots=True)
class Quarantine:
    """The state of a job that was on a crashed worker. `crash_policy` updates it."""

    first_crash_index: int
    crash_count: int = 1
    isolated_crash_count: int = 0
    # The most quarantined jobs, itself included, that may share its worker. At 1 it is isolated.
    max_colocated_jobs: float = math.inf
    started_at: float | None = None  # when the worker reported the start of the current run
    runtime: float = 0.0  # seconds from the start of its last run to the crash


@dataclass(eq=False, slots=True)
class Job:
    # Jobs with equal keys are identical, and run once for all of their waiters.
    key: bytes
    role: str
    request_id: str = ""
    # The parts of a serialized `Task`. The jobs of one request share the first part.
    task: tuple[bytes, ...] = ()

    # The dispatcher owns the remaining fields.
    waiters: dict[Waiter, None] = field(default_factory=dict)
    queue_keys: dict[QueueKey, int] = field(default_factory=dict)  # the waiter count per key
    state_changed_at: float = 0.0  # when it was queued or, if running, dispatched
    worker: bytes | None = None
    run: int = 0
    quarantine: Quarantine | None = None


class JobQueue:
    """Serves callers round-robin, one job each, so that no caller's backlog starves another."""

    def __init__(self) -> None:
        # Every queued job, oldest first. These dicts are ordered sets.
        self.jobs: OrderedDict[Job, None] = OrderedDict()
        # Quarantined jobs bypass the caller queues, in the order of `_get_rerun_priority`.
        self.quarantined: list[Job] = []
        self._foreground: OrderedDict[QueueKey, OrderedDict[Job, None]] = OrderedDict()
        self._background: OrderedDict[QueueKey, OrderedDict[Job, None]] = OrderedDict()

    def add(self, job: Job, front: bool = False) -> None:
        self.jobs[job] = None
        if job.quarantine:
            bisect.insort(self.quarantined, job, key=_get_rerun_priority)
        for queue_key in job.queue_keys:
            self.add_to_caller_queue(job, queue_key, front)

    def remove(self, job: Job) -> None:
        del self.jobs[job]
        if job.quarantine:
            self.quarantined.remove(job)
        for queue_key in job.queue_keys:
            self.remove_from_caller_queue(job, queue_key)

    def add_to_caller_queue(self, job: Job, queue_key: QueueKey, front: bool = False) -> None:
        """A job is in the queue of each of its waiters, and starts from whichever is first."""
        if not job.quarantine:
            jobs = self._get_caller_queues(queue_key).setdefault(queue_key, OrderedDict())
            jobs[job] = None
            jobs.move_to_end(job, last=not front)

    def remove_from_caller_queue(self, job: Job, queue_key: QueueKey) -> None:
        if not job.quarantine:
            caller_queues = self._get_caller_queues(queue_key)
            del caller_queues[queue_key][job]
            if not caller_queues[queue_key]:
                del caller_queues[queue_key]

    def select_next_job(self, include_background: bool) -> Job | None:
        """Returns the next job and advances the round-robin. The caller must `remove` the job."""
        caller_queues = self._foreground or (self._background if include_background else None)
        if not caller_queues:
            return None
        queue_key = next(iter(caller_queues))
        caller_queues.move_to_end(queue_key)
        return next(iter(caller_queues[queue_key]))

    def _get_caller_queues(
        self, queue_key: QueueKey
    ) -> OrderedDict[QueueKey, OrderedDict[Job, None]]:
        return self._background if queue_key.background else self._foreground


def _get_rerun_priority(job: Job) -> tuple[float, float]:
    """Orders by least restriction, and then by shortest runtime before the crash."""
    assert job.quarantine
    return -job.quarantine.max_colocated_jobs, job.quarantine.runtime
