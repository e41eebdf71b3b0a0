"""The entry point of a frontend or worker process that a `Supervisor` starts.

The child sends None on its status pipe every second once it is ready, or else one string that says
why it cannot start. It exits as soon as its parent does.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

from rubricd.errors import StartupError
from rubricd.runtime.settings import FrontendSettings, WorkerSettings


def run_child(settings: FrontendSettings | WorkerSettings, status_pipe: Connection) -> None:
    def send_status(error_message: str | None = None) -> None:
        try:
            status_pipe.send(error_message)
        except BrokenPipeError:
            os._exit(0)

    gc.set_threshold(100_000)  # importing makes no garbage, and collecting is a sixth of its time
    _detach_from_terminal()
    # On Linux, `ps` and `top` show the main thread's name as the name of the process.
    threading.current_thread().name = multiprocessing.current_process().name
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        if isinstance(settings, FrontendSettings):
            from rubricd.server.frontend import run_frontend

            run_frontend(settings, send_status)
        else:
            from rubricd.workers.worker import run_worker

            run_worker(settings, send_status)
    except StartupError as error:
        send_status(str(error))
        sys.exit(2)


def _detach_from_terminal() -> None:
    """Keep Ctrl-C from this process, so that the parent decides the order of shutdown."""
    os.setsid()
    # The supervisor starts this process with SIGINT blocked. SIG_IGN discards a pending one.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    signal.signal(signal.SIGINT, handler)
    os.dup2(2, 1)  # the parent's standard output is for results only


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
