"""Import a file's rubrics into the store. The whole file is validated before the first write."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from rubricd.batch.dataset.config import DatasetConfig
from rubricd.batch.dataset.dataset import Dataset
from rubricd.batch.dataset.examples import Example
from rubricd.batch.progress import MAX_REPORTED_PROBLEMS, print_status
from rubricd.client import Client
from rubricd.errors import InputError
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.rubrics.limits import MIB
from rubricd.rubrics.stored_rubrics import MAX_IMPORT_COUNT, parse_stored_rubric

# A batch is one transaction, during which a frontend's other lookups may wait.
_MAX_BATCH_BYTES = 4 * MIB


@dataclass
class ImportTotals:
    added_count: int = 0
    replaced_count: int = 0
    unchanged_count: int = 0
    # The input lines of the prompts that keep a different rubric.
    conflict_lines: list[int] = field(default_factory=list)


class RubricImport:
    """The constructor validates the file, and raises `InputError`. `stack` closes the file."""

    def __init__(self, path: str, config: DatasetConfig, stack: contextlib.ExitStack) -> None:
        self.dataset = Dataset(path, config, stack, rereads=True, needs_responses=False)
        # The records that have no rubric.
        self.skipped_count = 0
        # The size of each prompt's first record, by its number.
        self._byte_counts: dict[int, int] = {}
        self._validate_records()

    def execute(self, client: Client, namespace: str, replace: bool) -> ImportTotals:
        totals = ImportTotals()
        for batch in self._iterate_batches():
            pairs = [(example.prompt, example.rubric) for example in batch]
            reply = client.import_rubrics(pairs, replace=replace, namespace=namespace)
            totals.added_count += reply.added
            totals.replaced_count += reply.replaced
            totals.unchanged_count += reply.unchanged
            totals.conflict_lines += [batch[index].line for index in reply.conflicts]
        return totals

    def _validate_records(self) -> None:
        source, invalid_count = self.dataset.source, 0
        # By the hash of a prompt: the key of its rubric, and the line of its first record.
        first_records: dict[bytes, tuple[str, int]] = {}
        for example in self.dataset:
            try:
                if example.failure:
                    raise example.failure
                if example.rubric is None:
                    self.skipped_count += 1
                    continue
                stored = parse_stored_rubric(example.prompt, example.rubric)
                if (digest := _hash_prompt(stored)) not in first_records:
                    first_records[digest] = stored.rubric.key, example.line
                    self._byte_counts[example.number] = stored.ByteSize()
                key, line = first_records[digest]
                if key != stored.rubric.key:
                    problem = f"differs from that of line {line}, which has the same prompt"
                    raise InvalidError("rubrics", problem)
            except StatusError as error:
                invalid_count += 1
                if invalid_count <= MAX_REPORTED_PROBLEMS:
                    print_status(f"invalid: {source.describe_location(example.line)}: {error}")
        if invalid_count:
            problem = f"{source.name} has invalid records ({invalid_count:,})"
            raise InputError(f"{problem}, so nothing was imported")
        if not first_records:
            advice = "Name their column with --column rubrics=NAME."
            raise InputError(f"{source.name} has no rubrics. {advice}")

    def _iterate_batches(self) -> Iterator[list[Example]]:
        batch: list[Example] = []
        byte_count = 0
        for example in self.dataset:
            if example.number in self._byte_counts:
                batch.append(example)
                byte_count += self._byte_counts[example.number]
                if len(batch) == MAX_IMPORT_COUNT or byte_count >= _MAX_BATCH_BYTES:
                    yield batch
                    batch, byte_count = [], 0
        if batch:
            yield batch


def _hash_prompt(stored: api.StoredRubric) -> bytes:
    serialized = api.StoredRubric(messages=stored.messages).SerializeToString()
    return hashlib.blake2b(serialized, digest_size=16).digest()
