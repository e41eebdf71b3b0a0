"""Host CPU per score through HTTP and through gRPC, on one service with a zero-latency model."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import aiohttp

from benchmarks.host_cpu import measure_interleaved
from benchmarks.scorers import Options, measure_cost, start_rubricd
from benchmarks.scripts import Backends, Scores
from benchmarks.simulator import Spec, start_simulation
from benchmarks.table import Row
from benchmarks.workloads import ONEPO, Record, make_batch
from tests.harness import Service, find_free_port

MAX_CPU_RATIO = 1.5

type ScoreFunction = Callable[[list[Record]], Scores]


class HttpScorer:
    """Sends concurrent requests on persistent connections, at most 64 as slime does."""

    def __init__(self, url: str) -> None:
        async def open_session() -> aiohttp.ClientSession:
            connector = aiohttp.TCPConnector(limit=64)
            return aiohttp.ClientSession(url, connector=connector, raise_for_status=True)

        self._runner = asyncio.Runner()
        self._session = self._runner.run(open_session())

    def score_records(self, records: list[Record]) -> Scores:
        replies = self._runner.run(self._post_all("/v1/score", records))
        return [result["score"] for reply in replies for result in reply["results"]]

    def score_samples(self, records: list[Record]) -> Scores:
        return self._runner.run(self._post_all("/v1/reward", records))

    def close(self) -> None:
        self._runner.run(self._session.close())
        self._runner.close()

    async def _post_all(self, path: str, bodies: list[Record]) -> list[Any]:
        async def post_body(body: Record) -> Any:
            async with self._session.post(f"{path}?thinking=false", json=body) as reply:
                return await reply.json()

        return await asyncio.gather(*map(post_body, bodies))


def measure_cpu_per_score(
    service: Service, score_records: ScoreFunction, batches: list[list[Record]]
) -> float:
    """The CPU seconds of the caller, the frontend and the worker, for one call per batch."""
    scores: Scores = []
    cost = measure_cost(
        lambda: scores.extend(score for batch in batches for score in score_records(batch)),
        service.list_process_tree(),
    )
    if None in scores:
        raise RuntimeError("a response was not scored")
    return cost.cpu / len(scores)


def split_records(records: list[Record]) -> list[Record]:
    """Returns one record per response, as a trainer with a per-sample reward function sends."""
    return [record | {"responses": [text]} for record in records for text in record["responses"]]


def measure(options: Options) -> list[Row]:
    workload, seeds = ONEPO.resize(options.size), itertools.count()
    address = f"127.0.0.1:{find_free_port()}"

    def make_step() -> list[Record]:
        return make_batch(workload, next(seeds), options.groups)

    with (
        start_simulation([Spec("huatuo", math.inf)]) as simulation,
        start_rubricd("huatuo", Backends(simulation.urls, []), 1, "--http-listen", address) as grpc,
        contextlib.closing(HttpScorer(f"http://{address}")) as http,
    ):

        def compare_with_grpc(
            name: str, score_records: ScoreFunction, make_batches: Callable[[], list[list[Record]]]
        ) -> Row:
            timers = [
                lambda _: measure_cpu_per_score(grpc.service, grpc.score, make_batches()),
                lambda _: measure_cpu_per_score(grpc.service, score_records, make_batches()),
            ]
            grpc_cpu, ratio = measure_interleaved(timers, options)
            return Row(
                f"Host CPU per score through {name}",
                f"at most {MAX_CPU_RATIO}x gRPC's",
                f"{ratio:.2f}x gRPC's {grpc_cpu * 1000:.2f} ms",
                ratio <= MAX_CPU_RATIO,
                True,
            )

        for scorer in (grpc.score, http.score_records):  # warm-up: the first calls import code
            scorer(make_step()[:1])
        return [
            compare_with_grpc(
                f"`/v1/score`, {workload.responses} responses at a time",
                http.score_records,
                lambda: [[record] for record in make_step()[: max(workload.prompts // 4, 1)]],
            ),
            compare_with_grpc(
                f"`/v1/score`, {workload.size:,} responses",
                http.score_records,
                lambda: [make_step()],
            ),
            compare_with_grpc(
                f"`/v1/reward`, {workload.size:,} responses, one per request on both sides",
                http.score_samples,
                lambda: [split_records(make_step())],
            ),
        ]
