"""A worker's connection to one frontend, and the jobs that came over it."""

import asyncio
import contextlib
import itertools
import math
import time
import uuid
from collections.abc import AsyncIterator, Mapping

import structlog
import zmq.asyncio

from rubricd.protos import queue_pb2 as queue
from rubricd.runtime import sockets
from rubricd.runtime.process import run_in_background
from rubricd.runtime.settings import WorkerSettings
from rubricd.workers.job_runner import JobRunner

log = structlog.get_logger()

TICK_SECONDS = 0.05
# After this long without a message from the frontend, its jobs are dropped.
FRONTEND_TIMEOUT = 15.0
# Batching delay for updates, in seconds. One message costs as much CPU as a dozen updates.
BATCH_SECONDS = 0.002
# The delay grows with the running jobs, so the last results of a training step wait least.
BATCH_SECONDS_PER_JOB = 25e-6
MAX_BATCH_SECONDS = TICK_SECONDS / 2
# Quarantined jobs start one at a time, so that a crash involves only some of them. The interval is
# STAGGER_WINDOW_SECONDS divided by their number, and at most MAX_STAGGER_SECONDS.
STAGGER_WINDOW_SECONDS = 4.0
MAX_STAGGER_SECONDS = 0.25
# Time for ZeroMQ's I/O thread to send a `started` update before the job can crash the process.
STARTED_FLUSH_SECONDS = 0.02


class QuarantineLock:
    """Admits the quarantined jobs of one frontend at a time, and staggers their starts.

    A frontend can isolate a job only if no other frontend's quarantined job shares the worker.
    """

    def __init__(self) -> None:
        self._owner: object = None
        self._job_count = 0
        self._released = asyncio.Event()
        self._start_lock = asyncio.Lock()
        self._last_start_at = -math.inf

    @contextlib.asynccontextmanager
    async def acquire(self, owner: object) -> AsyncIterator[None]:
        while self._job_count and self._owner is not owner:
            await self._released.wait()
        self._owner = owner
        self._job_count += 1
        self._released.clear()
        try:
            async with self._start_lock:
                interval = min(STAGGER_WINDOW_SECONDS / self._job_count, MAX_STAGGER_SECONDS)
                await asyncio.sleep(max(self._last_start_at + interval - time.monotonic(), 0))
                self._last_start_at = time.monotonic()
            yield
        finally:
            self._job_count -= 1
            if not self._job_count:
                self._released.set()


class FrontendConnection:
    def __init__(
        self,
        endpoint: str,
        runners: Mapping[str, JobRunner],
        quarantine_lock: QuarantineLock,
        draining: asyncio.Event,
    ) -> None:
        self._endpoint = endpoint
        self._runners = runners
        self._quarantine_lock = quarantine_lock
        self._draining = draining
        self._id = uuid.uuid4().hex
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._socket: sockets.Socket | None = None
        self._outbox = queue.ToFrontend()
        self._has_received = False
        self._silent_seconds = 0.0
        self._released = False

    @property
    def is_connected(self) -> bool:
        return self._has_received and self._silent_seconds < 3 * sockets.HEARTBEAT_SECONDS

    @property
    def is_idle(self) -> bool:
        return not self._jobs and not self._outbox.updates

    @property
    def is_drained(self) -> bool:
        return self.is_idle and (self._released or not self.is_connected)

    async def run(self, context: zmq.asyncio.Context, settings: WorkerSettings) -> None:
        """Serve the frontend until cancelled. A silent one gets a new connection."""
        for socket_index in itertools.count():
            self._socket = socket = sockets.open_dealer(context, self._endpoint, settings)
            self._has_received, self._silent_seconds = False, 0.0
            try:
                async with run_in_background(self._receive(socket)):
                    await self._send_heartbeats(socket_index)
                log.warning(
                    "no answer from the frontend; check that it is up, and the queue keys",
                    queue=self._endpoint,
                )
            finally:
                self._drop_jobs()
                self._socket = None
                socket.close(linger=1000 if self.is_connected else 0)

    async def _send_heartbeats(self, socket_index: int) -> None:
        # Counting ticks, not reading a clock, keeps a pause of our own from looking like silence.
        since_heartbeat, last_presence = 0.0, None
        while self._silent_seconds < FRONTEND_TIMEOUT:
            offers = [runner.build_offer() for runner in self._runners.values()]
            presence = queue.Presence(
                link=self._id, offers=offers, draining=self._draining.is_set(), socket=socket_index
            )
            if presence != last_presence or since_heartbeat >= sockets.HEARTBEAT_SECONDS:
                self._outbox.presence.CopyFrom(presence)
                since_heartbeat, last_presence = 0.0, presence if self._flush() else None
            tick = 4 * TICK_SECONDS if self._has_received else TICK_SECONDS
            await asyncio.sleep(tick)
            since_heartbeat += tick
            self._silent_seconds += tick

    async def _receive(self, socket: sockets.Socket) -> None:
        async for frames in sockets.receive_frames(socket):
            message = queue.ToWorker.FromString(frames[0])
            self._has_received, self._silent_seconds = True, 0.0
            if message.reset:
                log.info("joined the frontend", queue=self._endpoint)
                self._drop_jobs()
            if message.refusal:
                log.error("the frontend refuses an offer", why=message.refusal)
            self._released = self._released or message.released
            for run in message.cancel:
                if task := self._jobs.pop(run, None):
                    task.cancel()
            for job in message.assignments:
                self._jobs[job.run] = asyncio.create_task(self._run_assignment(job))

    async def _run_assignment(self, job: queue.Assignment) -> None:
        log.debug("job started", request_id=job.request_id, role=job.role)
        # A cancelled task would keep its traceback, and so the job's texts, in a reference cycle.
        with contextlib.suppress(asyncio.CancelledError):
            self._queue_update(queue.Update(run=job.run, outcome=await self._compute_outcome(job)))
            self._jobs.pop(job.run, None)

    async def _compute_outcome(self, job: queue.Assignment) -> queue.Outcome:
        async with self._quarantine_lock.acquire(self) if job.suspect else contextlib.nullcontext():
            if job.suspect:
                self._queue_update(queue.Update(run=job.run, started=True))
                self._flush()
                await asyncio.sleep(STARTED_FLUSH_SECONDS)
            return await self._runners[job.role].run_job(
                job, lambda call: self._queue_update(queue.Update(run=job.run, tool_call=call))
            )

    def _queue_update(self, update: queue.Update) -> None:
        if not self._outbox.updates:
            wait = min(len(self._jobs) * BATCH_SECONDS_PER_JOB, MAX_BATCH_SECONDS)
            asyncio.get_running_loop().call_later(max(wait, BATCH_SECONDS), self._flush)
        self._outbox.updates.append(update)

    def _flush(self) -> bool:
        """What cannot be sent is dropped: a frontend reruns the jobs of a connection that broke."""
        data, self._outbox = self._outbox.SerializeToString(), queue.ToFrontend()
        return bool(data and self._socket and sockets.send_frames(self._socket, data))

    def _drop_jobs(self) -> None:
        for task in self._jobs.values():
            task.cancel()
        self._jobs.clear()
