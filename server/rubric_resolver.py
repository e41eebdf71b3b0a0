"""Resolves a prompt to its rubric: the stored one, or one generation shared by all callers."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics import items
from rubricd.rubrics.errors import InvalidError, StatusError
from rubricd.server.scheduler.broker import Broker
from rubricd.server.scheduler.jobs import Job, QueueKey
from rubricd.server.scheduler.worker_registry import describe_model
from rubricd.server.store.async_store import AsyncStore
from rubricd.server.store.sql_store import compute_prompt_key

CLAIM_POLL_SECONDS = 0.25
CLAIM_RENEWAL_SECONDS = 2.0
# How long a new frontend delays lookups until a worker connects and reports the generator.
FIRST_WORKER_TIMEOUT = 5.0


class _GenerationWaiter:
    """The `Waiter` for a generation under one queue key."""

    def __init__(self, queue_key: QueueKey, outcome: asyncio.Future[queue.Outcome]) -> None:
        self.queue_key = queue_key
        self._outcome = outcome

    def on_tool_call(self, call: api.ToolCall) -> None:
        raise AssertionError("a generator job cannot make tool calls")

    def on_outcome(self, outcome: queue.Outcome) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)


class RubricLookup:
    """The lookup or generation of one prompt's rubric, shared by all requests for that prompt."""

    task: asyncio.Task[api.RubricReply]

    def __init__(self, job: Job, broker: Broker) -> None:
        self.request_count = 0
        self._job = job
        self._broker = broker
        self._waiters: dict[QueueKey, _GenerationWaiter] = {}
        self._is_queued = False
        self._outcome: asyncio.Future[queue.Outcome] = asyncio.get_running_loop().create_future()

    @property
    def is_urgent(self) -> bool:
        return not all(queue_key.background for queue_key in self._waiters)

    def add_queue_key(self, queue_key: QueueKey) -> None:
        """Queues the generation under `queue_key` too, so that no caller's backlog delays it."""
        if queue_key not in self._waiters:
            self._waiters[queue_key] = _GenerationWaiter(queue_key, self._outcome)
            if self._is_queued and not self._outcome.done():
                self._submit_job(self._waiters[queue_key])

    async def generate_rubric(self) -> queue.Outcome:
        self._is_queued = True
        for waiter in self._waiters.values():
            self._submit_job(waiter)
        try:
            return await self._outcome
        finally:
            for waiter in self._waiters.values():
                self._broker.withdraw(self._job.key, waiter)

    def _submit_job(self, waiter: _GenerationWaiter) -> None:
        job = self._job
        self._broker.submit(Job(job.key, job.role, job.request_id, job.task), waiter)


class RubricResolver:
    def __init__(self, store: AsyncStore, broker: Broker, default_namespace: str) -> None:
        self._store = store
        self._broker = broker
        self._default_namespace = default_namespace
        self._lookups: dict[str, RubricLookup] = {}
        self._holds_claims = False
        self._started_at = time.monotonic()

    async def find_rubric(self, namespace: str, messages: Sequence[api.Message]) -> api.RubricReply:
        namespace = namespace or self._default_namespace
        key = compute_prompt_key(namespace, messages)
        await self._wait_for_first_worker()
        result = await self._store.find_rubric(key, claim=False, is_urgent=False)
        if key in result.rubrics:
            return self._build_stored_reply(namespace, *result.rubrics[key])
        return api.RubricReply(status=api.STATUS_OK)

    async def resolve_rubric(
        self, namespace: str, messages: Sequence[api.Message], request_id: str, queue_key: QueueKey
    ) -> api.RubricReply:
        """Returns the stored rubric, or generates one. Raises `StatusError`.

        The generation is aborted when its last caller is cancelled.
        """
        namespace = namespace or self._default_namespace
        key = compute_prompt_key(namespace, messages)
        lookup = self._lookups.get(key)
        if not lookup or lookup.task.done():
            task = (queue.Task(messages=messages).SerializeToString(),)
            job = Job(key.encode(), items.GENERATOR, request_id, task)
            lookup = self._lookups[key] = RubricLookup(job, self._broker)
            lookup.task = asyncio.create_task(
                self._load_or_generate(lookup, key, namespace, messages)
            )
        lookup.add_queue_key(queue_key)
        lookup.request_count += 1
        try:
            return await asyncio.shield(lookup.task)
        finally:
            lookup.request_count -= 1
            if not lookup.request_count:
                lookup.task.cancel()
                if self._lookups.get(key) is lookup:
                    del self._lookups[key]
                del lookup.task  # its exception forms a reference cycle that retains the request

    async def run_claim_renewal(self) -> None:
        """Periodically renews the store claims of active lookups, and releases the others."""
        while True:
            await asyncio.sleep(CLAIM_RENEWAL_SECONDS)
            if not self._holds_claims:
                continue
            with contextlib.suppress(ConnectionError):  # at worst, a rubric is generated twice
                async with self._store.claim_lock:
                    keys = set(self._lookups)
                    awaited_keys = await self._store.call_once(self._store.store.renew_claims, keys)
                self._holds_claims = bool(keys or self._lookups)
                for key in awaited_keys & self._lookups.keys():
                    self._lookups[key].add_queue_key(QueueKey("another frontend"))

    async def _load_or_generate(
        self, lookup: RubricLookup, key: str, namespace: str, messages: Sequence[api.Message]
    ) -> api.RubricReply:
        await self._wait_for_first_worker()
        while True:
            result = await self._store.find_rubric(key, claim=True, is_urgent=lookup.is_urgent)
            if key in result.rubrics:
                return self._build_stored_reply(namespace, *result.rubrics[key])
            if key in result.claimed:
                break
            await asyncio.sleep(CLAIM_POLL_SECONDS)  # another frontend holds the claim
        self._holds_claims = True
        store = self._store.store
        stored_generator = await self._store.call_with_retry(store.get_generator, namespace)
        _check_generator(namespace, stored_generator, self._current_generator)
        outcome = await lookup.generate_rubric()
        if outcome.status != api.STATUS_OK:
            raise StatusError(outcome.status, outcome.error.code, outcome.error.message)
        generated_rubric = items.validate_rubric(outcome.rubric)
        rubric, stored_generator = await self._store.call_with_retry(
            store.put_rubric, namespace, messages, generated_rubric, outcome.model
        )
        _check_generator(namespace, stored_generator, outcome.model)
        return api.RubricReply(
            status=api.STATUS_OK, rubric=rubric, source=api.SOURCE_GENERATED, usage=outcome.usage
        )

    @property
    def _current_generator(self) -> queue.Model | None:
        return self._broker.dispatcher.worker_registry.models.get(items.GENERATOR)

    def _build_stored_reply(
        self, namespace: str, rubric: api.Rubric, stored_generator: queue.Model | None
    ) -> api.RubricReply:
        _check_generator(namespace, stored_generator, self._current_generator)
        return api.RubricReply(status=api.STATUS_OK, rubric=rubric, source=api.SOURCE_STORED)

    async def _wait_for_first_worker(self) -> None:
        remaining_seconds = self._started_at + FIRST_WORKER_TIMEOUT - time.monotonic()
        if remaining_seconds > 0 and not self._broker.first_worker_connected.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    self._broker.first_worker_connected.wait(), remaining_seconds
                )


def _check_generator(
    namespace: str, stored_generator: queue.Model | None, current_generator: queue.Model | None
) -> None:
    if (
        stored_generator is not None
        and current_generator is not None
        and stored_generator != current_generator
    ):
        raise InvalidError(
            "namespace",
            f"`{namespace}` has rubrics generated by {describe_model(stored_generator)}, but the "
            f"generator is now {describe_model(current_generator)}. "
            "Pick a new namespace with --namespace.",
            code="other_generator",
        )
