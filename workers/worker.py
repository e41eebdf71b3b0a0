"""A worker process: its job runners, and a connection to every frontend that its queues lead to."""

import asyncio
import contextlib
from collections.abc import Mapping

import structlog
import zmq.asyncio

from rubricd.runtime import process, sockets
from rubricd.runtime.addresses import resolve_addresses
from rubricd.runtime.settings import WorkerSettings
from rubricd.workers.backends import open_job_runners
from rubricd.workers.frontend_connection import FrontendConnection, QuarantineLock
from rubricd.workers.job_runner import JobRunner

log = structlog.get_logger()

RESOLVE_SECONDS = 2.0


class Worker:
    def __init__(
        self, runners: Mapping[str, JobRunner], settings: WorkerSettings, draining: asyncio.Event
    ) -> None:
        self.connections: dict[str, FrontendConnection] = {}
        self._runners = runners
        self._settings = settings
        self._draining = draining
        self._quarantine_lock = QuarantineLock()
        self._has_been_ready = False

    def is_ready(self) -> bool:
        """Whether it has reached a frontend and all of its models, and is not draining.

        A rollout waits for this, so a bad setting cannot replace workers that work. A later outage
        does not undo it: that would hit every worker at once, and say nothing about this one.
        """
        self._has_been_ready = self._has_been_ready or (
            any(connection.is_connected for connection in self.connections.values())
            and all(runner.pool.slots for runner in self._runners.values())
        )
        return self._has_been_ready and not self._draining.is_set()

    async def track_frontends(self, context: zmq.asyncio.Context) -> None:
        """ZeroMQ uses only a name's first address, so each address gets its own connection."""
        addresses: dict[str, list[str]] = {endpoint: [] for endpoint in self._settings.queue}
        tasks: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                for endpoint in addresses:
                    try:
                        addresses[endpoint] = await resolve_addresses(endpoint)
                    except OSError as error:
                        log.warning("cannot resolve the queue", queue=endpoint, why=str(error))
                current_addresses = {
                    address for resolved in addresses.values() for address in resolved
                }
                for address in current_addresses - self.connections.keys():
                    connection = FrontendConnection(
                        address, self._runners, self._quarantine_lock, self._draining
                    )
                    self.connections[address] = connection
                    tasks[address] = group.create_task(connection.run(context, self._settings))
                # A frontend leaves DNS before it has drained, so its connection stays until idle.
                for address in self.connections.keys() - current_addresses:
                    if (
                        self.connections[address].is_idle
                        and not self.connections[address].is_connected
                    ):
                        del self.connections[address]
                        tasks.pop(address).cancel()
                await asyncio.sleep(RESOLVE_SECONDS)

    async def drain(self) -> None:
        log.info("draining")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_seconds):
                while not all(connection.is_drained for connection in self.connections.values()):
                    await asyncio.sleep(0.05)


def run_worker(
    settings: WorkerSettings, on_heartbeat: process.HeartbeatCallback | None = None
) -> None:
    """Work until SIGTERM, then finish the running jobs. Raises `StartupError`."""

    async def main(draining: asyncio.Event) -> None:
        async with open_job_runners(settings) as runners:
            pools = {runner.pool for runner in runners.values()}
            await asyncio.gather(*(pool.refresh() for pool in pools))
            worker = Worker(runners, settings, draining)
            async with (
                process.serve_probes(settings.metrics_listen, ready=worker.is_ready),
                process.run_in_background(
                    worker.track_frontends(context), *(pool.watch_replicas() for pool in pools)
                ),
                process.run_in_background(process.send_heartbeats(on_heartbeat)),
            ):
                await draining.wait()
                await worker.drain()

    sockets.check_queue_settings(settings)
    with zmq.asyncio.Context() as context:
        process.run_process(main, settings)
