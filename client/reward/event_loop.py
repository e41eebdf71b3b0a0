"""Runs coroutines concurrently, and for trainers that call a reward function synchronously."""

import asyncio
import functools
import threading
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from rubricd.client.transport.channel import ensure_grpc_usable

T = TypeVar("T")


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs `coroutine` to completion, even if this thread has a running loop, as in a notebook."""
    try:
        ensure_grpc_usable()  # the loop's thread does not survive a fork either
    except RuntimeError:
        coroutine.close()
        raise
    future = asyncio.run_coroutine_threadsafe(coroutine, _get_background_loop())
    try:
        return future.result()
    finally:
        future.cancel()


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Raises the first exception itself, where a task group would wrap it, and cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@functools.cache
def _get_background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rubricd-rewards", daemon=True).start()
    return loop
