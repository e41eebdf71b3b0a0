"""Match the responses of two result files, and arrange their scores and verdicts in arrays."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rubricd.batch.comparison.equivalence import MIN_GROUP_COUNT, Floats, Indexes
from rubricd.batch.comparison.prompts import PromptHashes
from rubricd.batch.comparison.result_file import Criterion, ResponseKey, ResultFile
from rubricd.errors import InputError

# The size of the groups that are formed from prompts with a single response.
_POOLED_GROUP_SIZE = 4
# More single-response records than this under one rubric are taken to be different prompts.
_MAX_RUBRIC_GROUP_SIZE = 64


class Side(NamedTuple):
    """One file's values for the paired responses."""

    # By response and sample.
    scores: Floats
    # For each cell, the share of samples in which the item is met.
    met_shares: Floats

    @property
    def sample_count(self) -> int:
        return int(self.scores.shape[1])


@dataclass(frozen=True, kw_only=True)
class Pairing:
    """The responses that both files scored under one rubric, sorted by group.

    A cell is one rubric item of one response.
    """

    keys: list[ResponseKey]
    groups: Indexes
    group_count: int
    # Whether the groups are arbitrary sets of prompts, because each prompt has one response.
    is_pooled: bool
    a: Side
    b: Side
    criteria: list[Criterion]
    cell_responses: Indexes
    cell_criteria: Indexes
    # Equal for the cells of one item in one group.
    cell_items: Indexes
    # By record: the responses that both files judged, and how many more are unscorable in B.
    judged_counts: Floats
    unscorable_differences: Floats
    # The responses that are not paired, by cause.
    excluded: dict[str, int]


def pair_results(a: ResultFile, b: ResultFile, prompt_hashes: PromptHashes) -> Pairing:
    """Raises `InputError` if no response has a score under one rubric in both files.

    A record that is not in `prompt_hashes` is taken to share its prompt with those of its id.
    """
    shared_keys = sorted(a.responses.keys() & b.responses.keys())
    excluded = Counter(
        only_in_a=len(a.responses) - len(shared_keys),
        only_in_b=len(b.responses) - len(shared_keys),
        failed=0,
        unscorable=0,
        different_rubric=0,
        unreadable=a.unreadable_count + b.unreadable_count,
    )
    judged_counts: Counter[str] = Counter()
    unscorable_differences: Counter[str] = Counter()
    records: defaultdict[tuple[bytes | str, str], list[ResponseKey]] = defaultdict(list)
    for key in shared_keys:
        first, second = a.responses[key], b.responses[key]
        if not {first.status, second.status} <= {"ok", "unscorable"}:
            excluded["failed"] += 1
            continue
        judged_counts[key.record_id] += 1
        if not (first.scores and second.scores):
            excluded["unscorable"] += 1
            unscorable_differences[key.record_id] += bool(first.scores) - bool(second.scores)
        elif first.rubric_key != second.rubric_key or (
            len(a.rubrics[first.rubric_key]) != len(b.rubrics[first.rubric_key])
        ):
            excluded["different_rubric"] += 1
        else:
            prompt = prompt_hashes.get(key.record_key, key.record_id)
            records[prompt, first.rubric_key].append(key)
    if not records:
        raise InputError(_describe_mismatch(a, b, excluded))

    record_groups = list(records.values())
    if not any(keys[0].record_key in prompt_hashes for keys in record_groups):
        record_groups = _group_by_rubric(record_groups, a)
    groups, is_pooled = _pool_single_responses(record_groups)
    keys = list(itertools.chain.from_iterable(groups))
    group_indexes = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    criterion_indexes: dict[Criterion, int] = {}
    criteria_by_rubric = {
        rubric_key: [criterion_indexes.setdefault(item, len(criterion_indexes)) for item in rubric]
        for rubric_key, rubric in sorted(a.rubrics.items())
    }
    response_criteria = [criteria_by_rubric[a.responses[key].rubric_key] for key in keys]
    item_counts = np.array([len(criteria) for criteria in response_criteria])
    cell_responses = np.repeat(np.arange(len(keys)), item_counts)
    cell_criteria = np.fromiter(itertools.chain.from_iterable(response_criteria), np.intp)
    item_codes = group_indexes[cell_responses] * len(criterion_indexes) + cell_criteria
    return Pairing(
        keys=keys,
        groups=group_indexes,
        group_count=len(groups),
        is_pooled=is_pooled,
        a=_build_side(a, keys),
        b=_build_side(b, keys),
        criteria=list(criterion_indexes),
        cell_responses=cell_responses,
        cell_criteria=cell_criteria,
        cell_items=np.unique(item_codes, return_inverse=True)[1],
        judged_counts=np.array(list(judged_counts.values()), float),
        unscorable_differences=np.array([unscorable_differences[i] for i in judged_counts], float),
        excluded=dict(excluded),
    )


def _group_by_rubric(records: list[list[ResponseKey]], file: ResultFile) -> list[list[ResponseKey]]:
    """Where the input has one row per response, recognizes the rows of a prompt by their rubric."""
    groups = [record for record in records if len(record) > 1]
    by_rubric: defaultdict[str, list[ResponseKey]] = defaultdict(list)
    for key in (record[0] for record in records if len(record) == 1):
        by_rubric[file.responses[key].rubric_key].append(key)
    for keys in by_rubric.values():
        if len(by_rubric) > 1 and 1 < len(keys) <= _MAX_RUBRIC_GROUP_SIZE:
            groups.append(keys)
        else:
            groups += ([key] for key in keys)
    return groups


def _pool_single_responses(
    prompts: list[list[ResponseKey]],
) -> tuple[list[list[ResponseKey]], bool]:
    """Returns the groups, and whether the responses to different prompts had to be pooled."""
    groups = [keys for keys in prompts if len(keys) > 1]
    single_keys = [keys[0] for keys in prompts if len(keys) == 1]
    if len(groups) >= MIN_GROUP_COUNT or len(single_keys) <= len(groups):
        return groups + [[key] for key in single_keys], False
    pooled = itertools.batched(single_keys, _POOLED_GROUP_SIZE, strict=False)
    return groups + [list(batch) for batch in pooled], True


def _build_side(file: ResultFile, keys: list[ResponseKey]) -> Side:
    """Uses the same number of samples of every response."""
    responses = [file.responses[key] for key in keys]
    sample_count = min(len(response.scores) for response in responses)
    item_counts = [len(response.verdicts) // len(response.scores) for response in responses]
    met_counts = np.zeros(sum(item_counts))
    for sample in range(sample_count):
        verdicts = b"".join(
            response.verdicts[sample * item_count : (sample + 1) * item_count]
            for response, item_count in zip(responses, item_counts, strict=True)
        )
        met_counts += np.frombuffer(verdicts, np.uint8)
    scores = np.array([response.scores[:sample_count] for response in responses])
    return Side(scores, met_counts / sample_count)


def _describe_mismatch(a: ResultFile, b: ResultFile, excluded: Counter[str]) -> str:
    names = f"{a.name} and {b.name}"
    if excluded["different_rubric"]:
        return (
            f"{names} have a different rubric for every shared id. Either their inputs differ, or "
            "each run generated its own rubrics: score one input with one --store and --namespace"
        )
    if excluded["failed"] or excluded["unscorable"]:
        return f"no response has a score in both {names}; run `rubricd score` again to retry them"
    first_a, first_b = (next(iter(file.responses)).record_id[:80] for file in (a, b))
    return (
        f"{names} share no id and index, so they are not results of one input "
        f"(their first ids are {first_a!r} and {first_b!r})"
    )
