"""The client for asyncio. It belongs to no event loop, so any number of them can share one."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from rubricd.client.sync_client import (
    Client,
    extract_ranking,
    extract_rubric,
    make_records,
    select_goal,
    sort_results,
)
from rubricd.client.transport.input_reader import TaskReader, start_reader
from rubricd.client.transport.pipeline import RequestPipeline
from rubricd.protos import api_pb2 as api
from rubricd.rubrics.requests import (
    PendingRecord,
    PendingRubricRecord,
    PendingScoreRecord,
    RequestOptions,
)
from rubricd.rubrics.results import Event, Ranking, Result, Rubric

Events = AsyncGenerator[Event, None]
Records = Iterable[Any] | AsyncIterable[Any]


class AsyncClient:
    """`Client`'s arguments and methods, to be awaited. Cancelling a call aborts its work.

    `stream` and `rubrics` also take async iterables. A blocking iterable never blocks the loop.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        **settings: str | float | os.PathLike[str] | None,
    ) -> None:
        self._client = Client(address, **settings)  # type: ignore[arg-type]  # Client checks them

    async def score(
        self,
        prompt: Any,
        responses: Sequence[Any],
        *,
        rubric: Any = None,
        samples: int | None = None,
        thinking: bool | None = None,
        namespace: str | None = None,
        timeout: float | None = None,
        reference: str | None = None,
        judge: str | None = None,
        run: str | None = None,
        step: int | None = None,
    ) -> list[Result]:
        options = RequestOptions(
            samples,
            thinking,
            namespace,
            timeout,
            results_only=True,
            judge=judge,
            run=run,
            step=step,
        )
        return sort_results(
            await self._collect_events(
                PendingScoreRecord, make_records(prompt, responses, rubric, reference), options
            )
        )

    async def rank(
        self,
        prompt: Any,
        responses: Sequence[Any],
        *,
        pairs: bool = False,
        rubric: Any = None,
        samples: int | None = None,
        thinking: bool | None = None,
        namespace: str | None = None,
        timeout: float | None = None,
        reference: str | None = None,
        judge: str | None = None,
        run: str | None = None,
        step: int | None = None,
    ) -> Ranking:
        options = RequestOptions(
            samples,
            thinking,
            namespace,
            timeout,
            True,
            select_goal(True, pairs),
            judge=judge,
            run=run,
            step=step,
        )
        return extract_ranking(
            await self._collect_events(
                PendingScoreRecord, make_records(prompt, responses, rubric, reference), options
            )
        )

    def stream(
        self,
        records: Records,
        *,
        samples: int | None = None,
        thinking: bool | None = None,
        namespace: str | None = None,
        timeout: float | None = None,
        results_only: bool = False,
        rank: bool = False,
        pairs: bool = False,
        judge: str | None = None,
        run: str | None = None,
        step: int | None = None,
    ) -> Events:
        options = RequestOptions(
            samples,
            thinking,
            namespace,
            timeout,
            results_only,
            select_goal(rank, pairs),
            judge=judge,
            run=run,
            step=step,
        )
        return self._iterate_events(PendingScoreRecord, records, options)

    async def rubric(
        self,
        prompt: Any,
        *,
        generate: bool = True,
        namespace: str | None = None,
        timeout: float | None = None,
    ) -> Rubric:
        options = RequestOptions(namespace=namespace, timeout=timeout, lookup_only=not generate)
        return extract_rubric(
            await self._collect_events(PendingRubricRecord, [{"prompt": prompt}], options)
        )

    def rubrics(
        self,
        records: Records,
        *,
        generate: bool = True,
        background: bool = False,
        namespace: str | None = None,
        timeout: float | None = None,
    ) -> Events:
        options = RequestOptions(
            namespace=namespace, timeout=timeout, lookup_only=not generate, background=background
        )
        return self._iterate_events(PendingRubricRecord, records, options)

    async def prefetch(
        self, prompts: Iterable[Any], *, namespace: str | None = None
    ) -> Future[int]:
        return await asyncio.to_thread(self._client.prefetch, prompts, namespace=namespace)

    async def stored_rubrics(
        self, *, namespace: str | None = None, key: str | None = None
    ) -> AsyncGenerator[tuple[list[dict[str, str]], Rubric], None]:
        stored = self._client.stored_rubrics(namespace=namespace, key=key)
        while entry := await asyncio.to_thread(lambda: next(stored, None)):
            yield entry

    async def import_rubrics(
        self,
        rubrics: Iterable[tuple[Any, Any]],
        *,
        replace: bool = False,
        namespace: str | None = None,
    ) -> api.ImportRubricsReply:
        return await asyncio.to_thread(
            self._client.import_rubrics, rubrics, replace=replace, namespace=namespace
        )

    async def delete_rubric(self, prompt: Any, *, namespace: str | None = None) -> bool:
        return await asyncio.to_thread(self._client.delete_rubric, prompt, namespace=namespace)

    async def delete_namespace(self, namespace: str) -> int:
        return await asyncio.to_thread(self._client.delete_namespace, namespace)

    async def info(self) -> api.InfoReply:
        return await asyncio.to_thread(self._client.info)

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _collect_events(
        self, record_type: type[PendingRecord], records: list[Any], options: RequestOptions
    ) -> list[Event]:
        return [event async for event in self._iterate_events(record_type, records, options)]

    async def _iterate_events(
        self, record_type: type[PendingRecord], records: Records, options: RequestOptions
    ) -> Events:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()

        def wake_caller() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ready.set)

        pipeline = RequestPipeline(self._client._connection, record_type, options, wake_caller)
        reader = (
            TaskReader(records, pipeline)
            if isinstance(records, AsyncIterable)
            else start_reader(records, pipeline)
        )
        events = pipeline.iterate_events(reader.resume)
        try:
            for event in events:
                if event:
                    yield event
                else:
                    await ready.wait()
                    ready.clear()
        finally:
            events.close()
            await reader.stop_async()
