"""Run a task over a file: validate the input, restore the checkpoint, and judge the rest."""

import contextlib
import sqlite3
import sys
from collections.abc import Iterator

from rubricd.batch import checkpoint_migration as migration
from rubricd.batch.checkpoint import START_OVER, Entry
from rubricd.batch.config import RunConfig
from rubricd.batch.dataset.dataset import Dataset
from rubricd.batch.dataset.examples import Example
from rubricd.batch.executor import Executor, has_new_failure, make_failure_results
from rubricd.batch.output import FileOutput, StreamOutput, open_output
from rubricd.batch.pinned_settings import PinnedSettings, describe_command, list_used_backends
from rubricd.batch.progress import (
    MAX_REPORTED_PROBLEMS,
    Reporter,
    RunProgress,
    RunTotals,
    print_status,
)
from rubricd.batch.tasks import Task
from rubricd.client import Client
from rubricd.errors import InputError
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.results import Result, parse_result
from rubricd.rubrics.scoring import ONEPO


class Run:
    """The constructor makes every check that needs no service. `stack` closes the run's files."""

    def __init__(
        self, task: Task, config: RunConfig, reporter: Reporter, stack: contextlib.ExitStack
    ) -> None:
        self.config = config
        self._task = task
        self._reporter = reporter
        self._terminal_output = None
        if reporter.shows_records:
            self._terminal_output = StreamOutput(sys.stdout.buffer, stack, retains_entries=False)
        needs_summary = config.is_evaluation or bool(config.output.report_path)
        self._output = open_output(
            config.output,
            stack,
            defaults_to_stdout=not (config.is_evaluation or reporter.shows_records),
            retains_entries=needs_summary,
        )
        self.checkpoint = self._output.checkpoint
        self.is_resumed = self._output.is_resumed
        self.uses_stdout = not (config.is_evaluation or isinstance(self._output, FileOutput))
        self.dataset = Dataset(
            config.input_path,
            config.dataset,
            stack,
            rereads=needs_summary or self.is_resumed,
            needs_responses=task.needs_responses,
            needs_labels=config.is_evaluation,
        )
        if config.input_name:
            self.dataset.source.name = config.input_name
        if self.is_resumed:
            self.checkpoint.check_settings(describe_command(task))
        self.totals = RunTotals()
        self._failed_record_count = 0
        self._result_count = None if self.dataset.source.is_pipe else self._scan_input()

    def execute(self, client: Client) -> None:
        """Judges every record that the checkpoint has no final results for."""
        info = client.info()
        settings = PinnedSettings(self._task, info)
        if self.is_resumed:
            service_settings = settings.describe_service()
            if self.checkpoint.needs_migration:
                self._migrate_checkpoint(service_settings, info)
            self.checkpoint.check_settings(service_settings)
            path, record_count = self.config.output.path, self.totals.record_count
            print_status(f"Resuming {path}: {record_count:,} records are finished.")
        progress = RunProgress(self._task.unit, self._result_count, self.totals.statuses.total())
        executor = Executor(
            task=self._task,
            dataset=self.dataset,
            output=self._output,
            terminal_output=self._terminal_output,
            settings=settings,
            reporter=self._reporter,
            progress=progress,
            on_record_finished=self._count_record,
        )
        include_rubrics = self.config.is_evaluation or self._reporter.shows_rubrics
        self._output.start_writing(self._task.is_final)
        try:
            with self._reporter.show_progress(progress, self.uses_stdout):
                executor.process_records(client, include_rubrics)
        except KeyboardInterrupt:
            if isinstance(self._output, FileOutput):
                print_status("Stopped. Run the same command to resume.")
            raise
        except sqlite3.Error as error:
            raise InputError(f"cannot save the results: {error}") from error
        finally:
            self._output.finish_writing()

    @property
    def has_failures(self) -> bool:
        return bool(set(self.totals.statuses) - {"ok"} or self.dataset.unreadable_responses)

    def read_results(self) -> Iterator[tuple[Example, list[Result]]]:
        """After a `ScoreTask` has been executed, yields each example with its results."""
        for example in self.dataset:
            entry = self.checkpoint.get_entry(example.number)
            if not entry or entry.fingerprint != self._task.compute_fingerprint(example):
                raise InputError(f"{self.dataset.source.name} changed during the run")
            if has_new_failure(example, entry):
                yield example, make_failure_results(example)
            else:
                yield example, [parse_result(line) for line in entry.parse_lines()]

    def _scan_input(self) -> int:
        """Compares the input with the checkpoint. Returns the expected number of results."""
        result_count = saved_count = 0
        for example in self.dataset:
            result_count += example.size
            if self.is_resumed and (entry := self.checkpoint.get_entry(example.number)):
                saved_count += 1
                self._restore_record(example, entry)
        if self.is_resumed and (missing_count := self.checkpoint.count_entries() - saved_count):
            path = self.config.output.path
            message = f"{missing_count:,} records of {path} are no longer in the input"
            if self.config.dataset.limit:
                message += " that --limit chooses, which changes with the file"
            raise InputError(f"{message}. {START_OVER}")
        return result_count

    def _restore_record(self, example: Example, entry: Entry) -> None:
        is_unchanged = entry.fingerprint == self._task.compute_fingerprint(example)
        if self.checkpoint.needs_migration and (
            is_unchanged or migration.is_parsed_differently(example)
        ):
            return  # `_migrate_checkpoint` decides whether it is kept
        if not is_unchanged:
            # A record that had a failure may have been corrected, and is judged again.
            if set(entry.statuses.split()) == {"ok"}:
                location = self.dataset.source.describe_location(example.line)
                raise InputError(f"{location} has changed since it was judged. {START_OVER}")
        elif has_new_failure(example, entry):
            results = make_failure_results(example)
            statuses = " ".join(result.status for result in results)
            self._count_record(example, results, Entry(entry.number, b"", statuses, entry.lines))
        elif self._task.is_final(entry):
            self.totals.add_entry(entry)

    def _migrate_checkpoint(self, settings: dict[str, str], info: api.InfoReply) -> None:
        """Keeps only those results of a format 1 run that the current rules would also give."""
        old_settings = {key: migration.get_old_setting(value) for key, value in settings.items()}
        self.checkpoint.check_settings(old_settings)
        is_onepo = any(backend.name == ONEPO for backend in list_used_backends(self._task, info))
        rules = migration.Rules(self._task.name, self._task.config.thinking, is_onepo)
        entries = (
            (entry.number, migration.convert_entry(entry, example, rules))
            for example in self.dataset
            if (entry := self.checkpoint.get_entry(example.number))
        )
        old_count = self.checkpoint.count_entries()
        self.checkpoint.migrate_entries(entries, settings)
        if outdated_count := old_count - self.checkpoint.count_entries():
            print_status(
                f"{outdated_count:,} of the {old_count:,} saved records are judged again, "
                "because an earlier rubricd wrote them under rules that have since changed."
            )
        self._scan_input()

    def _count_record(self, example: Example, results: list[Result], entry: Entry) -> None:
        """Also prints the first error of the first `MAX_REPORTED_PROBLEMS` failed records."""
        self.totals.add_entry(entry)
        for result in results:
            if result.error:
                self._failed_record_count += 1
                if self._failed_record_count <= MAX_REPORTED_PROBLEMS and not self._terminal_output:
                    location = self.dataset.source.describe_location(example.line)
                    print_status(f"{result.status}: {location}: {result.error.message}")
                return
