"""One model server: its calls, its probes, and what it serves."""

import asyncio
import contextlib
import math
import time
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai
import orjson
import structlog

from rubricd.runtime import metrics
from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.workers.inference.concurrency_limit import ConcurrencyLimit
from rubricd.workers.inference.engine_metrics import parse_metrics
from rubricd.workers.inference.errors import (
    BackendError,
    MisconfiguredBackendError,
    OverloadedError,
    RequestRejectedError,
    RetryableBackendError,
    classify_http_error,
    list_secrets,
    redact_secrets,
)
from rubricd.workers.inference.http_client import open_client
from rubricd.workers.inference.load_estimator import STALL_TIMEOUT, LoadEstimator
from rubricd.workers.inference.model_listing import (
    is_engine_entry,
    parse_model_listing,
    select_model_entry,
)
from rubricd.workers.inference.replica_health import ReplicaHealth
from rubricd.workers.inference.request_fields import REJECTED_FIELD_SECONDS

log = structlog.get_logger()

PROBE_TIMEOUT = 5.0
# One late probe stops new calls. It takes this many to abort the running ones, which wastes work.
MAX_PROBE_TIMEOUTS = 2
# An idle replica is timed on this many tokens, which take a healthy one about 0.2 s.
TIMED_TOKENS = 32
TIMING_TIMEOUT = 2.0
# How long to wait before asking again a server that has no metrics, or cannot be timed.
UNSUPPORTED_RETRY_SECONDS = 60.0
# A server cannot restart with another model faster than this.
IDENTITY_SECONDS = 0.25
# A call that has been open this long has reached the engine, and shows in its metrics.
SETTLED_CALL_SECONDS = 0.5
# A hosted API's /models is large and rate-limited, so it is read only this often while it works.
HOSTED_PROBE_SECONDS = 30.0


class Replica:
    def __init__(
        self, url: str, address: str, config: BackendConfig, settings: WorkerSettings
    ) -> None:
        """`address` is `url` with one of its host's addresses in place of the name."""
        # The query may hold a key, so it is left out of every name, message and metric.
        url, (address, _, self._query) = url.partition("?")[0], address.partition("?")
        self.address = address
        self.name = url if url == address else f"{url} ({urlsplit(address).hostname})"
        self.root_url = address.removesuffix("/v1")
        # The served model's entry in /v1/models, once a probe has seen it.
        self.model_entry: dict[str, Any] = {}
        self.problem: BackendError | None = RetryableBackendError(
            f"{self.name} has not answered yet"
        )
        self.is_frozen = False
        # Whether `model_entry` is the server's own, and not made from the configured name.
        self.is_listed = False
        self.load = LoadEstimator()
        self.health = ReplicaHealth(self.name, address)
        self.concurrency = ConcurrencyLimit()
        self.answered_at = -math.inf
        self._requested_model = config.model
        self._secrets = list_secrets(config.api_key, self._query)
        self._field_rejected_at: dict[str, float] = {}
        self._calls: dict[asyncio.Timeout, float] = {}  # and when each started
        self._probe_timeout_count = 0
        self._identification: asyncio.Task[None] | None = None
        self._identified_at = -math.inf
        self._next_probe_at = self._next_metrics_at = self._next_timing_at = 0.0
        self._client = open_client(url, address, config.api_key)

    @property
    def in_flight(self) -> int:
        return len(self._calls)

    @property
    def identity(self) -> tuple[str, str]:
        """The served name, and the last part of the path that the weights came from."""
        root = str(self.model_entry.get("root") or "")
        return str(self.model_entry.get("id", "")), root.rstrip("/").rpartition("/")[2]

    @property
    def context_length(self) -> int:
        """0 if the server does not state it."""
        match self.model_entry:
            case {"max_model_len": int(length)} | {"meta": {"n_ctx": int(length)}}:  # llama.cpp's
                return length
        return 0

    @property
    def is_engine(self) -> bool:
        """Whether it is an inference engine such as vLLM, and not a hosted API or a gateway."""
        return is_engine_entry(self.model_entry)

    @property
    def is_billed(self) -> bool:
        """Whether calls may cost money. Providers run engines too, behind TLS with no /metrics."""
        is_private = self.address.startswith("http:") or self.load.snapshot
        return not (self.is_engine and is_private)

    @property
    def rejected_fields(self) -> set[str]:
        """The optional request fields that it has recently rejected."""
        since = time.monotonic() - REJECTED_FIELD_SECONDS
        return {name for name, at in self._field_rejected_at.items() if at > since}

    def record_rejected_fields(self, names: Collection[str]) -> None:
        if any(name not in self._field_rejected_at for name in names):
            log.warning("replica rejects optional fields", replica=self.name, fields=sorted(names))
        self._field_rejected_at |= dict.fromkeys(names, time.monotonic())

    async def post(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> Any:
        """`path` is under the base URL, unless it is a whole URL. Raises `BackendError`."""
        try:
            async with asyncio.timeout(None) as call:  # `abort_calls` ends it
                self._calls[call] = time.monotonic()
                reply = self._parse_json(await self._request(path, orjson.dumps(body), headers))
        except TimeoutError:
            raise RetryableBackendError(f"{self.name} stopped answering") from None
        except OverloadedError as error:
            other_calls = self.in_flight - 1
            self.concurrency.record_rejection(
                other_calls, error.retry_after_seconds, time.monotonic()
            )
            raise
        finally:
            del self._calls[call]
            if not self._calls:
                self.load.record_drain()
        self.answered_at = time.monotonic()
        return reply

    async def get(self, path: str) -> Any:
        return self._parse_json(await self._request(path, None, {}))

    def abort_calls(self) -> None:
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    def refresh_identity(self) -> asyncio.Task[None]:
        """Starts reading `model_entry` again, unless it is fresh. The task never raises."""
        now = time.monotonic()
        task = self._identification
        if not task or (task.done() and now - self._identified_at > IDENTITY_SECONDS):
            self._identified_at = now
            task = self._identification = asyncio.create_task(self._try_read_model_entry())
        return task

    async def probe(self) -> None:
        """Updates `model_entry`, `load`, `problem` and `is_frozen` from the server."""
        started = time.monotonic()
        if self.problem or started >= self._next_probe_at:
            await self._probe(started)
            self._next_probe_at = started + HOSTED_PROBE_SECONDS * self._has_fixed_identity
        self.health.is_billed = self.is_billed
        metrics.REPLICA_UP.labels(self.address).set(not (self.problem or self.health.is_ejected))

    async def _probe(self, started: float) -> None:
        problem: BackendError | None = None
        self.is_frozen = False
        previous_timeout_count, self._probe_timeout_count = self._probe_timeout_count, 0
        try:
            await self._read_model_entry()
        except OverloadedError as error:  # a full server is up, if it was before
            problem = self.problem and error
        except BackendError as error:
            problem = error
        except TimeoutError:
            if self.answered_at < started:  # and not just busy
                self._probe_timeout_count = previous_timeout_count + 1
                self.is_frozen = self._probe_timeout_count >= MAX_PROBE_TIMEOUTS
                problem = RetryableBackendError(
                    f"{self.name} did not answer within {PROBE_TIMEOUT:g} s"
                )
        else:
            await self._read_metrics()
            if await self._is_stalled():
                self.is_frozen = True
                problem = RetryableBackendError(
                    f"{self.name} has written no token for {STALL_TIMEOUT:g} s"
                )
        if str(problem) != str(self.problem):
            if problem:  # a probe contains no user text
                log.warning("replica is down", replica=self.name, problem=str(problem))
            else:
                log.info("replica is up", replica=self.name, model=self.model_entry.get("id"))
        self.problem = problem

    async def measure_latency(self) -> None:
        """Measures the token latency of an idle vLLM or SGLang replica, if it is due."""
        started = time.monotonic()
        is_known_engine = self.model_entry.get("owned_by") in ("vllm", "sglang")
        if (
            is_known_engine
            and not self.is_billed
            and started >= self._next_timing_at
            and self.load.needs_timing(self.in_flight, started)
        ):
            try:
                await self._generate_tokens(TIMED_TOKENS)
            except BackendError:
                self._next_timing_at = started + UNSUPPORTED_RETRY_SECONDS
            else:
                now = time.monotonic()
                self.load.record_latency((now - started) / TIMED_TOKENS, now)

    async def close(self) -> None:
        self.health.close()
        await self._client.close()

    @property
    def _has_fixed_identity(self) -> bool:
        """Whether /models can tell no more than the configured name of a hosted model."""
        return bool(self._requested_model) and not (self.is_engine or self.identity[1])

    async def _read_model_entry(self) -> None:
        """A hosted API need not list the configured model: its first call shows if it exists."""
        listing = None
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                listing = await self._request("/models", None, {})
        except (MisconfiguredBackendError, RequestRejectedError) as error:
            is_wrong_key = isinstance(error, MisconfiguredBackendError) and error.http_status == 401
            if is_wrong_key or not self._has_fixed_identity:
                raise
        entries = parse_model_listing(listing)
        has_engine = any(map(is_engine_entry, (entries or {}).values()))
        if self._has_fixed_identity and not (
            has_engine or self._requested_model in (entries or {})
        ):
            self.model_entry, self.is_listed = {"id": self._requested_model}, False
        else:
            self.model_entry = select_model_entry(entries, self._requested_model, self.name)
            self.is_listed = True

    async def _try_read_model_entry(self) -> None:
        if not self._has_fixed_identity:
            with contextlib.suppress(BackendError, TimeoutError):  # the next probe reports it
                await self._read_model_entry()

    async def _read_metrics(self) -> None:
        own_count, snapshot, started_at = self.in_flight, None, time.monotonic()
        if started_at < self._next_metrics_at:
            return
        try:
            async with asyncio.timeout(TIMING_TIMEOUT):
                page = await self._request(f"{self.root_url}/metrics", None, {})
            snapshot = parse_metrics(page.decode(errors="replace"))
        except TimeoutError:  # it is busy, which is no reason to send it more
            return
        except RetryableBackendError:
            pass
        except BackendError:
            self._next_metrics_at = time.monotonic() + UNSUPPORTED_RETRY_SECONDS
        settled = sum(at < started_at - SETTLED_CALL_SECONDS for at in self._calls.values())
        self.load.record_metrics(
            snapshot, max(own_count, self.in_flight), time.monotonic(), settled
        )

    async def _is_stalled(self) -> bool:
        """The counters may be those of another server behind the same address, so make sure."""
        now = time.monotonic()
        if not self.load.is_stalled() or now - self.answered_at < STALL_TIMEOUT:
            return False
        try:
            return not await self._generate_tokens(1)
        except OverloadedError:
            return False
        except BackendError as error:
            return isinstance(error, RetryableBackendError)

    async def _generate_tokens(self, tokens: int) -> bool:
        """Whether it writes that many tokens in time. Raises `BackendError`."""
        body = {
            "model": self.model_entry["id"],
            "prompt": "1",
            "max_tokens": tokens,
            "ignore_eos": True,
        }
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(TIMING_TIMEOUT):
                reply = self._parse_json(
                    await self._request("/completions", orjson.dumps(body), {})
                )
            match reply:  # a server that aborts every generation would be timed as the fastest
                case {"usage": {"completion_tokens": count}} if count == tokens:
                    return True
            raise RetryableBackendError(f"{self.name} did not generate {tokens} tokens")
        return False

    async def _request(self, path: str, content: bytes | None, headers: dict[str, str]) -> bytes:
        url = self.address + path if path.startswith("/") else path
        url += self._query and f"?{self._query}"
        try:
            if content is None:
                return (await self._client.get(url, cast_to=httpx2.Response)).content
            options: openai.RequestOptions = {"headers": headers}
            reply = await self._client.post(
                url, cast_to=httpx2.Response, content=content, options=options
            )
            return reply.content
        except openai.APIStatusError as error:
            raise classify_http_error(error, self.name, self._secrets) from None
        except (openai.APIConnectionError, aiohttp.ClientError) as error:
            cause = redact_secrets(str(error.__cause__ or "") or str(error), self._secrets)
            raise RetryableBackendError(f"cannot reach {self.name}: {cause}") from None

    def _parse_json(self, reply: bytes) -> Any:
        try:
            return orjson.loads(reply)
        except orjson.JSONDecodeError:
            raise RetryableBackendError(f"{self.name} sent a reply that is not JSON") from None
