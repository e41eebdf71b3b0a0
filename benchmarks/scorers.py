"""A common interface to rubricd and the baseline scripts, and cost measurement for a batch."""

import contextlib
import dataclasses
import os
import tempfile
import time
import venv
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from benchmarks import scripts
from benchmarks.scripts import Backends, Scores
from benchmarks.workloads import Group, Record
from tests.harness import Service


@dataclasses.dataclass(frozen=True)
class Options:
    # `size` multiplies each workload's default size. `steps` is the number of training steps.
    size: float = 1
    steps: int = 2
    # Multiplies every time scale.
    time_scale_factor: float = 1
    groups: Sequence[Group] = ()
    # Real replicas by judge name. They replace the simulated ones.
    real_backends: dict[str, Backends] = dataclasses.field(default_factory=dict)


class Scorer(Protocol):
    def prefetch(self, records: list[Record]) -> None: ...

    def score(self, records: list[Record]) -> Scores: ...


class RubricdScorer:
    def __init__(self, service: Service) -> None:
        self.service = service

    def prefetch(self, records: list[Record]) -> None:
        prompts = [record["prompt"] for record in records if "rubrics" not in record]
        self.service.client.prefetch(prompts).result()

    def score(self, records: list[Record]) -> Scores:
        events = self.service.client.stream(records, thinking=False, results_only=True)
        results = {(event.position, event.index): event.result for event in events if event.result}
        for result in results.values():
            if result.error and result.status != "unscorable":
                raise RuntimeError(f"rubricd could not score a response: {result.error.message}")
        return [results[key].score for key in sorted(results)]


def build_backend_flags(judge: str, backends: Backends) -> list[str]:
    url_flag = "--judge-url" if judge == "rever" else "--grader-url"
    pairs = [(url_flag, url) for url in backends.judges]
    pairs += [("--rubric-url", url) for url in backends.generators]
    return [*(flag for pair in pairs for flag in pair), "--rever-prompts", backends.rever_prompts]


@contextlib.contextmanager
def start_rubricd(
    judge: str, backends: Backends, workers: int = 3, *extra_flags: str
) -> Iterator[RubricdScorer]:
    """Run `rubricd serve` with its defaults plus `extra_flags`."""
    flags = [*build_backend_flags(judge, backends), "--workers", workers, *extra_flags]
    with Service(*flags, env={"RUBRICD_API_KEY": backends.api_key}, workers=workers) as service:
        yield RubricdScorer(service)


def open_script(
    script_class: type[scripts.Script],
    backends: Backends,
    python: str | None = None,
    least_in_flight: bool = False,
    threads: int = scripts.THREADS_PER_REPLICA,
) -> contextlib.AbstractContextManager[scripts.Script]:
    return contextlib.closing(script_class(backends, python, least_in_flight, threads))


@cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rubricd-benchmark-")


@cache
def get_bare_python() -> str:
    """Return this Python in an empty virtual environment, which minimizes start-up time."""
    directory = Path(_get_temporary_directory().name, "bare")
    venv.create(directory, symlinks=True)
    return str(directory / "bin" / "python")


class Cost(NamedTuple):
    seconds: float
    cpu: float


def measure_cost(function: Callable[[], object], processes: Sequence[psutil.Process] = ()) -> Cost:
    """Measure `function`. CPU time covers this process, `processes` and their reaped children."""

    def read_counters() -> Cost:
        process_seconds = [sum(process.cpu_times()[:4]) for process in processes]
        own_seconds = time.process_time() + sum(os.times()[2:4])
        return Cost(time.monotonic(), own_seconds + sum(process_seconds))

    before = read_counters()
    function()
    return Cost(*(end - start for end, start in zip(read_counters(), before, strict=True)))


def measure_scoring_cost(scorer: Scorer, records: list[Record]) -> tuple[Cost, Scores]:
    scores: Scores = []
    process_tree = scorer.service.list_process_tree() if isinstance(scorer, RubricdScorer) else []
    return measure_cost(lambda: scores.extend(scorer.score(records)), process_tree), scores
