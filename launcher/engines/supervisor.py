"""Keep one vLLM engine running: restart it when it exits or stops answering."""

import contextlib
import http.client
import os
import re
import socket
import subprocess
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import platformdirs
import structlog

from rubricd.backoff import iterate_delays
from rubricd.errors import StartupError
from rubricd.launcher.engines.command import API_KEY_VARIABLE, HOST, EngineCommand
from rubricd.launcher.engines.process_group import start_process_group

log = structlog.get_logger()

# A first start compiles kernels, and may download a draft head.
START_TIMEOUT_SECONDS = 1800.0
UNHEALTHY_TIMEOUT_SECONDS = 120.0
PROBE_TIMEOUT_SECONDS = 5.0
START_POLL_SECONDS = 0.1
HEALTH_POLL_SECONDS = 1.0
INITIAL_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 60.0
_LOG_TAIL_BYTES = 1 << 17
_ERROR_PATTERN = re.compile(r"\b(?:\w*(?:Error|Exception)|error): .+")


class _EngineFailedError(Exception):
    pass


class _StopRequestedError(Exception):
    pass


class EngineSupervisor(threading.Thread):
    """Runs the engine until `stop_requested` is set. A failure of the first start is final.

    Engines on one GPU share `start_lock`. They start in turn, because vLLM sizes its cache from the
    change in the GPU's free memory while it loads.
    """

    def __init__(
        self,
        command: EngineCommand,
        api_key: str,
        start_lock: threading.Lock,
        stop_requested: threading.Event,
    ) -> None:
        super().__init__(daemon=True)
        self.command = command
        # Resolves when the engine first answers, or else to a `StartupError`.
        self.first_start: Future[None] = Future()
        directory = platformdirs.user_data_path("rubricd") / "logs"
        placement = command.placement
        name = f"{socket.gethostname()}-gpu{placement.gpu.index}-{placement.engine.name}.log"
        self.log_path = directory / name
        self._api_key = api_key
        self._start_lock = start_lock
        self._stop_requested = stop_requested
        self._delays = iterate_delays(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)

    def run(self) -> None:
        with contextlib.suppress(_StopRequestedError):
            while True:
                try:
                    self._run_engine()
                except (_EngineFailedError, OSError, ValueError) as error:
                    message = self._describe_failure(error)
                    if not self.first_start.done():
                        self.first_start.set_exception(StartupError(message))
                        return
                    log.error("restarting an engine", why=message)
                self._sleep(next(self._delays))

    def _run_engine(self) -> None:
        """Run one engine process until it fails or a stop is requested. Always raises."""
        with contextlib.ExitStack() as stack:
            with self._start_lock:
                self._sleep(0)
                process = self._start_process(stack)
                self._wait_until_healthy(process, START_TIMEOUT_SECONDS, START_POLL_SECONDS)
            if self.first_start.done():
                log.info("engine restarted", engine=str(self.command.placement))
            else:
                self.first_start.set_result(None)
            self._delays = iterate_delays(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
            while True:
                self._sleep(HEALTH_POLL_SECONDS)
                self._wait_until_healthy(process, UNHEALTHY_TIMEOUT_SECONDS, HEALTH_POLL_SECONDS)

    def _start_process(self, stack: contextlib.ExitStack) -> subprocess.Popen[bytes]:
        self.log_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self.log_path.replace(f"{self.log_path}.1")
        argv = self.command.argv
        environment = {
            **{name: text for name, text in os.environ.items() if not name.startswith("RUBRICD_")},
            **self.command.environment,
            API_KEY_VARIABLE: self._api_key,
            # vLLM compiles kernels with tools from its own environment, such as ninja.
            "PATH": os.pathsep.join([str(Path(argv[0]).parent), *os.get_exec_path()]),
        }
        with self.log_path.open("wb") as output:
            return stack.enter_context(start_process_group(argv, environment, output))

    def _wait_until_healthy(
        self, process: subprocess.Popen[bytes], timeout: float, poll_seconds: float
    ) -> None:
        deadline = time.monotonic() + timeout
        while (status := process.poll()) is None:
            if self._is_healthy():
                return
            if time.monotonic() > deadline:
                raise _EngineFailedError(f"did not pass its health check for {timeout:g} s")
            self._sleep(poll_seconds)
        raise _EngineFailedError(
            f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        )

    def _is_healthy(self) -> bool:
        connection = http.client.HTTPConnection(HOST, self.command.port, PROBE_TIMEOUT_SECONDS)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        except OSError, http.client.HTTPException:
            return False
        finally:
            connection.close()

    def _sleep(self, seconds: float) -> None:
        if self._stop_requested.wait(seconds):
            raise _StopRequestedError

    def _describe_failure(self, error: Exception) -> str:
        if not isinstance(error, _EngineFailedError):
            return f"cannot start {self.command.placement}: {error}"
        # Once an engine has served requests, its errors can quote them.
        cause = "" if self.first_start.done() else _read_cause(self.log_path)
        return f"{self.command.placement} {error}{cause and ': '}{cause} (log: {self.log_path})"


def _read_cause(log_path: Path) -> str:
    """Returns the last error in vLLM's log that is not the API server's summary of the engine's."""
    try:
        with log_path.open("rb") as file:
            file.seek(max(log_path.stat().st_size - _LOG_TAIL_BYTES, 0))
            lines = file.read().decode(errors="replace").strip().splitlines()
    except OSError:
        return ""
    for index, line in reversed(list(enumerate(lines))):
        if (match := _ERROR_PATTERN.search(line)) and "See root cause above" not in line:
            # pydantic puts the reason on the lines after its count of errors.
            details = lines[index + 1 : index + 3] if "validation error" in line else []
            return " ".join(" ".join([match[0], *details]).split())[:1000]
    return lines[-1][:1000] if lines else ""
