"""The process that forks one child for each program. It never reads a program or an answer."""

import contextlib
import gc
import marshal
import os
import select
import signal
import socket
import sys
from typing import NoReturn

from rubricd.sandbox.child import Child
from rubricd.sandbox.confine import (
    Landlock,
    Rlimits,
    Seccomp,
    drop_privileges,
    set_parent_death_signal,
)
from rubricd.sandbox.library import Library
from rubricd.sandbox.wire import EXIT_RECORD, READY, Limits


def main() -> None:
    set_parent_death_signal(int(sys.argv[-1]))
    control = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)  # /dev/null
    bpf, use_landlock, limits = marshal.loads(control.recv(1 << 16))
    parent = Parent(bpf, use_landlock, Limits(*limits))
    os.dup2(1, 2)  # stderr reports a failed start to the owner; programs get /dev/null
    control.send(READY + " ".join(parent.layers).encode())
    parent.serve(control)


class Parent:
    def __init__(self, bpf: bytes, use_landlock: bool, limits: Limits) -> None:
        os.environ.clear()
        os.chdir("/")
        # Both are inherited from the owner.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        Library().install()
        drop_privileges()

        self._pid = os.getpid()
        # An upper bound on open descriptors. Without close_range(2), each one is a system call.
        self._max_descriptor = 32
        self._seccomp = Seccomp(bpf)
        self._rlimits = Rlimits(limits)
        self._landlock = _try_enter_landlock() if use_landlock else None
        self.layers = ["seccomp", "rlimits"]
        if self._landlock:
            self.layers.insert(1, "landlock")
        self._child = Child(limits)
        self._child.install()
        gc.collect()
        gc.freeze()  # otherwise a child's first collection would copy every page

    def serve(self, control: socket.socket) -> None:
        children: dict[int, int] = {}  # pid by lifetime socket
        poller = select.poll()
        poller.register(control, select.POLLIN)
        while True:
            for descriptor, _ in poller.poll():
                if descriptor in children:
                    poller.unregister(descriptor)
                    _reap_child(children.pop(descriptor), descriptor)
                    continue
                message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
                if not message:
                    return
                channel, lifetime_socket = descriptors
                self._max_descriptor = max(self._max_descriptor, channel, lifetime_socket)
                try:
                    pid = os.fork()
                except OSError as error:
                    _report_start_failure(
                        channel, f"could not fork ({error}); check the limit on processes"
                    )
                    os.close(lifetime_socket)
                else:
                    if pid == 0:
                        self._run_child(channel)
                    children[lifetime_socket] = pid
                    poller.register(lifetime_socket, select.POLLIN)
                os.close(channel)

    def _run_child(self, channel: int) -> NoReturn:
        try:
            try:
                set_parent_death_signal(self._pid)
                if self._landlock:
                    self._landlock.enter()  # a nested domain, isolated from the parent's
                channel = os.dup2(channel, 3)
                os.closerange(4, self._max_descriptor + 1)
                self._rlimits.enter()
                self._seccomp.enter()
            except OSError as error:
                _report_start_failure(
                    channel,
                    f"could not confine a program ({error}); the kernel and the container's "
                    "security profile must allow seccomp filters",
                )
            else:
                self._child.run(channel)
        finally:
            os._exit(1)


def _try_enter_landlock() -> Landlock | None:
    try:
        landlock = Landlock()
        landlock.enter()  # the parent needs no further file access either
    except OSError:
        return None
    return landlock


def _report_start_failure(channel: int, reason: str) -> None:
    with contextlib.suppress(OSError):  # the call was cancelled
        os.write(channel, reason.encode())


def _reap_child(pid: int, lifetime_socket: int) -> None:
    os.kill(pid, signal.SIGKILL)  # does not change the status of a child that has exited
    _, status, usage = os.wait4(pid, 0)
    with contextlib.suppress(OSError):  # the call was cancelled
        os.write(
            lifetime_socket,
            EXIT_RECORD.pack(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime),
        )
    os.close(lifetime_socket)
