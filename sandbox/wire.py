"""The protocol between the owner, the parent and a child.

The owner sends the parent its settings over the *control* socket, and gets `READY` and the active
layers back. For each program it then passes two new sockets:

- The *channel* goes to the child. Once confined, the child writes `READY`, reads its program and
  writes its answer. Any other first byte starts an error message about a failed start. No program
  has run by then, so that byte can be trusted; nothing after it can.
- The *lifetime socket* stays with the parent. When the owner shuts it down, the parent kills and
  reaps the child, and replies with an `EXIT_RECORD`.
"""

import struct
from typing import NamedTuple

READY = b"\0"
EXIT_RECORD = struct.Struct("id")  # exit code (negative for a signal), CPU seconds

# Neither byte occurs in UTF-8.
_SEPARATOR = b"\xff"
_NONE = b"\xfe"


class Limits(NamedTuple):
    """The resource limits of one program."""

    cpu_seconds: float = 3
    wall_seconds: float = 10
    memory_mib: int = 512
    output_chars: int = 4000

    @property
    def max_field_bytes(self) -> int:
        """The UTF-8 size of `output_chars + 1` characters, so that truncation is detectable."""
        return 4 * (self.output_chars + 1)

    @property
    def max_answer_bytes(self) -> int:
        return 3 * (self.max_field_bytes + 1)

    @property
    def cpu_timeout_message(self) -> str:
        return f"TimeoutError: the program used up its {self.cpu_seconds:g} s of CPU time"


def pack_answer(stdout: bytes, result: str | None, error: str | None, limits: Limits) -> bytes:
    fields = [stdout.decode(errors="replace").encode()[: limits.max_field_bytes]]
    for text in (result, error):
        truncated = None if text is None else text[: limits.output_chars + 1]
        fields.append(_NONE if truncated is None else truncated.encode(errors="replace"))
    return _SEPARATOR.join(fields) + _SEPARATOR


def unpack_answer(data: bytes) -> tuple[str, str | None, str | None] | None:
    """Returns the stdout, result and error in `data`, or None unless it is exactly one answer."""
    *fields, rest = data.split(_SEPARATOR)
    if len(fields) != 3 or rest:
        return None
    stdout, result, error = (
        None if field == _NONE else field.decode(errors="replace") for field in fields
    )
    return stdout or "", result, error
