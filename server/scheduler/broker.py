"""Performs ZeroMQ I/O and timing for `Dispatcher`."""

import asyncio
import copy
import random
import time

import structlog
from google.protobuf.message import DecodeError

from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.items import GENERATOR
from rubricd.runtime import metrics, sockets
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.scheduler.dispatcher import (
    HEARTBEAT_TIMEOUT,
    Dispatcher,
    FinishJob,
    ForwardToolCall,
    Instruction,
    SendMessage,
    StartJob,
    WorkerCrashed,
)
from rubricd.server.scheduler.jobs import Job, Waiter

log = structlog.get_logger()

TICK_SECONDS = 0.2
MAX_JOBS_PER_MESSAGE = 64
# Workers resolve frontend addresses every 2 s, and cluster DNS adds a few seconds of delay.
WORKER_DISCOVERY_TIMEOUT = 10.0


class Broker:
    def __init__(self, socket: sockets.Socket, settings: FrontendSettings) -> None:
        # With only its private queue, all workers of a frontend have the same roles.
        has_uniform_workers = len(settings.queue) == 1
        self.dispatcher = Dispatcher(
            settings.job_timeout,
            settings.retry_seconds,
            discovery_timeout=0 if has_uniform_workers else WORKER_DISCOVERY_TIMEOUT,
            first_run=random.getrandbits(62),
        )
        self.first_worker_connected = asyncio.Event()
        self._socket = socket
        self._outboxes: dict[bytes, queue.ToWorker] = {}
        self._is_flush_scheduled = False
        # The dispatcher's clock. It excludes suspensions of this process, which delay heartbeats.
        self._elapsed_seconds = 0.0
        self._last_tick_at = time.monotonic()
        self._last_tick_seconds = 0.0

    def submit(self, job: Job, waiter: Waiter) -> None:
        self.dispatcher.submit(job, waiter, self._read_clock())
        self._execute_instructions([])

    def withdraw(self, key: bytes, waiter: Waiter) -> None:
        self._execute_instructions(self.dispatcher.withdraw(key, waiter))

    async def receive_messages(self) -> None:
        async for identity, *frames in sockets.receive_frames(self._socket):
            try:
                message = queue.ToFrontend.FromString(frames[0])
            except DecodeError:
                log.warning("dropped a queue message: cannot deserialize ToFrontend")
                continue
            self._execute_instructions(
                self.dispatcher.handle_worker_message(identity, message, self._read_clock())
            )
            self.first_worker_connected.set()

    async def run_timer(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._last_tick_seconds = time.monotonic() - self._last_tick_at
            self._elapsed_seconds, self._last_tick_at = self._read_clock(), time.monotonic()
            self._execute_instructions(self.dispatcher.tick(self._elapsed_seconds))
            for worker in self.dispatcher.worker_registry.workers:
                self._get_outbox(
                    worker
                )  # a failed send detects a crash before the heartbeat timeout
            self._update_gauges()

    def _read_clock(self) -> float:
        return self._elapsed_seconds + min(time.monotonic() - self._last_tick_at, 5 * TICK_SECONDS)

    def _execute_instructions(self, instructions: list[Instruction]) -> None:
        """Executes `instructions`. Messages are batched until the next event loop iteration."""
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            asyncio.get_running_loop().call_soon(self._flush)
        for instruction in instructions:
            match instruction:
                case FinishJob(job, outcome):
                    for waiter in job.waiters:
                        waiter.on_outcome(outcome)
                        if len(job.waiters) > 1 and job.role != GENERATOR:  # report usage only once
                            outcome = copy.copy(outcome)
                            outcome.ClearField("usage")
                case ForwardToolCall(job, call):
                    for waiter in job.waiters:
                        waiter.on_tool_call(call)
                case SendMessage(worker, message):
                    self._get_outbox(worker).MergeFrom(message)
                case StartJob(worker, job, wait_seconds):
                    self._add_assignment(worker, job)
                    metrics.QUEUE_WAIT.labels(job.role).observe(wait_seconds)
                case WorkerCrashed(job_count):
                    metrics.WORKER_DEATHS.inc()
                    log.warning("lost a worker", jobs_to_rerun=job_count)

    def _get_outbox(self, worker: bytes) -> queue.ToWorker:
        if worker not in self._outboxes:
            self._outboxes[worker] = queue.ToWorker()
        return self._outboxes[worker]

    def _add_assignment(self, worker: bytes, job: Job) -> None:
        outbox = self._get_outbox(worker)
        if len(outbox.assignments) == MAX_JOBS_PER_MESSAGE:
            # If this send fails, so does the one in `_flush`, which handles the failure.
            sockets.send_frames(self._socket, worker, outbox.SerializeToString())
            outbox = self._outboxes[worker] = queue.ToWorker()
        outbox.assignments.add(
            run=job.run,
            role=job.role,
            request_id=job.request_id,
            suspect=job.quarantine is not None,
            task=b"".join(job.task),
        )

    def _flush(self) -> None:
        self._execute_instructions(self.dispatcher.assign_jobs(self._read_clock()))
        self._is_flush_scheduled = False
        outboxes, self._outboxes = self._outboxes, {}
        for worker, message in outboxes.items():
            if not self._socket.closed and not sockets.send_frames(
                self._socket, worker, message.SerializeToString()
            ):
                # Workers disconnect from a suspended frontend, but their messages stay buffered.
                is_crash = not message.reset and not self._was_suspended()
                self._execute_instructions(
                    self.dispatcher.handle_worker_loss(worker, self._read_clock(), is_crash)
                )

    def _was_suspended(self) -> bool:
        return (
            max(self._last_tick_seconds, time.monotonic() - self._last_tick_at) > HEARTBEAT_TIMEOUT
        )

    def _update_gauges(self) -> None:
        worker_registry = self.dispatcher.worker_registry
        metrics.WORKERS.set(len(worker_registry.workers))
        for role in worker_registry.roles:
            metrics.QUEUED.labels(role).set(len(self.dispatcher.queues[role].jobs))
            metrics.RUNNING.labels(role).set(
                sum(worker.running_counts[role] for worker in worker_registry.workers.values())
            )
            metrics.SLOTS.labels(role).set(worker_registry.count_slots(role))
