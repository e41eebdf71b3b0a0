"""The replicas of one model: which exist, which are healthy, and which gets the next call."""

import asyncio
import math
import random
import statistics
import time
import zlib
from urllib.parse import urlsplit

import structlog

from rubricd.errors import StartupError
from rubricd.rubrics.errors import UnavailableError
from rubricd.runtime import metrics
from rubricd.runtime.addresses import resolve_addresses
from rubricd.runtime.settings import BackendConfig, WorkerSettings
from rubricd.workers.inference.errors import (
    BackendError,
    MisconfiguredBackendError,
    RetryableBackendError,
)
from rubricd.workers.inference.load_estimator import compute_latency_ratios
from rubricd.workers.inference.replica import Replica
from rubricd.workers.inference.replica_health import HealthState

log = structlog.get_logger()

PROBE_SECONDS = 2.0
# How often the first waiting call looks for capacity on a full backend.
CAPACITY_POLL_SECONDS = 0.01
# A conversation leaves the replica that has it in its cache only for one this many times faster.
MIGRATION_THRESHOLD = 2
# To keep a prompt's responses together, a replica may get an eighth more calls, and this at most.
MAX_AFFINITY_CALLS = 4


def normalize_base_url(url: str) -> str:
    """`url` as the `openai` client expects it, with /v1 added to a bare host."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url:
        raise StartupError("a backend's URL must not hold credentials; use --api-key")
    if not is_valid:
        shown = url.partition("?")[0]  # the query may hold a key
        raise StartupError(f"a backend's URL must have the form http://HOST:PORT/v1, not {shown}")
    return parts._replace(path=parts.path.rstrip("/") or "/v1", fragment="").geturl()


class Pool:
    def __init__(self, config: BackendConfig, settings: WorkerSettings) -> None:
        self.config = config
        self.settings = settings
        # The one model in use. A replica that serves another gets no calls.
        self.model = ("", "")
        self._by_url: dict[str, dict[str, Replica]] = {
            normalize_base_url(url): {} for url in config.urls
        }
        self._retiring: list[Replica] = []
        self._latency_ratios: dict[Replica, float] = {}
        self._capacity_queue = asyncio.Lock()
        self._logged_exclusions: list[str] = []
        # See `Session.throttle_text_work`.
        self.text_work_lock = asyncio.Lock()

    @property
    def replicas(self) -> list[Replica]:
        return [replica for by_address in self._by_url.values() for replica in by_address.values()]

    @property
    def healthy(self) -> list[Replica]:
        """Only those with the usual context length, so that chance never decides what fits."""
        reachable = [
            replica
            for replica in self.replicas
            if not replica.problem
            and replica.health.state is not HealthState.MALFORMED
            and replica.identity == self.model
        ]
        lengths = [replica.context_length for replica in reachable]
        if len(set(lengths)) <= 1:
            return reachable
        usual = max(statistics.multimode(filter(None, lengths)))
        return [replica for replica in reachable if replica.context_length in (0, usual)]

    @property
    def context_length(self) -> int:
        """Of the healthy replicas, or 0 if none states it."""
        return max((replica.context_length for replica in self.healthy), default=0)

    @property
    def in_flight(self) -> int:
        return sum(replica.in_flight for replica in self.replicas + self._retiring)

    @property
    def slots(self) -> int:
        """How many jobs to take at once."""
        slots = self._estimate_slots()
        return min(slots, self.config.max_concurrency or slots)

    def _estimate_slots(self) -> int:
        now = time.monotonic()
        # An ejected replica that awaits demand is checked again only if a job arrives.
        healthy = self.healthy or [
            replica
            for replica in self.replicas
            if replica.health.awaits_demand and not replica.problem
        ]
        if healthy and self.settings.slots:
            return self.settings.slots
        shares = (
            min(
                replica.load.slots / max(self._latency_ratios.get(replica, 1), 1),
                replica.concurrency.get_limit(now),
            )
            for replica in [replica for replica in healthy if not replica.health.is_ejected]
            or healthy
        )
        return math.ceil(sum(shares))

    @property
    def problem(self) -> BackendError:
        """Why no replica is healthy."""
        problems = [
            replica.problem
            or RetryableBackendError(
                replica.health.describe_ejection() or self.describe_exclusion(replica)
            )
            for replica in self.replicas
        ]
        is_permanent = problems and all(
            isinstance(error, MisconfiguredBackendError) for error in problems
        )
        return (MisconfiguredBackendError if is_permanent else RetryableBackendError)(
            "; ".join(map(str, problems[:3]))
        )

    def list_warnings(self) -> list[str]:
        """Why each replica that is up gets no calls."""
        ejections = (replica.health.describe_ejection() for replica in self.replicas)
        return [*filter(None, ejections), *self._list_exclusions()]

    async def wait_for_capacity(self, timeout: float, only: Replica | None = None) -> list[Replica]:
        """Returns the replicas that may take a call now. Callers wait in arrival order.

        A full backend that is working on our calls is no outage, so `timeout` counts only the time
        in which it has none. Raises `BackendError` if no replica is healthy.
        """
        for replica in () if only else self.replicas:
            replica.health.record_demand()
        # A caller that waits for `only` one replica must not hold up the calls to the others.
        queue = asyncio.Lock() if only else self._capacity_queue
        if not queue.locked() and (available := self._list_available(only)):
            return available
        arrived_at = time.monotonic()
        async with queue:
            while not (available := self._list_available(only)):
                replicas = [only] if only else self.replicas
                active_at = max(arrived_at, *(replica.answered_at for replica in replicas))
                is_idle = not (self._is_at_limit or any(replica.in_flight for replica in replicas))
                if is_idle and time.monotonic() - active_at > timeout:
                    name = replicas[0].name
                    raise UnavailableError(
                        "backend_down", f"{name} is full, and its Retry-After is long"
                    )
                await asyncio.sleep(CAPACITY_POLL_SECONDS)
            return available

    @property
    def _is_at_limit(self) -> bool:
        limit = self.config.max_concurrency
        return limit is not None and self.in_flight >= limit

    def _list_available(self, only: Replica | None) -> list[Replica]:
        candidates, now = [only] if only else self.healthy, time.monotonic()
        if not candidates:
            raise self.problem
        if self._is_at_limit:
            return []
        best_state = min(replica.health.state for replica in candidates)
        return [
            replica
            for replica in candidates
            if replica.health.state is best_state
            and replica.concurrency.admits_call(replica.in_flight, now)
        ]

    def _list_exclusions(self) -> list[str]:
        healthy = self.healthy
        return [
            self.describe_exclusion(replica)
            for replica in self.replicas
            if not (replica.problem or replica.health.is_ejected or replica in healthy)
        ]

    def describe_exclusion(self, replica: Replica) -> str:
        if replica.identity != self.model:
            served, in_use = (
                "{} (root {})".format(*pair) for pair in (replica.identity, self.model)
            )
            return f"{replica.name} is unused: it serves {served}, and the model in use is {in_use}"
        lengths = f"{replica.context_length} differs from the other replicas' {self.context_length}"
        return f"{replica.name} is unused: its max_model_len={lengths}"

    def select_replica(
        self,
        candidates: list[Replica],
        last: Replica | None,
        avoid: Replica | None,
        group: str = "",
    ) -> Replica:
        """The one of `candidates` on which a call will finish soonest.

        `last` has the conversation in its prefix cache. Calls of one `group` start with the same
        prompt, so every worker prefers the same replicas for them.
        """
        others = [replica for replica in candidates if replica is not avoid] or candidates
        best = min(
            others, key=lambda replica: (self._estimate_token_time(replica), random.random())
        )
        best_time = self._estimate_token_time(best)
        if (
            last in candidates
            and self._estimate_token_time(last) <= MIGRATION_THRESHOLD * best_time
        ):
            return last
        if extra := min(best.in_flight // 8, MAX_AFFINITY_CALLS):
            others.sort(key=lambda replica: replica.address)
            first = zlib.crc32(group.encode()) % len(others)
            preferred = others[first:] + others[:first]
            return next(
                replica
                for replica in preferred
                if self._estimate_token_time(replica, -extra) <= best_time
            )
        return best

    def _estimate_token_time(self, replica: Replica, more_calls: int = 0) -> float:
        step = replica.load.estimate_step_cost(replica.in_flight + more_calls)
        return self._latency_ratios.get(replica, 1) * step

    async def watch_replicas(self) -> None:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        await asyncio.gather(*map(self._resolve, self._by_url))
        for replica in [replica for replica in self._retiring if not replica.in_flight]:
            self._retiring.remove(replica)
            for metric in metrics.BY_REPLICA:
                metric.remove_by_labels({"replica": replica.address})
            await replica.close()
        await asyncio.gather(*(replica.probe() for replica in self.replicas + self._retiring))
        # A URL that lists no model may just be wrong, so it never outranks one that does.
        known = [replica for replica in self.replicas if replica.is_listed] or self.replicas
        served = [replica.identity for replica in known if not replica.problem]
        # A replica that is down keeps its model in use, so that an outage cannot switch judges.
        if served and self.model not in [
            replica.identity for replica in known if replica.model_entry
        ]:
            self.model = served[0]
        healthy = self.healthy
        exclusions = self._list_exclusions()
        for text in exclusions:
            if text not in self._logged_exclusions:
                log.warning("replicas differ in model or context length", detail=text)
        self._logged_exclusions = exclusions
        if healthy:  # without another replica, aborting the calls gains nothing
            for replica in self.replicas + self._retiring:
                if replica.is_frozen:
                    replica.abort_calls()
        for _ in range(2):  # a new outlier is timed again, to confirm it
            if len(healthy) > 1 and not self.config.max_concurrency:  # timing bypasses the limit
                await asyncio.gather(*(replica.measure_latency() for replica in healthy))
            if not self.rate_speeds(healthy):
                break

    async def close(self) -> None:
        for replica in self.replicas + self._retiring:
            await replica.close()

    def rate_speeds(self, replicas: list[Replica]) -> bool:
        """Rate their speeds. Returns whether there is a new outlier."""
        ratios = compute_latency_ratios([replica.load.token_latency for replica in replicas])
        before, self._latency_ratios = (
            self._latency_ratios,
            dict(zip(replicas, ratios, strict=True)),
        )
        outliers = [
            replica
            for replica, ratio in self._latency_ratios.items()
            if ratio != 1 == before.get(replica, 1)
        ]
        for replica in outliers:
            times = round(self._latency_ratios[replica], 1)
            log.info("replica is a latency outlier", replica=replica.name, latency_ratio=times)
        return bool(outliers)

    async def _resolve(self, url: str) -> None:
        known = self._by_url[url]
        try:
            addresses = await resolve_addresses(url)
        except OSError:  # keep what is known; with nothing, the probe reports the name
            addresses = list(known) or [url]
        self._retiring += [known.pop(address) for address in known.keys() - addresses]
        for address in addresses:
            if address not in known:
                known[address] = Replica(url, address, self.config, self.settings)
