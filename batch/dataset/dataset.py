"""A command's input: one file's records, with the column mapping, the join and the limit."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator

from rubricd.batch.dataset import columns, examples, sampling
from rubricd.batch.dataset.config import DatasetConfig
from rubricd.batch.dataset.examples import Example
from rubricd.batch.dataset.join import ResponseIndex
from rubricd.batch.dataset.source import Source
from rubricd.batch.dataset.table import Table
from rubricd.batch.progress import MAX_REPORTED_PROBLEMS, print_status
from rubricd.errors import StartupError
from rubricd.rubrics.errors import StatusError
from rubricd.rubrics.fields import CHAT_FIELDS, OUTPUT_COLUMN, RESPONSE_LAYOUTS
from rubricd.rubrics.rows import is_multiple_choice

# A file needs one field of each set.
_PROMPT_FIELDS = {"prompt", "chosen", "context", *CHAT_FIELDS}
_RESPONSE_FIELDS = {"responses", OUTPUT_COLUMN, *CHAT_FIELDS}
_RESPONSE_FIELDS |= {layout[0] for layout in RESPONSE_LAYOUTS}


class Dataset:
    """Iterating gives the examples, in order."""

    def __init__(
        self,
        path: str,
        config: DatasetConfig,
        stack: contextlib.ExitStack,
        *,
        rereads: bool,
        needs_responses: bool = True,
        needs_labels: bool = False,
    ) -> None:
        """With `rereads`, it can be iterated more than once even if `path` is a pipe."""
        self.source = Source(path, config.encoding, stack)
        if rereads or config.limit:
            self.source.make_rereadable()
        required_fields = [_PROMPT_FIELDS]
        if needs_responses and not config.responses_path:
            required_fields.append(_RESPONSE_FIELDS)
        self._table = Table(self.source, config.columns, required_fields)
        self._needs_responses = needs_responses
        self._printed_notes: set[str] = set()
        self._response_index: ResponseIndex | None = None
        self._sample: set[tuple[str, int]] | None = None
        # Under --limit, the number of records that the sample was drawn from.
        self.sampled_from: int | None = None
        self.unreadable_responses = 0
        response_table = None
        if config.responses_path:
            response_source = Source(config.responses_path, config.encoding, stack)
            response_table = Table(response_source, config.columns, [_RESPONSE_FIELDS])
        self._check_columns(config.columns, response_table)
        is_prompt_mapped = "prompt" in self._table.mapping
        self._steps: list[Callable[[Example], None]] = [
            functools.partial(examples.read_prompt, checks_other_columns=not is_prompt_mapped),
            examples.read_rubric,
        ]
        if response_table:
            self._response_index = self._index_responses(response_table, stack)
            self._steps.append(self._response_index.join_responses)
        elif needs_responses:  # a file's labels apply only to its own responses
            self._steps += [examples.read_responses, examples.read_preference]
            if needs_labels:
                self._steps += [examples.require_label, examples.read_item_labels]
        if needs_labels:
            self._steps.append(examples.read_tags)
        if config.limit:
            stratum_sizes = Counter(map(sampling.get_stratum, self))
            self._sample = sampling.select_sample(stratum_sizes, config.limit)
            self.sampled_from = stratum_sizes.total()

    def __iter__(self) -> Iterator[Example]:
        seen_counts: Counter[str] = Counter()
        for example in self._iterate_all_examples():
            if self._sample is not None:
                stratum = sampling.get_stratum(example)
                seen_counts[stratum] += 1
                if (stratum, seen_counts[stratum] - 1) not in self._sample:
                    continue
            yield example

    def _iterate_all_examples(self) -> Iterator[Example]:
        skipped_count = 0
        for number, row in enumerate(self._table):
            if isinstance(row.value, StatusError):
                yield Example(number, row.line, failure=row.value)
            elif is_multiple_choice(row.value):
                skipped_count += 1
            else:
                yield self._read_example(Example(number, row.line, row.value, row.failure))
        if skipped_count:
            self._print_note(
                f"Left out {skipped_count:,} multiple-choice records, which have no rubric."
            )
        if (index := self._response_index) and (unused_count := index.count_unused_rows()):
            self._print_note(f"{unused_count:,} records of {index.name} match none of the input.")

    def _read_example(self, example: Example) -> Example:
        """Every step runs, so that a failure still counts for its responses and under its tags."""
        for step in self._steps:
            try:
                step(example)
            except StatusError as error:
                example.failure = example.failure or error
        if example.rubric is None and example.fields.get("rubrics") and not example.failure:
            self._print_note(
                "The file's rubrics have no kinds or points, so new ones are generated."
            )
        return example

    def _check_columns(self, mapping: columns.ColumnMapping, response_table: Table | None) -> None:
        table = self._table
        response_table = response_table or table
        for field, paths in mapping.items():
            present_paths = table.mapping.get(field, []) + response_table.mapping.get(field, [])
            if missing_paths := [path for path in paths if path not in present_paths]:
                description = f"values in {missing_paths[0]!r}"
                raise table.make_missing_column_error(description, "Check --column.")
            if field != "response" and len(table.mapping.get(field, [])) > 1:
                raise StartupError(f"--column names several columns for {field}; it takes one")
        if not _PROMPT_FIELDS & table.fields:
            advice = "Name its column with --column prompt=NAME."
            raise table.make_missing_column_error("prompt", advice)
        if self._needs_responses:
            self._check_response_columns(response_table)

    def _check_response_columns(self, table: Table) -> None:
        layouts = [table.fields.intersection(layout) for layout in RESPONSE_LAYOUTS]
        layout_names = ["/".join(sorted(layout)) for layout in layouts if layout]
        if len(layout_names) > 1:
            self._print_note(
                f"The file has {' and '.join(layout_names)}. A record with both is judged on only "
                "one; choose which with --column."
            )
        if layout_names and _RESPONSE_FIELDS & table.fields:
            return
        if OUTPUT_COLUMN in table.fields:
            column: str | None = OUTPUT_COLUMN
        elif table.fields.intersection(CHAT_FIELDS):
            return
        elif not (column := examples.find_reference_column(dict.fromkeys(table.fields))):
            advice = "Name their column with --column response=NAME, or join a file of them"
            raise table.make_missing_column_error("responses", f"{advice} with --responses FILE.")
        if table is self._table:
            self._print_note(
                f"Judging `{column}`. To judge your own responses, use --responses FILE."
            )

    def _index_responses(self, response_table: Table, stack: contextlib.ExitStack) -> ResponseIndex:
        tables = self._table, response_table
        if all("id" in table.fields for table in tables):
            join_field = "id"
        elif all(table.fields & {"prompt", *CHAT_FIELDS} for table in tables):
            join_field = "prompt"
        else:
            table = self._table if "id" in response_table.fields else response_table
            advice = "Name its column with --column id=NAME."
            raise table.make_missing_column_error("id to join by", advice)
        # Beside the prompts' `prompt_id`, responses often have an `id` of their own.
        shared_ids = [name for name in self._table.id_columns if name in response_table.id_columns]
        for table in tables:
            if shared_ids and table.id_columns[0] != shared_ids[0]:
                table.mapping = {**table.mapping, "id": shared_ids[:1]}
        checks_prompts = "prompt" in response_table.mapping or "prompt" not in self._table.mapping
        index = ResponseIndex(response_table.source.name, join_field, checks_prompts)
        stack.callback(index.close)
        for row in response_table:
            try:
                if isinstance(row.value, StatusError):
                    raise row.value
                if row.failure:
                    raise row.failure
                index.add_row(row.value)
            except StatusError as error:
                self.unreadable_responses += 1
                if self.unreadable_responses <= MAX_REPORTED_PROBLEMS:
                    print_status(
                        f"invalid: {response_table.source.describe_location(row.line)}: {error}"
                    )
        if self.unreadable_responses:
            print_status(f"Left out {self.unreadable_responses:,} invalid records of {index.name}.")
        return index

    def _print_note(self, note: str) -> None:
        if note not in self._printed_notes:
            self._printed_notes.add(note)
            print_status(note)
