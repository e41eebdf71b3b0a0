"""The model calls of one job: on one replica where possible, retried, limited and counted."""

import asyncio
import contextlib
import copy
import functools
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import orjson
import structlog

from rubricd.backoff import iterate_delays
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import DeadlineError, StatusError, UnavailableError, UnscorableError
from rubricd.rubrics.scoring import add_usage
from rubricd.runtime import metrics
from rubricd.workers.inference.completions import Body, Reply, build_regex_fields, parse_completion
from rubricd.workers.inference.errors import (
    BackendError,
    ContentFilterError,
    ContextLengthError,
    MisconfiguredBackendError,
    OverloadedError,
    RequestRejectedError,
    RetryableBackendError,
)
from rubricd.workers.inference.pool import Pool
from rubricd.workers.inference.replica import Replica
from rubricd.workers.inference.replica_health import ControlResult
from rubricd.workers.inference.request_fields import (
    TOKEN_LIMIT_FIELDS,
    find_rejected_fields,
    select_optional_fields,
)

log = structlog.get_logger()

MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.1, 5.0
# The most concurrent calls of one job.
MAX_FAN_OUT = 16
# Prose has about 4 characters for each token. A text with more than this is refused unsent.
MAX_CHARACTERS_PER_TOKEN = 32
# Scanning a text of this many bytes takes 2 ms at most.
LARGE_INPUT_BYTES = 32 << 10


@dataclass(frozen=True)
class SessionConfig:
    """What the sessions of one role share."""

    pool: Pool
    min_context_tokens: int
    # Takes the replica, and the routing key that chooses an engine behind a gateway.
    run_control: Callable[[Replica, str], Awaitable[ControlResult]]


class Session:
    def __init__(
        self,
        config: SessionConfig,
        request_id: str,
        on_tool_call: Callable[[api.ToolCall], None] = lambda call: None,
        input_bytes: int = 0,
    ) -> None:
        self.usage = api.Usage()
        self.on_tool_call = on_tool_call
        # The one model that this job's calls go to.
        self.model = config.pool.model
        # For a protocol with one call for each item: by try index and item index, the valid ones.
        self.partial_outcomes: dict[int, dict[int, queue.Outcome]] = {}
        self._config = config
        self._pool = config.pool
        self._request_id = request_id
        self._input_bytes = input_bytes
        self._routing_key = self._make_routing_key()
        self._replica: Replica | None = None
        self._previous_replica: Replica | None = None
        self._call_count = 0
        # The replicas that have replied in the current try, and when each was first called.
        self._try_started_at: dict[Replica, float] = {}

    @property
    def uses_engines(self) -> bool:
        """Whether all replicas are inference engines, which accept fields that OpenAI does not."""
        return all(replica.is_engine for replica in self._pool.replicas if replica.model_entry)

    async def chat(
        self, body: Body, regex: str | None = None, optional: Body | None = None
    ) -> Reply:
        """One completion, or `StatusError`. The backend's `request` is merged into `body`.

        A server that rejects the `regex` constraint or an `optional` field gets the call without.
        """
        # These are copies, because `_complete_with_fallback` changes them.
        body = {**body, **self._pool.config.request}
        fields = (optional or {}) | (build_regex_fields(regex) if regex else {})
        try:
            return await self._retry(
                lambda at: self._complete_with_fallback(at, body, fields, at.rejected_fields)
            )
        except ContextLengthError as error:
            context_length = self._pool.context_length or error.context_length
            # A token is at least one byte, so a request this short overflows only a small context.
            request_bytes = len(orjson.dumps(body["messages"]))
            is_short = request_bytes < self._config.min_context_tokens
            raise self._explain_overflow(str(error), context_length, is_short) from None
        except (RequestRejectedError, ContentFilterError) as error:
            raise UnavailableError("backend_rejected", str(error)) from None

    async def fan_out[T](
        self, function: Callable[[T, Session], Awaitable[None]], arguments: Sequence[T]
    ) -> None:
        """Calls `function` with each argument and a session. Its first exception cancels the rest.

        The first call runs alone, which puts the shared prefix in the server's cache. The others
        run concurrently as far as the pool has free slots, and so one at a time under load.
        """

        async def run_branch(session: Session, remaining: Iterator[T]) -> None:
            for argument in remaining:
                await function(argument, session)

        await run_branch(self, iter(arguments[:1]))
        remaining = iter(arguments[1:])
        branch_count = min(len(arguments) - 1, self._pool.slots - self._pool.in_flight, MAX_FAN_OUT)
        try:
            async with asyncio.TaskGroup() as group:
                # A copy has its own replica, and shares `usage` and the replicas of this try.
                for session in [self, *(copy.copy(self) for _ in range(branch_count - 1))]:
                    group.create_task(run_branch(session, remaining))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def fetch_raw_text(self, reply: Reply) -> str | None:
        """What the model wrote before the server parsed it, where the server can say.

        An outage here raises `StatusError`. Otherwise a verdict that the server lost would count
        against the response.
        """
        body = {"tokens": reply.token_ids, "skip_special_tokens": False}  # SGLang would skip them

        async def detokenize(replica: Replica) -> str | None:
            with contextlib.suppress(MisconfiguredBackendError, RequestRejectedError):
                match await self._post(replica, f"{replica.root_url}/detokenize", body):
                    case {"prompt": str(text)} | {"text": str(text)}:  # vLLM, SGLang
                        return text
            return None

        return await self._retry(detokenize) if reply.token_ids else None

    def leaves_room(self, reply: Reply, token_count: int) -> bool:
        """Whether the prompt of `reply` left the context room for `token_count` more tokens."""
        context_length = self._pool.context_length or self._config.min_context_tokens
        return reply.prompt_tokens + token_count <= context_length

    def fills_context(self, reply: Reply) -> bool:
        return 0 < self._pool.context_length <= reply.prompt_tokens + reply.completion_tokens

    def check_length(self, character_count: int) -> None:
        """Raises `StatusError` for a text that cannot fit the context, before any work on it."""
        context_length = self._pool.context_length
        if 0 < context_length * MAX_CHARACTERS_PER_TOKEN < character_count:
            detail = f"{character_count:,} characters exceed a context of {context_length:,} tokens"
            raise self._explain_overflow(detail, context_length)

    @contextlib.asynccontextmanager
    async def throttle_text_work(self) -> AsyncIterator[None]:
        """Wraps code that scans the job's texts, so that the event loop stays responsive.

        Large texts take turns, each followed by a pause as long as its work. A thread would not
        help, because `re` holds the GIL.
        """
        if self._input_bytes < LARGE_INPUT_BYTES:
            yield
            return
        async with self._pool.text_work_lock:
            started_at = time.monotonic()
            try:
                yield
            finally:
                await asyncio.sleep(time.monotonic() - started_at)

    def record_valid_output(self) -> None:
        for replica, started_at in self._try_started_at.items():
            replica.health.record_valid_output(started_at)

    async def verify_replicas(self, is_final: bool = False) -> bool:
        """Whether the replicas of this try work, so that its malformed output is the job's doing.

        `is_final` means that the job's result rests on the answer.
        """
        for replica, started_at in self._try_started_at.items():
            control = functools.partial(self._config.run_control, replica)
            if not await replica.health.verify_output(started_at, functools.partial(control, "")):
                return False
            same_engine = functools.partial(control, self._routing_key)
            if is_final and not await replica.health.confirm_output(same_engine):
                return False
        return True

    def start_next_try(self) -> None:
        self._try_started_at = {}
        self._switch_replica()

    def _switch_replica(self) -> None:
        """Use another replica from now on, or another engine behind the same gateway."""
        self._previous_replica, self._replica = self._replica or self._previous_replica, None
        self._routing_key = self._make_routing_key()

    def _make_routing_key(self) -> str:
        return f"{quote(self._request_id, safe='')}-{random.getrandbits(32):08x}"

    def _explain_overflow(
        self, detail: str, context_length: int, is_short: bool = False
    ) -> StatusError:
        required = self._config.min_context_tokens
        if is_short or 0 < context_length < required:
            fix = f"this protocol needs {required:,} tokens: serve with --max-model-len {required}"
            return UnavailableError("backend_misconfigured", f"{detail}; {fix}")
        return UnscorableError("too_long", f"too long for the model: {detail}")

    async def _retry[T](self, call: Callable[[Replica], Awaitable[T]]) -> T:
        budget = remaining = self._pool.settings.retry_seconds
        max_delays = iterate_delays(MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        while True:
            started_at = time.monotonic()
            try:
                replica = await self._acquire_replica(remaining)
                started_at = time.monotonic()  # the wait for a full backend is no outage
                return await call(replica)
            except (RetryableBackendError, MisconfiguredBackendError) as error:
                self._handle_error(error)
                # A generation that ran for minutes before it broke was no outage all that time.
                remaining -= min(time.monotonic() - started_at, budget / 10)
                if remaining <= 0:
                    raise UnavailableError("backend_down", str(error)) from None
            delay = min(random.uniform(0, next(max_delays)), remaining)
            await asyncio.sleep(delay)
            remaining -= delay

    async def _acquire_replica(self, timeout: float) -> Replica:
        current, self._replica = self._replica, None
        candidates = await self._pool.wait_for_capacity(timeout)
        self._replica = self._pool.select_replica(
            candidates, current, self._previous_replica, group=self._request_id
        )
        has_output = self._try_started_at or any(self.partial_outcomes.values())
        if has_output and self._pool.model != self.model:
            raise UnavailableError(
                "backend_down", f"{self._replica.name} changed its model mid-job"
            )
        self.model = self._pool.model
        return self._replica

    def _handle_error(self, error: BackendError) -> None:
        """Raises `StatusError` if a retry is of no use."""
        is_permanent = isinstance(error, MisconfiguredBackendError)
        if replica := self._replica:
            is_full = isinstance(error, OverloadedError) and replica.in_flight
            if not is_full:
                self._record_failure(replica, is_permanent)
        self._switch_replica()
        if is_permanent and all(replica.health.is_ejected for replica in self._pool.healthy):
            raise UnavailableError("backend_misconfigured", str(error)) from None

    def _record_failure(self, replica: Replica, is_permanent: bool = False) -> None:
        control = functools.partial(self._config.run_control, replica, "")
        replica.health.record_failure(control, is_permanent)

    async def _complete_with_fallback(
        self, replica: Replica, body: Body, optional: Body, rejected: set[str]
    ) -> Reply:
        """Drop what the server cannot take: a budget beyond the room left, or optional fields."""
        fields = select_optional_fields(optional, body, rejected)
        try:
            return await self._complete(replica, body | fields)
        except ContextLengthError:
            if TOKEN_LIMIT_FIELDS.keys().isdisjoint(body | fields):
                raise
            # For every later try too: vLLM 0.18 drops the connection that this one goes out on.
            for name in TOKEN_LIMIT_FIELDS:
                body.pop(name, None)
                optional.pop(name, None)
            return await self._complete_with_fallback(replica, body, optional, rejected)
        except RequestRejectedError as error:
            if not (names := find_rejected_fields(str(error), fields, body)):
                raise
            reply = await self._complete_with_fallback(replica, body, optional, rejected | names)
            replica.record_rejected_fields(names)
            return reply

    async def _complete(self, replica: Replica, body: Body) -> Reply:
        started_at = time.monotonic()
        try:
            identification = replica.refresh_identity()
            completion = await self._post(replica, "/chat/completions", body)
            reply, usage = parse_completion(completion, replica.name)
            await asyncio.shield(identification)
            if replica.identity != self.model:
                raise RetryableBackendError(f"{replica.name} changed its model")
        except BackendError as error:
            metrics.CALLS.labels(replica.address, error.outcome).inc()
            log.debug(
                "call failed", request_id=self._request_id, replica=replica.name, why=error.outcome
            )
            raise
        replica.health.record_reply()
        self._try_started_at.setdefault(replica, started_at)
        add_usage(self.usage, usage)
        metrics.CALLS.labels(replica.address, "ok").inc()
        metrics.CALL_SECONDS.labels(replica.address).observe(time.monotonic() - started_at)
        metrics.TOKENS.labels(replica.address, "prompt").inc(usage.prompt_tokens)
        metrics.TOKENS.labels(replica.address, "completion").inc(usage.completion_tokens)
        metrics.TOKENS.labels(replica.address, "cached").inc(usage.cached_tokens)
        log.debug("call answered", request_id=self._request_id, replica=replica.name)
        token_count = usage.prompt_tokens + usage.completion_tokens
        is_small = 0 < replica.context_length < self._config.min_context_tokens
        if reply.is_truncated and is_small and token_count >= replica.context_length:
            detail = f"{replica.name} ran out of context after {token_count:,} tokens"
            raise self._explain_overflow(detail, replica.context_length)
        return reply

    async def _post(self, replica: Replica, path: str, body: Body) -> Any:
        self._call_count += 1
        # vLLM logs the first, and needs it to be unique. vllm-router sticks on the second.
        headers = {
            "X-Request-Id": f"{self._routing_key}-{self._call_count}-{random.getrandbits(32):x}",
            "X-Session-ID": self._routing_key,
        }
        seconds = self._pool.settings.call_timeout
        try:
            async with asyncio.timeout(seconds):
                return await replica.post(
                    path, {"model": replica.model_entry["id"], **body}, headers
                )
        except TimeoutError:
            self._record_failure(replica)
            metrics.CALLS.labels(replica.address, "timeout").inc()
            message = f"{replica.name} did not answer within {seconds:g} s"
            raise DeadlineError("call_timeout", message) from None


class ControlSession(Session):
    """For a control request: every call goes to one replica, and an outage is not waited out."""

    def __init__(self, config: SessionConfig, replica: Replica, routing_key: str) -> None:
        super().__init__(config, "control")
        self.model = replica.identity
        self._target = replica
        self._error_count = 0
        self._routing_key = routing_key or self._routing_key

    async def _acquire_replica(self, timeout: float) -> Replica:
        await self._pool.wait_for_capacity(timeout, self._target)
        return self._target

    def _handle_error(self, error: BackendError) -> None:
        is_full = isinstance(error, OverloadedError) and self._target.in_flight
        self._error_count += not is_full
        # The first error may be a connection that the server has just closed.
        if self._error_count > 1 or isinstance(error, MisconfiguredBackendError):
            raise UnavailableError("backend_down", str(error)) from None
