"""Builds a program's `Reply` from its answer and its exit status."""

import signal
from dataclasses import dataclass

from rubricd.errors import RubricdError
from rubricd.sandbox.wire import Limits, unpack_answer

MAX_ERROR_CHARS = 1000


class SandboxUnavailableError(RubricdError):
    """The sandbox cannot run programs. No program can cause this error."""


@dataclass(frozen=True)
class Reply:
    ok: bool
    stdout: str
    result: str | None
    error: str | None


@dataclass(frozen=True)
class ProcessResult:
    """The output and exit status of a child. The program controls only `answer`."""

    answer: bytes
    exit_code: int
    cpu_seconds: float
    is_timed_out: bool


def make_reply(process_result: ProcessResult, limits: Limits) -> Reply:
    """Raises SandboxUnavailableError if something other than a limit killed the program."""
    is_oversized = len(process_result.answer) > limits.max_answer_bytes
    answer = None if is_oversized else unpack_answer(process_result.answer)
    stdout, result, error = answer or ("", None, None)
    if error is None:
        if process_result.cpu_seconds >= limits.cpu_seconds:
            error = limits.cpu_timeout_message
        elif is_oversized:
            error = "RuntimeError: the program wrote over its reply; use print() for output"
        elif answer is None:
            error = _describe_missing_answer(process_result, limits)
    stdout = _truncate_text(stdout, limits.output_chars)
    if error is not None:
        return Reply(False, stdout, None, _truncate_text(error, MAX_ERROR_CHARS))
    result = None if result is None else _truncate_text(result, limits.output_chars)
    return Reply(True, stdout, result, None)


def _describe_missing_answer(process_result: ProcessResult, limits: Limits) -> str:
    exit_code = process_result.exit_code
    if process_result.is_timed_out:
        return f"TimeoutError: the program was still running after {limits.wall_seconds:g} s"
    if exit_code == -signal.SIGKILL:
        raise SandboxUnavailableError(
            "a program received an external SIGKILL; check whether the machine is out of memory"
        )
    if exit_code < 0:
        return f"RuntimeError: the program crashed ({signal.strsignal(-exit_code)})"
    return f"RuntimeError: the program ended with status {exit_code} and no readable reply"


def _truncate_text(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    notice = f"\n[cut at {max_chars} characters]"
    return text[: max(0, max_chars - len(notice))] + notice
