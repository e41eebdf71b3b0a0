"""Start a service on this machine: a frontend, workers and optionally their models."""

import contextlib
import dataclasses
import errno
import os
import socket
import tempfile
import time
from collections.abc import Iterator

from rubricd.client import Client
from rubricd.errors import StartupError
from rubricd.launcher.config import ServiceConfig
from rubricd.launcher.local_model.process import start_local_model
from rubricd.launcher.supervisor import Supervisor
from rubricd.runtime.settings import BackendConfig, FrontendSettings, WorkerSettings

WORKER_JOIN_TIMEOUT_SECONDS = 30
# The path of a Unix socket is limited to about 100 bytes.
_MAX_TEMPORARY_DIRECTORY_BYTES = 60


@contextlib.contextmanager
def start_private_service(config: ServiceConfig) -> Iterator[Client]:
    """Yields a client of a service that runs on private sockets until the block ends."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(_create_socket_directory())
        address, queue = f"unix:{directory}/grpc", f"ipc://{directory}/queue"
        settings = dataclasses.replace(config.frontend, listen=address, queue=(queue,), token=None)
        frontend = stack.enter_context(Supervisor(settings))
        if config.local_model or config.launch:  # report a bad store before the slow start
            frontend.wait_until_ready()
        workers = stack.enter_context(_start_workers(config, queue))
        for supervisor in (frontend, *workers):
            supervisor.wait_until_ready()
        client = stack.enter_context(Client(address, token="", tls_ca=""))
        _wait_for_workers(client, len(workers))
        yield client


def run_service(config: ServiceConfig) -> None:
    """Run the frontend in this process until it stops, and the workers as its children."""
    from rubricd.server import frontend

    frontend.check_frontend_settings(config.frontend)
    if config.launch:
        _check_frontend_resources(config.frontend)
    with _create_socket_directory() as directory:
        queue = f"ipc://{directory}/queue"
        with _start_workers(config, queue) as workers:
            for worker in workers:
                worker.wait_until_ready()
            endpoints = (queue, *config.frontend.queue)
            frontend.run_frontend(dataclasses.replace(config.frontend, queue=endpoints))


@contextlib.contextmanager
def start_backends(config: ServiceConfig, should_check: bool = True) -> Iterator[WorkerSettings]:
    """Run the engines or the local model, if any, until the block ends.

    Yields the workers' settings. With `should_check`, engines must first pass `doctor`'s checks.
    """
    if config.launch:
        from rubricd.launcher.engines import checks, fleet  # slow to import
        from rubricd.runtime import logs

        logs.configure_logging(config.worker.log_level)
        checks.check_before_launch(config.launch, config.worker)
        with fleet.start_engines(config.launch) as backends:
            if should_check:
                checks.check_engines(backends, config.worker)
            yield dataclasses.replace(config.worker, backends=(*backends, *config.worker.backends))
        return
    if not config.local_model:
        yield config.worker
        return
    if config.worker.has_backend:
        raise StartupError("--local and a backend's URL are both given; use one or the other")
    with start_local_model(config.local_model) as endpoint:
        judge = BackendConfig(
            name="checklist", protocol="checklist", urls=(endpoint.url,), api_key=endpoint.api_key
        )
        generator = dataclasses.replace(judge, name="plain", protocol="plain", is_generator=True)
        yield dataclasses.replace(
            config.worker,
            backends=(generator, judge),
            slots=config.worker.slots or 1,  # the engine runs one call at a time
        )


def _check_frontend_resources(settings: FrontendSettings) -> None:
    """Raise `StartupError` for what would otherwise stop the frontend after the slow launch."""
    from rubricd.server.reward_log import open_reward_log
    from rubricd.server.store.sql_store import SqlStore

    with open_reward_log(settings):
        SqlStore(settings.store).close()
    _check_port_is_free("--listen", settings.listen)
    _check_port_is_free("--http-listen", settings.http_listen or "")
    _check_port_is_free("--metrics-listen", settings.metrics_listen or "")


def _check_port_is_free(flag: str, address: str) -> None:
    """Any other fault in `address` is left to its server, which accepts more forms of address."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.suppress(ValueError, OverflowError):
        try:
            socket.create_server((host.strip("[]"), int(port)), family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartupError(f"cannot listen on {flag} {address}: it is in use") from error


@contextlib.contextmanager
def _create_socket_directory() -> Iterator[str]:
    """Yields a temporary directory that only this user can access."""
    is_too_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_TEMPORARY_DIRECTORY_BYTES
    with tempfile.TemporaryDirectory(
        prefix="rubricd-", dir="/tmp" if is_too_long else None
    ) as path:
        yield path


@contextlib.contextmanager
def _start_workers(config: ServiceConfig, queue: str) -> Iterator[list[Supervisor]]:
    """Start workers that connect to `queue`. They may not be ready when this yields."""
    worker_count = config.worker_count if config.has_backend else 0
    with contextlib.ExitStack() as stack:
        shared = stack.enter_context(start_backends(config))
        workers = []
        for port_offset in range(1, worker_count + 1):
            listen = shared.metrics_listen and _add_port_offset(shared.metrics_listen, port_offset)
            settings = dataclasses.replace(shared, queue=(queue,), metrics_listen=listen)
            workers.append(stack.enter_context(Supervisor(settings)))
        yield workers


def _add_port_offset(address: str, offset: int) -> str:
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        raise StartupError(f"--metrics-listen must be HOST:PORT, not {address}")
    return f"{host}:{int(port) + offset}"


def _wait_for_workers(client: Client, expected_count: int) -> None:
    deadline = time.monotonic() + WORKER_JOIN_TIMEOUT_SECONDS
    while (joined_count := client.info().workers) < expected_count:
        if time.monotonic() > deadline:
            raise StartupError(
                f"only {joined_count} of {expected_count} workers joined the frontend "
                f"within {WORKER_JOIN_TIMEOUT_SECONDS} s"
            )
        time.sleep(0.02)
