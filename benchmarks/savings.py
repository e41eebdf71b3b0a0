"""Tokens that rubricd saves: generated ones, and those that a general judge prefills."""

import contextlib
import math
import random
import tempfile
from collections import Counter
from collections.abc import Iterator

from benchmarks.scorers import Options, RubricdScorer, Scorer, open_script, start_rubricd
from benchmarks.scripts import Backends, Direct
from benchmarks.simulator import Spec, start_simulation
from benchmarks.table import Row
from benchmarks.workloads import GRPO, ONEPO, Record, generate_text, make_batch
from tests.harness import Service

ITEM_COUNT = 11
MIN_PREFILL_RATIO = 5
# Finite, because only a running engine has a prefix cache. The token counts do not depend on it.
TIME_SCALE = 100


def count_generated_tokens(use_rubricd: bool, batches: list[list[Record]]) -> list[int]:
    """Return the generated token count for each batch. Each batch gets a new scorer process."""
    token_counts = []
    with (
        tempfile.TemporaryDirectory() as directory,
        start_simulation([Spec("rever", math.inf)]) as simulation,
    ):
        backends = Backends(simulation.urls, simulation.urls)

        @contextlib.contextmanager
        def start_scorer() -> Iterator[Scorer]:
            store = "--store", f"sqlite:///{directory}/rubrics.db"
            with (
                start_rubricd("rever", backends, 1, *store)
                if use_rubricd
                else open_script(Direct, backends) as instance
            ):
                yield instance

        for records in batches:
            before = simulation.get_totals()["generated_tokens"]
            with start_scorer() as scorer:
                scorer.score(records)
            token_counts.append(simulation.get_totals()["generated_tokens"] - before)
    return token_counts


def count_judge_tokens(protocol: str, records: list[Record]) -> Counter[str]:
    """Return a new simulated Qwen3-8B engine's totals after `protocol` has judged `records`."""
    with (
        start_simulation([Spec("huatuo", TIME_SCALE)]) as simulation,
        Service("--judge", protocol, "--judge-url", *simulation.urls) as service,
    ):
        RubricdScorer(service).score(records)
        return simulation.get_totals()


def measure_prefill(options: Options) -> list[Row]:
    """The baseline is all the prompt tokens of `per_item`, as if the engine had no cache."""
    records = make_batch(ONEPO.resize(options.size / 8), 0, options.groups)
    rng = random.Random(0)
    for record in records:
        criteria = [generate_text(rng, 140) for _ in range(ITEM_COUNT)]
        record["rubrics"] = [{"criterion": criterion, "points": 5} for criterion in criteria]
    all_items, per_item = (count_judge_tokens(name, records) for name in ("all_items", "per_item"))
    token_counts = {
        "`all_items`": all_items["prefilled_tokens"],
        "`all_items` without a prefix cache": all_items["prompt_tokens"],
        "`per_item`": per_item["prefilled_tokens"],
    }
    return [
        Row(
            f"Tokens prefilled for {ITEM_COUNT} items: {case}",
            f"{MIN_PREFILL_RATIO}x fewer than one uncached call per item",
            f"{per_item['prompt_tokens'] / token_count:.1f}x fewer",
            per_item["prompt_tokens"] >= MIN_PREFILL_RATIO * token_count,
            True,
        )
        for case, token_count in token_counts.items()
    ]


def measure(options: Options) -> list[Row]:
    return [*measure_generation(options), *measure_prefill(options)]


def measure_generation(options: Options) -> list[Row]:
    first, second = (make_batch(GRPO.resize(options.size), seed, options.groups) for seed in (0, 1))
    with_duplicates = [
        record | {"responses": record["responses"][:4] + record["responses"][:2]}
        for record in first
    ]
    second_run = [new | {"prompt": old["prompt"]} for old, new in zip(first, second, strict=True)]
    cases = ["a step in which 2 of each 6 rollouts repeat another", "a second run on its prompts"]
    rubricd_counts, script_counts = (
        count_generated_tokens(use_rubricd, [with_duplicates, second_run])
        for use_rubricd in (True, False)
    )
    return [
        Row(
            f"Tokens generated, rubrics included: {case}",
            "fewer than the script",
            f"{rubricd_count / script_count:.2f}x the script's",
            rubricd_count < script_count,
            True,
        )
        for case, rubricd_count, script_count in zip(
            cases, rubricd_counts, script_counts, strict=True
        )
    ]
