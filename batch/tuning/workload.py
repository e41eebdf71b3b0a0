"""Choose the records that every trial judges, fix their rubrics, and divide them into batches."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from rubricd.batch.comparison.prompts import hash_prompt
from rubricd.batch.dataset.dataset import Dataset
from rubricd.batch.dataset.examples import Example
from rubricd.batch.progress import print_status
from rubricd.batch.tuning.config import TuningConfig
from rubricd.client import Client
from rubricd.errors import InputError
from rubricd.rubrics import items, records
from rubricd.rubrics.errors import StatusError

# A request for `Client.stream`.
type Record = dict[str, Any]
# The generated rubrics, by the number of their record in the input.
type Rubrics = dict[str, list[dict[str, Any]]]

# Below these, no comparison can show equivalence.
MIN_PROMPT_COUNT, MIN_RESPONSE_COUNT = 20, 100
# A prompt with this many responses gets no more of its records.
_MAX_GROUP_SIZE = 64
RECOMMENDED_RESPONSE_COUNT = 600
# The objective gets this share of the records, in at least this many batches, since the variation
# between batches is the estimate of timing noise.
_OBJECTIVE_SHARE = 0.75
_MIN_OBJECTIVE_BATCH_COUNT = 6


@dataclass(frozen=True)
class Workload:
    """No prompt is in two batches, so no batch finds its prompts in the engine's prefix cache."""

    warm_up: list[Record]
    # Each is sent once the previous one has finished, as a trainer does.
    steps: list[list[Record]]
    # Larger batches, which keep the engine busy.
    bursts: list[list[Record]]


def select_examples(config: TuningConfig) -> list[Example]:
    """Returns the same sample of the usable records on every call, with a prompt's rows adjacent.

    It samples prompts and not records, which keeps groups whole where each row is one response.
    """
    with contextlib.ExitStack() as stack:
        dataset_config = dataclasses.replace(config.dataset, limit=None)
        dataset = Dataset(config.input_path, dataset_config, stack, rereads=True)
        quotas = _select_prompts(dataset, config)
        groups: dict[bytes, list[Example]] = {prompt_hash: [] for prompt_hash in quotas}
        for example in dataset:
            prompt_hash = hash_prompt(example)
            if quotas[prompt_hash] and not _find_problem(example, config):
                quotas[prompt_hash] -= 1
                groups[prompt_hash].append(example)
    examples = [example for group in groups.values() for example in group][: config.dataset.limit]
    _check_size(examples, f"{dataset.source.name} has")
    response_count = count_responses(examples)
    if response_count < RECOMMENDED_RESPONSE_COUNT:
        print_status(
            f"Warning: with fewer than {RECOMMENDED_RESPONSE_COUNT} responses, a noisy judge's "
            "candidates may all be rejected as undecided."
        )
    if response_count < (required_count := _count_step_responses(config)):
        print_status(
            f"Warning: --step-size {config.step_size} needs {required_count:,} responses. With "
            f"{response_count:,}, the steps are smaller, and may have a different winner."
        )
    return examples


def _select_prompts(dataset: Dataset, config: TuningConfig) -> Counter[bytes]:
    """Returns the number of records to take of each sampled prompt, in the order of the hashes."""
    record_counts, response_counts, problems = Counter[bytes](), Counter[bytes](), Counter[str]()
    for example in dataset:
        if problem := _find_problem(example, config):
            problems[problem] += 1
        elif response_counts[prompt_hash := hash_prompt(example)] < _MAX_GROUP_SIZE:
            record_counts[prompt_hash] += 1
            response_counts[prompt_hash] += example.size
    for problem, count in problems.most_common(3):
        print_status(f"Records left out: {count:,}, because {problem}.")
    sizes = record_counts if config.dataset.limit else response_counts
    remaining_count = config.dataset.limit or max(
        config.defaults.response_count, _count_step_responses(config)
    )
    quotas = Counter[bytes]()
    for prompt_hash in sorted(record_counts):
        if remaining_count <= 0 and len(quotas) >= 2 * MIN_PROMPT_COUNT:
            break
        quotas[prompt_hash] = record_counts[prompt_hash]
        remaining_count -= sizes[prompt_hash]
    return quotas


def _count_step_responses(config: TuningConfig) -> int:
    """The least input whose steps have `step_size` responses. 0 if they are not the objective."""
    step_count = _MIN_OBJECTIVE_BATCH_COUNT if config.objective == "step" else 0
    return round(step_count * config.step_size / _OBJECTIVE_SHARE)


def count_responses(examples: list[Example]) -> int:
    return sum(example.size for example in examples)


def fetch_rubrics(client: Client, examples: list[Example], config: TuningConfig) -> Rubrics:
    """Returns the stored or newly generated rubric of each example that has none."""
    pending = [example for example in examples if example.rubric is None]
    if not pending:
        return {}
    print_status(f"Getting the rubrics of {len(pending):,} records.")
    requests = [example.build_record() for example in pending]
    rubrics, problem = {}, ""
    for event in client.rubrics(requests, namespace=config.request.namespace):
        assert event.rubric
        if event.rubric.error:
            problem = f"{event.rubric.status}: {event.rubric.error.message}"
        else:
            rubrics[str(pending[event.position].number)] = event.rubric.items
    if problem:
        print_status(f"Left out {len(pending) - len(rubrics):,} records with no rubric: {problem}")
    _check_size(select_with_rubric(examples, rubrics), "rubrics exist for")
    return rubrics


def build_workload(examples: list[Example], rubrics: Rubrics, config: TuningConfig) -> Workload:
    """Every request carries its rubric, so no trial depends on the store or the generator."""
    examples = select_with_rubric(examples, rubrics)

    def build_request(example: Example) -> Record:
        request = example.build_record(config.request.thinking)
        assert isinstance(request, dict)
        return request | {"rubrics": example.rubric or rubrics[str(example.number)]}

    groups = [
        list(map(build_request, rows)) for _, rows in itertools.groupby(examples, hash_prompt)
    ]
    is_step = config.objective == "step"
    step_share = _OBJECTIVE_SHARE if is_step else 1 - _OBJECTIVE_SHARE
    boundary = round(len(groups) * step_share)
    step_count = round(count_responses(examples) * step_share / config.step_size)
    steps = _split(groups[:boundary], max(step_count, _MIN_OBJECTIVE_BATCH_COUNT if is_step else 1))
    bursts = _split(groups[boundary:], 1 if is_step else _MIN_OBJECTIVE_BATCH_COUNT)
    # The texts differ from their first character, so the warm-up caches only the judge's template.
    warm_up = [
        request
        | {
            "prompt": f"Warm-up {index}.",
            "responses": [f"Warm-up {i}. {text}" for i, text in enumerate(request["responses"])],
        }
        for index, request in enumerate(steps[0])
    ]
    return Workload(warm_up, steps, bursts)


def select_with_rubric(examples: list[Example], rubrics: Rubrics) -> list[Example]:
    return [example for example in examples if example.rubric or str(example.number) in rubrics]


def _split(groups: list[list[Record]], batch_count: int) -> list[list[Record]]:
    """Keeps the order, by which results are matched to records that share an id."""
    batch_count = min(batch_count, len(groups))
    offsets = (index * len(groups) // batch_count for index in range(batch_count + 1))
    return [
        [request for group in groups[start:end] for request in group]
        for start, end in itertools.pairwise(offsets)
    ]


def _find_problem(example: Example, config: TuningConfig) -> str | None:
    if example.failure:
        return str(example.failure)
    kind = items.TYPED  # what the generator writes
    if example.rubric is not None:
        try:
            rubric = items.validate_rubric(records.parse_rubric_items(example.rubric), "rubrics")
        except StatusError as error:
            return str(error)
        kind = items.get_rubric_kind(rubric.items)
    if kind != config.defaults.rubric_kind:
        actual = "none" if example.rubric is None else f"{kind} rubrics"
        expected = config.defaults.rubric_kind
        return f"{config.engine.family} judges {expected} rubrics, and these have {actual}"
    return None


def _check_size(examples: list[Example], subject: str) -> None:
    prompt_count, response_count = len(set(map(hash_prompt, examples))), count_responses(examples)
    if prompt_count < MIN_PROMPT_COUNT or response_count < MIN_RESPONSE_COUNT:
        raise InputError(
            f"{subject} {prompt_count:,} usable prompts with {response_count:,} responses. Tuning "
            f"needs at least {MIN_PROMPT_COUNT} prompts and {MIN_RESPONSE_COUNT} responses, and "
            f"{RECOMMENDED_RESPONSE_COUNT} responses for a noisy judge"
        )
