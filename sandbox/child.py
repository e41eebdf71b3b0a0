"""Runs one program in an already confined process, and sends its answer to the owner."""

import _ast
import builtins
import contextlib
import io
import marshal
import os
import signal
import sys
from types import FrameType, ModuleType
from typing import Any, NoReturn

from rubricd.sandbox.library import STDLIB_DIRECTORY
from rubricd.sandbox.wire import READY, Limits, pack_answer

_FILENAME = "<program>"
_MAX_MESSAGE_CHARS = 500


class _BoundedBuffer(io.BytesIO):
    """Keeps the first `max_bytes` bytes and discards the rest."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes

    def write(self, data: Any) -> int:
        remaining_bytes = self._max_bytes - self.tell()
        if remaining_bytes > 0:
            super().write(data[:remaining_bytes])
        return len(data)

    def close(self) -> None:
        """Does nothing, so that the output survives a program that closes or rewraps stdout."""


class Child:
    """Prepared once in the parent, so that each fork starts with an unused copy."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._channel = -1
        self._stdout = _BoundedBuffer(limits.max_field_bytes)
        self._main_module = ModuleType("__main__")
        self._memory_reserve: bytes | None = bytes(1 << 20)  # freed to report a MemoryError

    def install(self) -> None:
        """Sets up `sys` and `builtins` as they are for a script."""
        sys.stdout = io.TextIOWrapper(self._stdout, "utf-8", "replace", write_through=True)
        sys.__stdout__ = sys.stdout  # type: ignore[misc]
        sys.argv[:] = [_FILENAME]
        sys.modules["__main__"] = self._main_module
        vars(builtins).update(exit=sys.exit, quit=sys.exit)
        signal.signal(signal.SIGPROF, self._handle_cpu_timeout)
        _execute_code("x = [w for w in 'a b'.split()]\nlen(x)", {})  # warms up the compiler

    def run(self, channel: int) -> NoReturn:
        self._channel = channel
        os.write(channel, READY)
        signal.setitimer(signal.ITIMER_PROF, self._limits.cpu_seconds)
        namespace = vars(self._main_module)
        try:
            code, variables = marshal.loads(_read_all(channel))
            namespace.update(variables)
            result = _execute_code(code, namespace)
        except BaseException as error:
            self._memory_reserve = None
            self._send_answer_and_exit(None, self._describe_error(error))
        self._send_answer_and_exit(result, None)

    def _handle_cpu_timeout(self, signal_number: int, frame: FrameType | None) -> None:
        # Exits instead of raising, because the program could catch an exception.
        while frame and frame.f_code.co_filename != _FILENAME:
            frame = frame.f_back
        self._send_answer_and_exit(
            None, self._limits.cpu_timeout_message + _format_line_suffix(frame and frame.f_lineno)
        )

    def _send_answer_and_exit(self, result: str | None, error: str | None) -> NoReturn:
        signal.setitimer(signal.ITIMER_PROF, 0)
        with contextlib.suppress(BaseException):
            sys.stdout.flush()  # the program may have wrapped stdout in another buffer
        data = pack_answer(self._stdout.getvalue(), result, error, self._limits)
        while data:
            data = data[os.write(self._channel, data) :]
        os._exit(0)

    def _describe_error(self, error: BaseException) -> str:
        line_number = None
        traceback = error.__traceback__
        while traceback:
            if traceback.tb_frame.f_code.co_filename == _FILENAME:
                line_number = traceback.tb_lineno
            traceback = traceback.tb_next
        if isinstance(error, SyntaxError) and error.filename == _FILENAME:
            message, line_number = error.msg, error.lineno
        elif isinstance(error, MemoryError):
            message = f"the program may use {self._limits.memory_mib} MiB"
        else:
            try:
                message = str(error)
            except BaseException:
                message = ""
        if isinstance(error, PermissionError):
            message += "; the sandbox has no files, network or other processes"
        elif isinstance(error, ModuleNotFoundError):
            message += "; the sandbox has only the standard library"
        message = message[: 4 * _MAX_MESSAGE_CHARS].replace(STDLIB_DIRECTORY, "<stdlib>")
        if len(message) > _MAX_MESSAGE_CHARS:
            message = message[:_MAX_MESSAGE_CHARS] + "..."
        return (
            type(error).__name__ + (message and f": {message}") + _format_line_suffix(line_number)
        )


def _execute_code(code: str, namespace: dict[str, Any]) -> str | None:
    """Returns the repr of the last expression or, if that is None, of the variable `result`."""
    tree: Any = compile(code, _FILENAME, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
    last_expression = None
    if tree.body and isinstance(tree.body[-1], _ast.Expr):
        expression = _ast.Expression(tree.body.pop().value)
        last_expression = compile(expression, _FILENAME, "eval", dont_inherit=True)
    try:
        exec(compile(tree, _FILENAME, "exec", dont_inherit=True), namespace)
        if last_expression and (value := eval(last_expression, namespace)) is not None:
            return repr(value)
    except SystemExit as system_exit:
        if system_exit.code not in (None, 0):
            raise
    return repr(namespace["result"]) if "result" in namespace else None


def _read_all(descriptor: int) -> bytes:
    chunks = []
    while chunk := os.read(descriptor, 1 << 16):
        chunks.append(chunk)
    return b"".join(chunks)


def _format_line_suffix(line_number: int | None) -> str:
    return f" (line {line_number})" if line_number else ""
