"""Keep one frontend or worker process running: restart it when it exits or hangs."""

import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Self

from rubricd.backoff import iterate_delays
from rubricd.errors import StartupError
from rubricd.launcher.child import run_child
from rubricd.runtime.settings import FrontendSettings, WorkerSettings

HEARTBEAT_TIMEOUT_SECONDS = 20
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 10.0

# Forking is unsafe in a process that has threads or has loaded gRPC. A spawned child receives its
# settings through a pipe, which keeps keys off its command line.
_CONTEXT = multiprocessing.get_context("spawn")


class Supervisor:
    """Runs the child for the length of a `with` block.

    A child that was ready is restarted at once, and one that fails to restart is retried with
    exponential back-off. A failure of the first start is final.
    """

    def __init__(self, settings: FrontendSettings | WorkerSettings) -> None:
        self._settings = settings
        self._role = "frontend" if isinstance(settings, FrontendSettings) else "worker"
        self._process_lock = threading.Lock()
        self._process: BaseProcess | None = None
        self._stop_requested = threading.Event()
        self._first_start_finished = threading.Event()
        self._first_start_error: str | None = None
        self._thread = threading.Thread(target=self._supervise_child, daemon=True)

    def __enter__(self) -> Self:
        # A child runs `python -c`, which would let files in the working directory shadow modules.
        os.environ["PYTHONSAFEPATH"] = "1"
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._process_lock:
            self._stop_requested.set()
            if self._process:
                self._process.kill()
        self._thread.join()

    def wait_until_ready(self) -> None:
        """Raises `StartupError` if the first start fails."""
        self._first_start_finished.wait()
        if self._first_start_error:
            raise StartupError(self._first_start_error)

    def _supervise_child(self) -> None:
        # Children inherit this thread's mask, so Ctrl-C cannot interrupt one before it detaches.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        start_error = self._run_child()
        if not self._first_start_finished.is_set():
            self._first_start_error = start_error
            self._first_start_finished.set()
            return
        while not self._stop_requested.is_set():
            self._log_restart(None)
            for delay in iterate_delays(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS):
                start_error = self._run_child()
                if start_error is None or self._stop_requested.is_set():
                    break
                self._log_restart(start_error)
                self._stop_requested.wait(delay)

    def _log_restart(self, start_error: str | None) -> None:
        # The file commands log nothing else, and start sooner without these imports.
        import structlog

        from rubricd.runtime import logs

        logs.configure_logging(self._settings.log_level)
        structlog.get_logger().warning(f"restarting a {self._role}", why=start_error)

    def _run_child(self) -> str | None:
        """Run one child until it ends. Returns why it never became ready, or None if it did."""
        try:
            with self._process_lock:
                if self._stop_requested.is_set():
                    return None
                process, status_pipe = self._start_child()
                self._process = process
        except OSError as error:
            return f"cannot start a {self._role}: {error}"
        with status_pipe:
            try:
                return self._monitor_child(process, status_pipe)
            finally:
                process.kill()
                process.join()

    def _start_child(self) -> tuple[BaseProcess, Connection]:
        reader, writer = _CONTEXT.Pipe(duplex=False)
        with writer:
            process = _CONTEXT.Process(
                target=run_child,
                args=(self._settings, writer),
                name=f"rubricd-{self._role}",
                daemon=True,
            )
            process.start()
        return process, reader

    def _monitor_child(self, process: BaseProcess, status_pipe: Connection) -> str | None:
        """Returns the child's start-up error, or None once a ready child has exited or hung."""
        try:
            start_error: str | None = status_pipe.recv()
        except EOFError:
            process.join()
            return f"the {self._role} exited with status {process.exitcode} during start-up"
        if start_error is not None:
            process.join(HEARTBEAT_TIMEOUT_SECONDS)  # let it remove its temporary files
            return start_error
        self._first_start_finished.set()
        while wait([status_pipe, process.sentinel], HEARTBEAT_TIMEOUT_SECONDS) == [status_pipe]:
            try:
                status_pipe.recv()
            except EOFError:
                break
        return None
