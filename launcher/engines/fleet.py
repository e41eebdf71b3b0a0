"""Start every engine of a launch, from finding the GPUs to the last health check."""

import contextlib
import dataclasses
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import as_completed

from rubricd.launcher.engines.checkpoints import fetch_checkpoint
from rubricd.launcher.engines.command import HOST, EngineCommand, build_command
from rubricd.launcher.engines.config import LaunchConfig
from rubricd.launcher.engines.installation import find_vllm, install_vllm
from rubricd.launcher.engines.placement import MEMORY_FLAG, plan_engines
from rubricd.launcher.engines.supervisor import EngineSupervisor
from rubricd.runtime.engines import EngineSpec
from rubricd.runtime.settings import BackendConfig


def list_backends(launch: LaunchConfig) -> dict[EngineSpec, BackendConfig]:
    """Returns each engine's backend, with a new random key and no URL yet."""
    backends = {}
    for engine in launch.list_engines():
        protocol = launch.protocols.get(engine.role, engine.family)
        backends[engine] = BackendConfig(
            name=protocol,
            protocol=protocol,
            urls=(),
            is_generator=engine.role == "generator",
            api_key=secrets.token_urlsafe(),
            is_preferred=True,
        )
    return backends


@contextlib.contextmanager
def start_engines(launch: LaunchConfig) -> Iterator[tuple[BackendConfig, ...]]:
    """Run the engines until the block ends. Raises `StartupError` if one does not start."""
    plan_engines(launch)  # report a problem with the GPUs before the slow steps
    executable = launch.vllm and find_vllm(launch.vllm)
    checkpoints = {family: fetch_checkpoint(launch, family) for family in launch.families}
    executable = executable or install_vllm()
    with contextlib.ExitStack() as stack:
        commands = [
            build_command(
                launch,
                placement,
                checkpoints[placement.engine.family],
                str(executable),
                stack.enter_context(reserve_port()),
            )
            for placement in plan_engines(launch)
        ]
        backends = list_backends(launch)
        api_keys = {engine: backend.api_key or "" for engine, backend in backends.items()}
        stack.enter_context(run_commands(commands, api_keys))
        yield tuple(
            dataclasses.replace(
                backend,
                urls=tuple(each.url for each in commands if each.placement.engine == engine),
                rever_prompts=launch.rever_prompts or str(checkpoints[engine.family].directory),
            )
            for engine, backend in backends.items()
        )


@contextlib.contextmanager
def run_commands(
    commands: Sequence[EngineCommand], api_keys: Mapping[EngineSpec, str]
) -> Iterator[None]:
    """Supervise `commands` until the block ends. It begins once every engine is healthy."""
    stop_requested = threading.Event()
    start_locks = {command.placement.gpu: threading.Lock() for command in commands}
    supervisors = []
    start_time = time.monotonic()
    try:
        for command in commands:
            placement = command.placement
            api_key, start_lock = api_keys[placement.engine], start_locks[placement.gpu]
            supervisor = EngineSupervisor(command, api_key, start_lock, stop_requested)
            supervisor.start()
            supervisors.append(supervisor)
            share = f"{placement.memory_fraction:.0%}" if MEMORY_FLAG in placement.args else "all"
            print_progress(
                f"Starting {placement.engine.name} with {share} of {placement.gpu}; "
                f"log: {supervisor.log_path}"
            )
        placements = {each.first_start: each.command.placement for each in supervisors}
        for first_start in as_completed(placements):
            first_start.result()
            elapsed_seconds = time.monotonic() - start_time
            print_progress(f"{placements[first_start]} is ready after {elapsed_seconds:.0f} s")
        yield
    finally:
        stop_requested.set()
        for supervisor in supervisors:
            supervisor.join()


@contextlib.contextmanager
def reserve_port() -> Iterator[int]:
    """Yields a port that the kernel assigns to nobody else, even while its engine restarts.

    vLLM can still bind it, because both sockets set SO_REUSEADDR and this one never listens.
    """
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        yield reservation.getsockname()[1]


def print_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
