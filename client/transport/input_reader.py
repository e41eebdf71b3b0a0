"""Read a call's input into its pipeline, at most one window ahead of the caller."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from rubricd.client.transport.pipeline import RequestPipeline

# How long closing waits for a read in progress, so that the caller can then close the input.
STOP_TIMEOUT_SECONDS = 0.2


class InputReader:
    def resume(self) -> None:
        """Read while the pipeline has capacity. Called when the caller has taken every event."""
        raise NotImplementedError

    def stop(self) -> None:
        """Called after the pipeline has closed. Waits at most `STOP_TIMEOUT_SECONDS`."""

    async def stop_async(self) -> None:
        """`stop`, without blocking the event loop."""


class SequenceReader(InputReader):
    """Reads an input that cannot block, on the caller's thread."""

    def __init__(self, records: Iterable[Any], pipeline: RequestPipeline) -> None:
        self._records = iter(records)
        self._pipeline = pipeline

    def resume(self) -> None:
        pipeline = self._pipeline
        if pipeline.has_capacity:
            for record in self._records:
                pipeline.submit(record)
                if pipeline.has_events or not pipeline.has_capacity:
                    return
            pipeline.end_input()


class ThreadReader(InputReader):
    """Reads an input that may block, on a daemon thread, in a copy of the caller's context."""

    def __init__(self, records: Iterable[Any], pipeline: RequestPipeline) -> None:
        self._pipeline = pipeline
        self._resumed = threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._read_records, records),
            name="rubricd-input",
            daemon=True,
        )
        self._thread.start()

    def resume(self) -> None:
        self._resumed.set()

    def stop(self) -> None:
        # The garbage collector can close an abandoned call on the reader's own thread.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._resumed.set()
            self._thread.join(STOP_TIMEOUT_SECONDS)

    async def stop_async(self) -> None:
        if self._thread.is_alive():
            self._resumed.set()
            await asyncio.to_thread(self.stop)

    def _read_records(self, records: Iterable[Any]) -> None:
        pipeline = self._pipeline
        try:
            for record in records:
                pipeline.submit(record)
                while not (pipeline.has_capacity or pipeline.is_closed):
                    self._resumed.wait()
                    self._resumed.clear()
                if pipeline.is_closed:
                    return
        except BaseException as error:  # raised again on the caller's thread
            pipeline.end_input(error)
        else:
            pipeline.end_input()


class TaskReader(InputReader):
    """Reads an async iterable in a task on the caller's event loop."""

    def __init__(self, records: AsyncIterable[Any], pipeline: RequestPipeline) -> None:
        self._pipeline = pipeline
        self._resumed = asyncio.Event()
        self._task = asyncio.create_task(self._read_records(records), name="rubricd-input")

    def resume(self) -> None:
        self._resumed.set()

    async def stop_async(self) -> None:
        if self._task.cancel():
            await asyncio.wait([self._task], timeout=STOP_TIMEOUT_SECONDS)

    async def _read_records(self, records: AsyncIterable[Any]) -> None:
        pipeline = self._pipeline
        try:
            async for record in records:
                pipeline.submit(record)
                if pipeline.is_closed:  # the input suppressed the cancellation
                    return
                if pipeline.has_events:  # an input that never awaits must not delay them
                    await asyncio.sleep(0)
                while not pipeline.has_capacity:
                    await self._resumed.wait()
                    self._resumed.clear()
        except BaseException as error:  # raised again in the caller's task
            pipeline.end_input(error)
        else:
            pipeline.end_input()


def start_reader(records: Iterable[Any], pipeline: RequestPipeline) -> InputReader:
    if isinstance(records, Mapping):
        raise TypeError("records must be an iterable of records, got a single record")
    if isinstance(records, list | tuple):
        return SequenceReader(records, pipeline)
    return ThreadReader(records, pipeline)
