"""Kernel-level confinement: seccomp, Landlock and resource limits."""

import ctypes
import os
import resource
import signal
import struct

from rubricd.sandbox.wire import Limits

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2

# The same numbers on x86-64 and arm64.
_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_RESTRICT_SELF = 446
_LANDLOCK_CREATE_RULESET_VERSION = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_libc.syscall.argtypes = [ctypes.c_long] * 4


def _check_result(result: int, operation: str) -> int:
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"{operation}: {os.strerror(error_number)}")
    return result


def create_memory_file() -> int:
    """`os.memfd_create`, which Pythons built against an old C library (uv's, conda's) can lack."""
    return _check_result(_libc.memfd_create(b"sandbox", 0), "memfd_create")


def set_parent_death_signal(pid: int) -> None:
    """Makes the kernel kill this process when its parent, `pid`, exits."""
    _check_result(_libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0), "PR_SET_PDEATHSIG")
    if os.getppid() != pid:
        os._exit(1)


def drop_privileges() -> None:
    """Disables core dumps, ptrace and privilege gain for this process and its forks."""
    _check_result(_libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0), "PR_SET_DUMPABLE")
    _check_result(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "PR_SET_NO_NEW_PRIVS")


class Landlock:
    """A ruleset that grants nothing. Raises OSError where the kernel has no Landlock."""

    def __init__(self) -> None:
        abi = _libc.syscall(_LANDLOCK_CREATE_RULESET, 0, 0, _LANDLOCK_CREATE_RULESET_VERSION)
        _check_result(abi, "Landlock")
        file_rights = {1: 13, 2: 14, 3: 15, 4: 15}.get(abi, 16)
        tcp = 0b11 if abi >= 4 else 0  # bind, connect
        scopes = 0b11 if abi >= 6 else 0  # abstract sockets, signals
        rights = (ctypes.c_uint64 * 3)((1 << file_rights) - 1, tcp, scopes)
        ruleset = _libc.syscall(
            _LANDLOCK_CREATE_RULESET, ctypes.addressof(rights), ctypes.sizeof(rights), 0
        )
        self._ruleset = _check_result(ruleset, "Landlock")

    def enter(self) -> None:
        _check_result(_libc.syscall(_LANDLOCK_RESTRICT_SELF, self._ruleset, 0, 0), "Landlock")


class Seccomp:
    """A compiled BPF filter, packed once as a `sock_fprog` structure."""

    def __init__(self, bpf: bytes) -> None:
        self._instructions = ctypes.create_string_buffer(bpf)
        header = struct.pack("HP", len(bpf) // 8, ctypes.addressof(self._instructions))
        self._header = ctypes.create_string_buffer(header)
        self._address = ctypes.addressof(self._header)

    def enter(self) -> None:
        _check_result(
            _libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, self._address, 0, 0), "seccomp"
        )


class Rlimits:
    def __init__(self, limits: Limits) -> None:
        requested_limits = {
            # The child's timer stops most programs first. This limit cannot be caught.
            resource.RLIMIT_CPU: int(limits.cpu_seconds + 1.5),
            resource.RLIMIT_AS: limits.memory_mib << 20,
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_FSIZE: 0,
            resource.RLIMIT_NOFILE: 0,
            resource.RLIMIT_NPROC: 0,
        }
        self._values = []
        for resource_id, value in requested_limits.items():
            _, hard_limit = resource.getrlimit(resource_id)
            if hard_limit != resource.RLIM_INFINITY:
                value = min(value, hard_limit)
            self._values.append((resource_id, (value, value)))

    def enter(self) -> None:
        for resource_id, values in self._values:
            resource.setrlimit(resource_id, values)
