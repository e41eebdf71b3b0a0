"""Write a run's lines to a stream or a file. Each entry is saved in the checkpoint first."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from rubricd.batch.checkpoint import START_OVER, Checkpoint, Entry
from rubricd.batch.config import OutputConfig
from rubricd.errors import InputError

_LINE_PREFIX = b'{"id": '


class StreamOutput:
    """Standard output, a pipe or a device. A record is written after all earlier records."""

    is_resumed = False

    def __init__(
        self, file: IO[bytes] | None, stack: contextlib.ExitStack, retains_entries: bool
    ) -> None:
        """Without `retains_entries`, an entry is deleted from the checkpoint once it is written."""
        self.checkpoint = stack.enter_context(contextlib.closing(Checkpoint()))
        self._retains_entries = retains_entries
        self._file = file
        self._next_number = 0

    def start_writing(self, is_final: Callable[[Entry], bool]) -> None:
        pass

    def write_entry(self, entry: Entry, first_pending_number: float) -> None:
        """`first_pending_number` is the number of the earliest record in flight, or infinity."""
        if entry.number > first_pending_number:
            return
        for ready_entry in self.checkpoint.read_entries(self._next_number, first_pending_number):
            self._next_number = ready_entry.number + 1
            if self._file and self._file.isatty():
                # The progress bar redirects `sys.stdout`, to stay below the printed text.
                print(ready_entry.lines.decode(), end="")
            elif self._file:
                self._file.write(ready_entry.lines)
                self._file.flush()
        if not self._retains_entries:
            self.checkpoint.delete_entries_before(self._next_number)

    def finish_writing(self) -> None:
        pass


class FileOutput:
    """A regular file. Records are appended as they finish, and finally sorted in input order."""

    def __init__(self, path: str, overwrite: bool, stack: contextlib.ExitStack) -> None:
        self._path = path
        self._stack = stack
        resume_path = f"{path}.resume"
        keeps_existing = os.path.exists(path) and not overwrite
        self.is_resumed = keeps_existing and os.path.exists(resume_path)
        if keeps_existing and not self.is_resumed and os.path.getsize(path):
            raise InputError(f"{path} exists, with no {resume_path} to resume it by. {START_OVER}")
        check_output_directory(path)
        _restrict_resume_files(resume_path, path)
        self.checkpoint = Checkpoint(resume_path)
        stack.callback(_remove_orphaned_resume_file, resume_path, path)
        stack.callback(self.checkpoint.close)
        if self.is_resumed:
            self.checkpoint.check_version()
            self._check_lines()

    def start_writing(self, is_final: Callable[[Entry], bool]) -> None:
        """Makes the first change to the file: removes the records that will be retried."""
        if not self.is_resumed:
            self.checkpoint.clear()
        self._rewrite_file(filter(is_final, self.checkpoint.read_entries()))
        self._file = self._stack.enter_context(open(self._path, "ab"))  # noqa: SIM115

    def write_entry(self, entry: Entry, first_pending_number: float) -> None:
        self._file.write(entry.lines)
        self._file.flush()

    def finish_writing(self) -> None:
        self._rewrite_file(self.checkpoint.read_entries())

    def _rewrite_file(self, entries: Iterable[Entry]) -> None:
        with open_atomic_write(self._path) as file:
            file.writelines(entry.lines for entry in entries)

    def _check_lines(self) -> None:
        with open(self._path, "rb") as file:
            for line_number, line in enumerate(file, 1):
                prefix = line[: len(_LINE_PREFIX)]
                is_truncated = not line.endswith(b"\n") and _LINE_PREFIX.startswith(prefix)
                if not (is_truncated or self.checkpoint.contains_line(line.rstrip(b"\r\n"))):
                    message = f"line {line_number} of {self._path} is not one that this run wrote"
                    raise InputError(f"{message}. To resume, remove it. {START_OVER}")


type Output = StreamOutput | FileOutput


def open_output(
    config: OutputConfig,
    stack: contextlib.ExitStack,
    *,
    defaults_to_stdout: bool,
    retains_entries: bool,
) -> Output:
    """With neither `config.path` nor `defaults_to_stdout`, only the checkpoint gets the lines."""
    path = config.path
    if path is None:
        file = sys.stdout.buffer if defaults_to_stdout else None
        return StreamOutput(file, stack, retains_entries)
    if path in ("-", "/dev/stdout"):
        return StreamOutput(sys.stdout.buffer, stack, retains_entries)
    if os.path.exists(path) and not os.path.isfile(path):
        return StreamOutput(stack.enter_context(open(path, "wb")), stack, retains_entries)
    return FileOutput(path, config.overwrite, stack)


def check_output_directory(path: str) -> None:
    directory = os.path.dirname(os.path.realpath(path))
    if not (os.path.isdir(directory) and os.access(directory, os.W_OK)):
        raise InputError(f"cannot write {path}: its directory is missing or read-only")


@contextlib.contextmanager
def open_atomic_write(path: str, as_private_as: str | None = None) -> Iterator[IO[bytes]]:
    """Opens a temporary file that replaces `path`, with its permissions, when the block succeeds.

    It grants nothing that the file `as_private_as` denies to the group or to others.
    """
    path = os.path.realpath(path)
    temporary_path = f"{path}.rubricd-draft"
    exists = os.path.exists(path)
    mode = (_get_mode(path) if exists else 0o666) & _get_allowed_mode(as_private_as)
    with contextlib.suppress(FileNotFoundError):
        os.remove(temporary_path)  # left by a killed run, perhaps with wider permissions
    try:
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as file:
            if exists:
                os.chmod(temporary_path, mode)  # the umask applies only to a new output
            yield file
        os.replace(temporary_path, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary_path)


def _get_mode(path: str) -> int:
    return stat.S_IMODE(os.stat(path).st_mode)


def _get_allowed_mode(output: str | None) -> int:
    """The widest permissions for a file that holds the same text as `output`."""
    return _get_mode(output) | stat.S_IRWXU if output and os.path.isfile(output) else 0o777


def _restrict_resume_files(resume_path: str, output_path: str) -> None:
    """SQLite creates its other files with the database's permissions."""
    allowed_mode = _get_allowed_mode(output_path)
    try:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(resume_path, os.O_CREAT | os.O_EXCL, 0o644 & allowed_mode))
        for path in (resume_path, f"{resume_path}-wal"):
            with contextlib.suppress(FileNotFoundError):
                if (mode := _get_mode(path)) & ~allowed_mode:
                    os.chmod(path, mode & allowed_mode)
    except OSError as error:
        message = f"cannot make {resume_path} as private as {output_path}: {error}"
        raise InputError(message) from error


def _remove_orphaned_resume_file(resume_path: str, path: str) -> None:
    """Removes the resume file of a command that failed before it created its output."""
    if not os.path.exists(path):
        with contextlib.suppress(FileNotFoundError):
            os.remove(resume_path)
