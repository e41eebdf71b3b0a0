"""An asyncio interface to `SqlStore`, with a thread pool, batched lookups and retries."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import structlog
from sqlalchemy.exc import SQLAlchemyError

from rubricd.backoff import iterate_delays
from rubricd.rubrics.errors import UnavailableError
from rubricd.runtime import metrics
from rubricd.server.store.sql_store import LookupResult, SqlStore, describe_error

log = structlog.get_logger()

QUERY_TIMEOUT = 10.0
MAX_BATCH_SIZE = 500
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.1, 1.0


class _PendingLookup(NamedTuple):
    key: str
    claim: bool
    is_urgent: bool


class AsyncStore:
    def __init__(self, store: SqlStore, retry_seconds: float) -> None:
        self.store = store
        self._retry_seconds = retry_seconds
        self._executor = ThreadPoolExecutor(1 if store.is_sqlite else 4, "store")
        self._lookups: dict[asyncio.Future[LookupResult], _PendingLookup] = {}
        self._lookup_pending = asyncio.Event()
        # Prevents renewal from releasing a claim that is committed but not yet known to its lookup.
        self.claim_lock = asyncio.Lock()

    async def call_with_retry[T](self, method: Callable[..., T], *args: Any) -> T:
        """Calls a `SqlStore` method. Raises `UnavailableError` after `retry_seconds` of errors."""
        return await self._retry(lambda: self.call_once(method, *args))

    async def find_rubric(self, key: str, claim: bool, is_urgent: bool) -> LookupResult:
        """Looks up `key` in one `SqlStore.find_rubrics` query with all concurrent lookups."""

        async def join_batch() -> LookupResult:
            future = asyncio.get_running_loop().create_future()
            self._lookups[future] = _PendingLookup(key, claim, is_urgent)
            self._lookup_pending.set()
            try:
                result: LookupResult = await future
                return result
            finally:
                self._lookups.pop(future, None)

        return await self._retry(join_batch)

    async def run_batches(self) -> None:
        while await self._lookup_pending.wait():
            batch = dict(itertools.islice(self._lookups.items(), MAX_BATCH_SIZE))
            for future in batch:
                del self._lookups[future]
            if not self._lookups:
                self._lookup_pending.clear()
            keys = {lookup.key for lookup in batch.values()}
            claim_keys = {lookup.key for lookup in batch.values() if lookup.claim}
            urgent_keys = {lookup.key for lookup in batch.values() if lookup.is_urgent}
            try:
                async with self.claim_lock:
                    result = await self.call_once(
                        self.store.find_rubrics, keys, claim_keys, urgent_keys
                    )
            except ConnectionError as error:
                for future in batch:
                    if not future.done():
                        future.set_exception(ConnectionError(*error.args))
            else:
                for future in batch:
                    if not future.done():
                        future.set_result(result)

    async def call_once[T](self, method: Callable[..., T], *args: Any) -> T:
        """Calls a `SqlStore` method. Raises `ConnectionError` on a database error or timeout."""
        try:
            async with asyncio.timeout(QUERY_TIMEOUT):
                return await asyncio.get_running_loop().run_in_executor(
                    self._executor, method, *args
                )
        except (SQLAlchemyError, TimeoutError) as error:
            reason = describe_error(error) or f"query exceeded timeout={QUERY_TIMEOUT:g} s"
            metrics.STORE_ERRORS.inc()
            log.warning("store query failed", reason=reason)
            raise ConnectionError(reason) from None

    def close(self) -> None:
        self._executor.submit(self.store.close)
        self._executor.shutdown(wait=False)

    async def _retry[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        deadline = time.monotonic() + self._retry_seconds
        delays = iterate_delays(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        while True:
            try:
                return await operation()
            except ConnectionError as error:
                if time.monotonic() >= deadline:
                    raise UnavailableError(
                        "store_down", f"{self.store.name} failed: {error}"
                    ) from None
            delay = next(delays)
            await asyncio.sleep(random.uniform(delay / 2, delay))
