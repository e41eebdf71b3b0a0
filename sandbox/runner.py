"""The sandbox's public interface: a queue in front of one parent, which is restarted if lost."""

import asyncio
import marshal
from collections.abc import Mapping
from typing import Self

from rubricd.sandbox.cpus import count_available_cpus
from rubricd.sandbox.handle import ParentHandle, ParentLostError
from rubricd.sandbox.policy import compile_filter
from rubricd.sandbox.reply import Reply, SandboxUnavailableError, make_reply
from rubricd.sandbox.wire import Limits

MAX_ATTEMPTS = 3

# Landlock does not cover stat, so this fails only if the seccomp filter is enforced.
_SELF_TEST = """\
import os
try:
    os.stat("/")
except PermissionError:
    result = "confined"
"""


class Sandbox:
    """Runs untrusted Python programs, each in a fresh, confined process.

        async with Sandbox() as sandbox:
            reply = await sandbox.run("len(response.split())", {"response": "one two"})

    `slots` is the number of concurrent programs, by default the available CPUs. `landlock=False`
    behaves as on a kernel without Landlock. A parent process that does not respond within
    `parent_timeout` seconds is replaced.
    """

    def __init__(
        self,
        *,
        limits: Limits | None = None,
        slots: int | None = None,
        landlock: bool = True,
        parent_timeout: float = 5,
    ) -> None:
        if slots is not None and slots < 1:
            raise ValueError(f"slots must be at least 1, not {slots}")
        self.limits = limits or Limits()
        self.layers: tuple[str, ...] = ()
        self._slots = slots
        self._landlock = landlock
        self._parent_timeout = parent_timeout
        self._is_open = False
        self._handle: ParentHandle | None = None
        self._handle_lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self._bpf = await asyncio.to_thread(compile_filter)
        self._semaphore = asyncio.Semaphore(self._slots or count_available_cpus())
        self._is_open = True
        try:
            reply = await self.run(_SELF_TEST)
            if reply.result != "'confined'":
                cause = reply.error or "seccomp filters are not enforced; use another runtime"
                raise SandboxUnavailableError(f"the sandbox failed its self-test: {cause}")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_open = False
        async with self._handle_lock:
            await self._discard_handle(self._handle)

    async def run(self, code: str, variables: Mapping[str, str] | None = None) -> Reply:
        """Runs `code` with `variables` bound in its globals. Cancelling the call kills it.

        A program's errors are returned in the `Reply`. A failure of the sandbox itself raises
        `SandboxUnavailableError`.
        """
        self._require_open()
        async with self._semaphore:
            request = marshal.dumps((code, dict(variables or {})))
            # A program has no side effects, so a retry is safe.
            for _ in range(MAX_ATTEMPTS):
                handle = None
                try:
                    handle = await self._get_or_start_parent()
                    return make_reply(await handle.run(request), self.limits)
                except ParentLostError as error:
                    failure = str(error)
                    await self._discard_handle(handle)
                except SandboxUnavailableError as error:
                    failure = str(error)
                except OSError as error:
                    failure = f"the sandbox could not start a program: {error}"
                self._require_open()
            raise SandboxUnavailableError(failure)

    def _require_open(self) -> None:
        if not self._is_open:
            raise SandboxUnavailableError(
                "the sandbox is closed; use it inside `async with Sandbox()`"
            )

    async def _get_or_start_parent(self) -> ParentHandle:
        async with self._handle_lock:
            self._require_open()
            if self._handle is None:
                handle = ParentHandle(self.limits, self._parent_timeout)
                try:
                    self.layers = await handle.start(self._bpf, self._landlock)
                except BaseException:
                    await handle.close()
                    raise
                self._handle = handle
            return self._handle

    async def _discard_handle(self, handle: ParentHandle | None) -> None:
        """Closes `handle`, unless a concurrent call has already discarded it."""
        if handle is not None and handle is self._handle:
            self._handle = None
            await handle.close()
