"""Choose the records of a trial run."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator

from rubricd.batch.dataset.examples import Example


def get_stratum(example: Example) -> str:
    """Returns its subset, else HealthBench's theme, else which response is preferred."""
    tags = example.fields.get("example_tags")
    themes = (
        [tag for tag in tags if str(tag).startswith("theme:")] if isinstance(tags, list) else []
    )
    return example.subset or str(themes[0] if themes else example.preferred)


def select_sample(stratum_sizes: Counter[str], limit: int) -> set[tuple[str, int]]:
    """Returns (stratum, index) pairs: one of each stratum, and then in proportion to their sizes.

    The selection is the same on every run, and a higher limit only adds to it.
    """

    def iterate_priorities() -> Iterator[tuple[float, int, str]]:
        for stratum, size in stratum_sizes.items():
            for selected_count in range(min(size, limit)):
                priority = (selected_count + 0.5) / size if selected_count else 0
                yield priority, -size, stratum

    quotas = Counter(stratum for *_, stratum in heapq.nsmallest(limit, iterate_priorities()))
    return {
        (stratum, index)
        for stratum, quota in quotas.items()
        for index in heapq.nsmallest(quota, range(stratum_sizes[stratum]), key=_hash_index)
    }


def _hash_index(index: int) -> bytes:
    return hashlib.sha256(str(index).encode()).digest()
