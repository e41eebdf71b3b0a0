"""Match results to the records of their input, since a result does not name its prompt."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator

from rubricd.batch.comparison.result_file import RecordKey, format_record_id
from rubricd.batch.dataset.examples import Example

type PromptHashes = dict[RecordKey, bytes]


def iterate_keyed_examples(examples: Iterable[Example]) -> Iterator[tuple[RecordKey, Example]]:
    """`examples` must be in the order of their results, which matters where ids repeat."""
    occurrences: Counter[str] = Counter()
    for example in examples:
        record_id = format_record_id(example.id)
        yield (record_id, occurrences[record_id]), example
        occurrences[record_id] += 1


def hash_prompt(example: Example) -> bytes:
    text = json.dumps(example.prompt, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def hash_prompts(examples: Iterable[Example]) -> PromptHashes:
    return {key: hash_prompt(example) for key, example in iterate_keyed_examples(examples)}
