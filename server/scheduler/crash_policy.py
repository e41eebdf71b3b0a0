"""Quarantine for the jobs of a crashed worker. A crash makes a job `unavailable`, never scored.

A quarantined job is rerun ahead of new work. Each further crash halves the number of quarantined
jobs that may share its worker, until it is isolated. A job that crashes in isolation fails.
"""

import dataclasses
import math
from collections.abc import Sequence

import cachetools

from rubricd.rubrics.errors import StatusError, UnavailableError
from rubricd.server.scheduler.jobs import Job, Quarantine
from rubricd.server.scheduler.worker_registry import WorkerState

# An isolated job fails at this many crashes in total, if the worker was running nothing else.
MIN_CRASH_COUNT = 3
# New jobs can share its worker and cause the crash. It then fails at this many in isolation.
MAX_ISOLATED_CRASH_COUNT = 3
# A job that is still in quarantine after this many crashes, with or without it, fails.
CRASH_LOOP_THRESHOLD = 20
# Crashes within this many seconds count once towards CRASH_LOOP_THRESHOLD: a node has many workers.
CRASH_DEBOUNCE_SECONDS = 1.0
# How long a resend of a failed job is rejected. Each further failure quadruples it.
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 60.0, 3600.0
MAX_FAILED_JOB_COUNT = 16384


@dataclasses.dataclass(frozen=True, slots=True)
class _FailedJob:
    failure: StatusError
    quarantine: Quarantine | None  # set if the job failed in isolation
    backoff_seconds: float
    retry_at: float


class CrashPolicy:
    def __init__(self) -> None:
        self._failed_jobs = cachetools.LRUCache[bytes, _FailedJob](MAX_FAILED_JOB_COUNT)
        self._crash_index = 0
        self._last_crash_at = -math.inf

    def admit_job(self, job: Job, now: float) -> StatusError | None:
        """Returns the cached failure of a job that is resent during its back-off."""
        if not (failed_job := self._failed_jobs.get(job.key)):
            return None
        if now < failed_job.retry_at:
            return failed_job.failure
        if failed_job.quarantine:
            # Isolated, and one crash short of failing again.
            job.quarantine = dataclasses.replace(
                failed_job.quarantine,
                first_crash_index=self._crash_index,
                isolated_crash_count=MAX_ISOLATED_CRASH_COUNT - 1,
            )
        return None

    def record_completion(self, job: Job) -> None:
        self._failed_jobs.pop(job.key, None)

    def record_crash(self, jobs: Sequence[Job], now: float) -> None:
        """Quarantines `jobs`, which were on the crashed worker, or restricts them further."""
        quarantines = [job.quarantine for job in jobs if job.quarantine]
        if quarantines and now - self._last_crash_at >= CRASH_DEBOUNCE_SECONDS:
            self._crash_index += 1
            self._last_crash_at = now
        started_quarantines = [state for state in quarantines if state.started_at is not None]
        for state in started_quarantines:
            assert state.started_at is not None
            state.crash_count += 1
            state.runtime = now - state.started_at
            if state.max_colocated_jobs == 1:
                is_only_job = len(jobs) == 1 and state.crash_count >= MIN_CRASH_COUNT
                state.isolated_crash_count += MAX_ISOLATED_CRASH_COUNT if is_only_job else 1
            state.max_colocated_jobs = min(
                state.max_colocated_jobs, math.ceil(len(started_quarantines) / 2)
            )
        # A worker staggers its quarantined jobs, and most of a job's code runs when it starts and
        # when its reply arrives. The newest and the oldest are therefore isolated without halving.
        started_quarantines.sort(key=lambda state: state.runtime)
        for state in started_quarantines[:1] + started_quarantines[-1:]:
            state.max_colocated_jobs = 1
        for job in jobs:
            job.quarantine = job.quarantine or Quarantine(self._crash_index)

    def check_job(self, job: Job, now: float) -> StatusError | None:
        """Returns the failure, if any, of a quarantined job after a crash, and caches it."""
        state = job.quarantine
        assert state
        if state.isolated_crash_count >= MAX_ISOLATED_CRASH_COUNT:
            problem = f"job was running during {state.crash_count} consecutive worker crashes"
            failure = UnavailableError("kills_workers", f"{problem}; see the workers' logs")
        elif self._crash_index - state.first_crash_index >= CRASH_LOOP_THRESHOLD:
            problem = f"job did not finish within {CRASH_LOOP_THRESHOLD} worker crashes"
            failure = UnavailableError(
                "workers_dying", f"{problem}; see their logs and memory limits"
            )
            state = None
        else:
            return None
        previous = self._failed_jobs.get(job.key)
        backoff_seconds = 4 * previous.backoff_seconds if previous else MIN_BACKOFF_SECONDS
        backoff_seconds = min(backoff_seconds, MAX_BACKOFF_SECONDS)
        self._failed_jobs[job.key] = _FailedJob(
            failure, state, backoff_seconds, retry_at=now + backoff_seconds
        )
        return failure


def get_eligible_workers(job: Job, workers: list[WorkerState]) -> list[WorkerState]:
    """Returns those of `workers`, longest-connected first, that may start a quarantined job."""
    assert job.quarantine
    limit = job.quarantine.max_colocated_jobs
    # A worker that crashes for its own reasons is never the longest-connected for long.
    candidates = workers if limit == math.inf else workers[:1]
    return [
        worker
        for worker in candidates
        if worker.colocation_limits.total() < min([limit, *worker.colocation_limits])
    ]
