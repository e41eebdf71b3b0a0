"""Run a command so that neither it nor its descendants outlive this process.

A signal handler cannot do that for SIGKILL, and PR_SET_PDEATHSIG reaches only direct children. So
the command joins the process group of a watchdog: a shell that reads a pipe from this process, and
kills its own group when the kernel closes that pipe.
"""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

TERMINATE_TIMEOUT_SECONDS = 5.0
# A killed process that holds GPU memory can take seconds to exit.
EXIT_TIMEOUT_SECONDS = 60.0
_WATCHDOG_SCRIPT = "trap '' HUP INT TERM; read -r line; kill -s KILL 0"


@contextlib.contextmanager
def start_process_group(
    command: Sequence[str], environment: Mapping[str, str], output: IO[bytes] | int
) -> Iterator[subprocess.Popen[bytes]]:
    """Yields the running command. When the block ends, its whole process group has exited."""
    with contextlib.ExitStack() as stack:
        watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        stack.callback(_kill_group, watchdog)
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=watchdog.pid,
        )
        stack.callback(_terminate_process, process)
        yield process


def _terminate_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # lets it remove its sockets and shared memory
    try:
        process.wait(TERMINATE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _kill_group(watchdog: subprocess.Popen[bytes]) -> None:
    os.killpg(watchdog.pid, signal.SIGKILL)  # the unreaped watchdog keeps this id from reuse
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while _has_running_member(watchdog.pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    watchdog.communicate()


def _has_running_member(group_id: int) -> bool:
    import psutil

    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group_id:
                process = psutil.Process(pid)
                # A process is a zombie once its main thread exits, while others may hold memory.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    return True
    return False
