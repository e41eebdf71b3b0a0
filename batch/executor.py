"""Stream a run's records through the client, and save and write each one as it finishes."""

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rubricd.batch.checkpoint import Entry
from rubricd.batch.dataset.dataset import Dataset
from rubricd.batch.dataset.examples import Example
from rubricd.batch.output import Output, StreamOutput
from rubricd.batch.pinned_settings import PinnedSettings
from rubricd.batch.progress import Reporter, RunProgress
from rubricd.batch.tasks import PendingExample, Task, encode_lines
from rubricd.client import Client, Event
from rubricd.errors import RubricdError
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.judge_identity import JUDGE_CHANGED
from rubricd.rubrics.results import Result, convert_result


class RunAbortedError(RubricdError):
    """The judge changed during the run, so further results would not be comparable."""


def has_new_failure(example: Example, entry: Entry) -> bool:
    """Whether `example` was scored but is now invalid, for instance because of its labels.

    Its scores stay in the output, so that correcting the record judges nothing again.
    """
    return bool(example.failure) and "ok" in entry.statuses.split()


def make_failure_results(example: Example) -> list[Result]:
    assert example.failure
    message = api.Result(status=example.failure.status, error=example.failure.error)
    return [convert_result(message, example.id, index) for index in range(example.size)]


@dataclass(kw_only=True)
class Executor:
    """The client iterates over the requests on its reader thread, and delivers events on ours.

    Both threads use the checkpoint, the outputs and the counters, and only under `_lock`.
    """

    task: Task
    dataset: Dataset
    output: Output
    # Receives the reporter's text for each record, if the reporter shows records.
    terminal_output: StreamOutput | None
    settings: PinnedSettings
    reporter: Reporter
    progress: RunProgress
    on_record_finished: Callable[[Example, list[Result], Entry], None]

    _lock: threading.Lock = field(init=False, default_factory=threading.Lock)
    _is_stopped: bool = field(init=False, default=False)
    # By position in the client's stream, which is in input order.
    _pending: OrderedDict[int, PendingExample] = field(init=False, default_factory=OrderedDict)

    def process_records(self, client: Client, include_rubrics: bool) -> None:
        self.output.checkpoint.start_timer()
        events = self.task.stream_events(client, self._generate_requests(), include_rubrics)
        with contextlib.closing(events):
            try:
                for event in events:
                    with self._lock:
                        self._handle_event(event)
            finally:
                with self._lock:
                    self._is_stopped = True

    def _generate_requests(self) -> Iterator[Any]:
        position = 0
        for example in self._read_examples():
            with self._lock:
                if self._is_stopped:
                    return
                request = self._start_record(example, position)
            if request is not None:
                position += 1
                yield request

    def _read_examples(self) -> Iterator[Example]:
        """Locks each read of a file, so that the data set is not closed during one.

        A read of a pipe can block indefinitely, and must not delay the results.
        """
        read_lock = contextlib.nullcontext() if self.dataset.source.is_pipe else self._lock
        examples = iter(self.dataset)
        while True:
            with read_lock:
                example = None if self._is_stopped else next(examples, None)
            if example is None:
                return
            yield example

    def _start_record(self, example: Example, position: int) -> Any:
        """Returns the request for the client, or None if `example` needs none."""
        entry = self.output.checkpoint.get_entry(example.number) if self.output.is_resumed else None
        if entry and entry.fingerprint != self.task.compute_fingerprint(example):
            entry = None
        if entry and (self.task.is_final(entry) or has_new_failure(example, entry)):
            return None
        pending = PendingExample(example)
        if example.failure:
            request, pending.results = None, make_failure_results(example)
        else:
            request = self.task.build_request(pending, entry)
        for result in pending.results:
            self._count_result(result)
        if request is None:
            self._finish_record(pending)
        else:
            self._pending[position] = pending
        return request

    def _handle_event(self, event: Event) -> None:
        pending = self._pending[event.position]
        if rubric := event.rubric:
            pending.rubric = rubric
            if rubric.items:
                self.progress.rubric_count += 1
                self.reporter.update_progress(self.progress)
            if rubric.key and rubric.source == "generated":
                self.output.checkpoint.add_generation_usage(rubric.key, rubric.usage)
        for result in self.task.extract_results(pending, event):
            if result.error and result.error.code == JUDGE_CHANGED:
                location = self.dataset.source.describe_location(pending.example.line)
                raise RunAbortedError(f"stopped at {location}: {result.error.message}")
            result.id = pending.example.id
            pending.results.append(result)
            self._count_result(result)
        if event.last:
            self._finish_record(self._pending.pop(event.position))

    def _count_result(self, result: Result) -> None:
        self.progress.add_result(result.status)
        self.reporter.update_progress(self.progress)

    def _finish_record(self, pending: PendingExample) -> None:
        example, results = pending.example, pending.results
        results.sort(key=lambda result: result.index)
        scored = [result for result in results if result.status == "ok"]
        entry = Entry(
            example.number,
            self.task.compute_fingerprint(example),
            " ".join(result.status for result in results),
            encode_lines(self.task.build_lines(pending)),
            forced_count=sum(result.forced_verdict for result in scored),
            truncated_count=sum(result.truncated for result in scored),
        )
        checkpoint = self.output.checkpoint
        checkpoint.save_entry(entry, self.settings.describe_record(pending, checkpoint))
        first_pending = next(iter(self._pending.values()), None)
        first_pending_number = first_pending.example.number if first_pending else math.inf
        self.on_record_finished(example, results, entry)
        self.output.write_entry(entry, first_pending_number)
        if self.terminal_output:
            text = self.reporter.format_record(pending, self.task)
            terminal_entry = entry._replace(lines=text.encode())
            self.terminal_output.checkpoint.save_entry(terminal_entry, {})
            self.terminal_output.write_entry(terminal_entry, first_pending_number)
