"""The system calls that a program may make. Every other call fails with EPERM."""

import errno
import os
import sys

from rubricd.sandbox.reply import SandboxUnavailableError

# None of these takes a path, creates a descriptor or a process, or acts on another process.
# libseccomp leaves out the names that an architecture lacks (`time` and `alarm` on arm64).
ALLOWED_SYSCALLS = (
    *("read", "write", "exit_group", "restart_syscall"),
    *("brk", "mmap", "mprotect", "mremap", "munmap", "futex"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "alarm", "setitimer"),
    *("clock_getres", "clock_gettime", "clock_nanosleep", "gettimeofday", "time"),
    *("getpid", "getrandom", "uname"),
)


def compile_filter() -> bytes:
    """Returns the allow-list as a BPF program for the host architecture."""
    if sys.platform != "linux":
        raise SandboxUnavailableError(
            f"the sandbox needs Linux and this is {sys.platform}; "
            "run the workers on Linux or in a Linux container"
        )
    try:
        import pyseccomp  # type: ignore[import-untyped]
    except ImportError as error:
        raise SandboxUnavailableError(
            "the sandbox needs the pyseccomp package; install rubricd with its `service` extra"
        ) from error
    except (RuntimeError, OSError, AttributeError) as error:
        raise SandboxUnavailableError(
            f"the sandbox could not load libseccomp ({error}); install it with "
            "`apt-get install libseccomp2` or `dnf install libseccomp`"
        ) from error

    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))
    for name in ALLOWED_SYSCALLS:
        rules.add_rule(pyseccomp.ALLOW, name)
    reader, writer = os.pipe()  # the filter is a few hundred bytes, so writing cannot block
    with open(reader, "rb") as source:
        with open(writer, "wb") as sink:
            rules.export_bpf(sink)
        return source.read()
