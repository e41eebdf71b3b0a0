"""The owner's handle to one parent process."""

import asyncio
import contextlib
import marshal
import os
import socket
import subprocess
import sys
from pathlib import Path

from rubricd.sandbox.reply import ProcessResult, SandboxUnavailableError
from rubricd.sandbox.wire import EXIT_RECORD, READY, Limits

START_TIMEOUT = 60

# Loads this directory as a package without running its `__init__`, which would import asyncio.
_BOOTSTRAP = """\
import sys
for name in ("rubricd", "rubricd.sandbox"):
    sys.modules[name] = package = type(sys)(name)
package.__path__ = [sys.argv[1]]
from rubricd.sandbox.parent import main
main()
"""


class ParentLostError(SandboxUnavailableError):
    """The parent process exited or exceeded `parent_timeout`."""


class ParentHandle:
    def __init__(self, limits: Limits, parent_timeout: float) -> None:
        self._limits = limits
        self._parent_timeout = parent_timeout
        self._control, remote_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        package_directory = str(Path(__file__).resolve().parent)
        # Some interpreters cannot start without their library path. The parent clears both.
        environment = {"TZ": "UTC0", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        with remote_control:
            try:
                # On the event loop's thread: the parent is killed when its spawning thread exits.
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-ISXutf8",
                        "-c",
                        _BOOTSTRAP,
                        package_directory,
                        str(os.getpid()),
                    ],
                    stdin=remote_control.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    env=environment,
                    start_new_session=True,  # so that the terminal's SIGINT does not reach it
                )
            except OSError:
                self._control.close()
                raise

    async def start(self, bpf: bytes, landlock: bool) -> tuple[str, ...]:
        """Waits until the parent is ready, and returns the names of its confinement layers."""
        handshake = b""
        with contextlib.suppress(ConnectionError, TimeoutError):
            self._control.send(marshal.dumps((bpf, landlock, tuple(self._limits))))
            async with asyncio.timeout(START_TIMEOUT):
                handshake = await asyncio.get_running_loop().sock_recv(self._control, 1024)
        if not handshake.startswith(READY):
            self._process.kill()
            _, stderr = await asyncio.to_thread(self._process.communicate)
            lines = stderr.decode(errors="replace").splitlines() or [
                f"it exited or exceeded timeout={START_TIMEOUT} s"
            ]
            raise ParentLostError(f"the sandbox's parent process did not start: {lines[-1]}")
        return tuple(handshake[1:].decode().split())

    async def close(self) -> None:
        """Kills the parent, which also kills every child."""
        self._process.kill()
        self._control.close()
        if self._process.stderr:
            self._process.stderr.close()
        await asyncio.to_thread(self._process.wait)

    async def run(self, request: bytes) -> ProcessResult:
        with contextlib.ExitStack() as stack:
            channel, remote_channel = map(stack.enter_context, socket.socketpair())
            lifetime_socket, remote_lifetime_socket = map(stack.enter_context, socket.socketpair())
            channel.setblocking(False)
            lifetime_socket.setblocking(False)
            # Unlike close(), shutdown() works even if a fork of the owner holds a duplicate.
            stack.callback(lifetime_socket.shutdown, socket.SHUT_WR)
            try:
                async with asyncio.timeout(self._parent_timeout):
                    await self._request_fork(remote_channel, remote_lifetime_socket)
                    await _send_request(request, channel)
                return await self._collect_result(channel, lifetime_socket)
            except TimeoutError:
                raise ParentLostError(
                    "the sandbox's parent process did not respond within "
                    f"parent_timeout={self._parent_timeout:g} s"
                ) from None
            except ConnectionError:
                raise ParentLostError("the sandbox's parent process exited") from None

    async def _request_fork(self, channel: socket.socket, lifetime_socket: socket.socket) -> None:
        with channel, lifetime_socket:
            while True:
                if self._control.fileno() < 0:
                    raise ConnectionResetError
                try:
                    socket.send_fds(
                        self._control, [b"f"], [channel.fileno(), lifetime_socket.fileno()]
                    )
                    return
                except BlockingIOError:
                    await asyncio.sleep(0.01)

    async def _collect_result(
        self, channel: socket.socket, lifetime_socket: socket.socket
    ) -> ProcessResult:
        loop = asyncio.get_running_loop()
        answer = bytearray()
        is_timed_out = False
        try:
            async with asyncio.timeout(self._limits.wall_seconds):
                await self._read_answer(channel, answer)
        except TimeoutError:
            is_timed_out = True

        lifetime_socket.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(self._parent_timeout):
            exit_record = await loop.sock_recv(lifetime_socket, EXIT_RECORD.size)
            if not exit_record:
                raise ConnectionResetError
            if is_timed_out:  # the event loop may have stalled while the answer was buffered
                await self._read_answer(channel, answer)
        exit_code, cpu_seconds = EXIT_RECORD.unpack(exit_record)
        return ProcessResult(bytes(answer), exit_code, cpu_seconds, is_timed_out)

    async def _read_answer(self, channel: socket.socket, answer: bytearray) -> None:
        """Reads into `answer` until the child exits or exceeds `max_answer_bytes`."""
        with contextlib.suppress(ConnectionError):
            while len(answer) <= self._limits.max_answer_bytes:
                chunk = await asyncio.get_running_loop().sock_recv(channel, 1 << 16)
                if not chunk:
                    return
                answer += chunk


async def _send_request(request: bytes, channel: socket.socket) -> None:
    """Sends `request`, which the child reads only after it has confined itself."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):  # the child exited early, and has written the reason
        await loop.sock_sendall(channel, request)
        channel.shutdown(socket.SHUT_WR)
    first_byte = await loop.sock_recv(channel, 1)
    if not first_byte:
        raise ConnectionResetError
    if first_byte != READY:
        reason = first_byte + await loop.sock_recv(channel, 1024)
        raise SandboxUnavailableError(f"the sandbox {reason.decode(errors='replace')}")
