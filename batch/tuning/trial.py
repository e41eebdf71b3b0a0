"""One trial: judge the workload on a running engine, and time each batch."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import psutil

from rubricd.batch.config import RequestConfig
from rubricd.batch.progress import print_status
from rubricd.batch.tasks import Line
from rubricd.batch.tuning.config import Objective
from rubricd.batch.tuning.workload import Record, Workload
from rubricd.client import Client
from rubricd.errors import RubricdError
from rubricd.rubrics.results import Result

_PROGRESS_INTERVAL_SECONDS = 30


class TrialAbortedError(RubricdError):
    """The engine started, and then exited or failed on most of a batch."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    args: list[str]
    step_seconds: list[float]
    burst_seconds: list[float]
    step_response_count: int
    # Only those with a score.
    burst_response_count: int
    response_count: int
    failed_count: int
    forced_count: int
    # With the engine's start and the warm-up.
    total_seconds: float = 0.0

    def get_batch_seconds(self, objective: Objective) -> list[float]:
        return self.step_seconds if objective == "step" else self.burst_seconds

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def run_trial(
    client: Client, args: list[str], workload: Workload, request: RequestConfig
) -> tuple[Trial, list[Line]]:
    """Returns the measurements, and the lines that `rubricd score` would write."""
    processes = psutil.Process().children()
    _judge_batch(client, workload.warm_up, request)
    _check_processes(processes)
    batches = [*workload.steps, *workload.bursts]
    durations, batch_results = [], []
    progress_time = time.monotonic()
    for index, batch in enumerate(batches):
        start_time = time.monotonic()
        if start_time - progress_time > _PROGRESS_INTERVAL_SECONDS:
            progress_time = start_time
            print_status(f"Batch {index + 1} of {len(batches)}.")
        batch_results.append(_judge_batch(client, batch, request))
        durations.append(time.monotonic() - start_time)
        _check_processes(processes)
    step_count = len(workload.steps)
    results = [result for batch in batch_results for result in batch]
    step_response_count = sum(map(len, batch_results[:step_count]))
    trial = Trial(
        args=args,
        step_seconds=durations[:step_count],
        burst_seconds=durations[step_count:],
        step_response_count=step_response_count,
        burst_response_count=sum(not result.error for result in results[step_response_count:]),
        response_count=len(results),
        failed_count=sum(bool(result.error) for result in results),
        forced_count=sum(result.forced_verdict for result in results),
    )
    return trial, [result.to_dict() for result in results]


def _check_processes(processes: list[psutil.Process]) -> None:
    """The launcher restarts what exits and the jobs are retried, so no result shows a crash."""
    if not all(process.is_running() for process in processes):
        raise TrialAbortedError("an engine or another process of the service exited in the trial")


def _judge_batch(client: Client, batch: list[Record], request: RequestConfig) -> list[Result]:
    """Returns the results in input order."""
    events = client.stream(batch, results_only=True, **dataclasses.asdict(request))
    by_position = {(e.position, e.result.index): e.result for e in events if e.result}
    results = [by_position[position] for position in sorted(by_position)]
    outages = [result for result in results if result.status in ("unavailable", "deadline")]
    if len(outages) > len(results) / 2 and (error := outages[0].error):
        raise TrialAbortedError(
            f"{len(outages):,} of a batch's {len(results):,} responses failed: {error.message}"
        )
    return results
