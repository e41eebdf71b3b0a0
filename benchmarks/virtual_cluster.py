"""Simulated engines behind the worker's real `Replica` class, on a virtual clock.

There are no sockets and no host time, so a run is deterministic whatever the machine's load.
"""

import asyncio
import contextlib
import random
import selectors
import zlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple
from unittest import mock

import orjson

from benchmarks.engine import (
    CHARACTERS_PER_TOKEN,
    Engine,
    Profile,
    Sequence,
    count_tokens,
    run_shared_gpu,
)
from rubricd.workers.inference import pool, replica

TICK_SECONDS = 0.02
# The range of draft acceptance rates over the judgments.
ACCEPTANCE_RATES = (0.6, 0.9)


class Scenario(NamedTuple):
    # The GPU of each replica. Replicas on the same one share it.
    gpu_indexes: tuple[int, ...] = (0, 1, 2, 3)
    # The relative speed of a GPU, from its index and the training step.
    get_speed: Callable[[int, int], float] = lambda gpu_index, step: 1
    draft_tokens: tuple[int, ...] = (0, 0, 0, 0)
    # The acceptance rate of a worker's timing call, whose text is unlike a judgment's.
    timing_acceptance_rate: float = 0.75
    # The mean idle seconds between the batches of another model on GPU 0. None is no such model.
    neighbor_idle_seconds: float | None = None


class VirtualClockSelector(selectors.SelectSelector):
    """Advances `now` instead of blocking."""

    now = 1000.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "every task is blocked"
        self.now += timeout
        return []


def run_on_virtual_clock[T](coroutine: Coroutine[Any, Any, T]) -> T:
    selector = VirtualClockSelector()
    with mock.patch("time.monotonic", lambda: selector.now):
        return asyncio.run(coroutine, loop_factory=lambda: asyncio.SelectorEventLoop(selector))


class VirtualCluster:
    def __init__(self, scenario: Scenario, profile: Profile, seed: int, owner: str) -> None:
        """`owner` is the `owned_by` of /v1/models. A worker times only engines that it knows."""
        self.step = 0
        self.engines_by_url = {
            f"http://replica-{index}/v1": Engine(profile, draft_tokens)
            for index, draft_tokens in enumerate(scenario.draft_tokens)
        }
        self._scenario = scenario
        self._owner = owner
        self._rng = random.Random(seed)
        self._neighbor = Engine(profile)
        self._engines_by_gpu = {0: [self._neighbor]}
        for index, engine in zip(scenario.gpu_indexes, self.engines_by_url.values(), strict=True):
            self._engines_by_gpu.setdefault(index, []).append(engine)
        self._futures: dict[Sequence, asyncio.Future[None]] = {}

    @contextlib.contextmanager
    def intercept_requests(self) -> Iterator[None]:
        async def resolve_addresses(url: str) -> list[str]:
            return [url]

        async def send_request(target: Any, path: str, content: bytes | None, _: Any) -> bytes:
            return await self._answer_request(self.engines_by_url[target.address], path, content)

        with (
            mock.patch.object(pool, "resolve_addresses", resolve_addresses),
            mock.patch.object(replica, "open_client", lambda *_: None),
            mock.patch.object(replica.Replica, "_request", send_request),
        ):
            yield

    async def run_gpus(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for index, engines in self._engines_by_gpu.items():
                seconds = TICK_SECONDS * self._scenario.get_speed(index, self.step)
                for sequence in run_shared_gpu(engines, seconds):
                    if not (future := self._futures[sequence]).done():
                        future.set_result(None)

    async def run_neighbor(self) -> None:
        """Generates batches of 40 outputs of 2,000 tokens, as a rubric generator does."""
        while (idle_seconds := self._scenario.neighbor_idle_seconds) is not None:
            await asyncio.sleep(self._rng.uniform(0, 2 * idle_seconds))
            batch = [Sequence("prompt", "four" * 2000) for _ in range(40)]
            await asyncio.gather(*(self._generate_output(self._neighbor, item) for item in batch))

    async def _generate_output(self, engine: Engine, sequence: Sequence) -> None:
        engine.add(sequence)
        self._futures[sequence] = asyncio.get_running_loop().create_future()
        try:
            await self._futures[sequence]
        finally:
            engine.abort(sequence)
            del self._futures[sequence]

    async def _answer_request(self, engine: Engine, path: str, content: bytes | None) -> bytes:
        if path == "/models":
            return orjson.dumps({"data": [{"id": "judge", "owned_by": self._owner}]})
        if content is None:
            return engine.format_metrics().encode()
        body = orjson.loads(content)
        if path == "/completions":
            output = "." * CHARACTERS_PER_TOKEN * body["max_tokens"]
            rate = self._scenario.timing_acceptance_rate
        else:
            output, (low, high) = body["output"], ACCEPTANCE_RATES
            rate = low + (high - low) * zlib.crc32(output.encode()) / 2**32
        await self._generate_output(engine, Sequence(body["prompt"], output, rate))
        return orjson.dumps({"usage": {"completion_tokens": count_tokens(output)}})
