"""Estimates a replica's speed, and other workers' load on it. No I/O, and no clock of its own.

A GPU's step takes a fixed time, to read the weights, plus a share for each sequence and each prompt
token in it. That fixed time, divided by the tokens that a step gives each sequence (more than one
under speculative decoding), is the replica's *token latency*, which does not depend on its load. It
comes from the engine's counters while it is busy, and from timing a few tokens while it is idle, so
it is known before a training step's first call is routed. Speculation does not accelerate prefill,
so a speculating replica whose work is mostly prefill is rated by its steps alone.
"""

import math
from collections import deque

from rubricd.workers.inference.engine_metrics import EngineCounters, MetricsSnapshot

# This many sequences double a step's time, and so do this many prompt tokens. Both are estimates
# for the reward models on an H100, from the same figures as the benchmark's simulator.
DOUBLING_BATCH = 70
DOUBLING_PREFILL = 256
# With fewer requests than this, a replica counts as idle.
MIN_BUSY_REQUESTS = 4
# Latencies within this factor count as equal, which allows for measurement error.
LATENCY_TOLERANCE = 1.5
# Counters from behind a load balancer can say anything, so no replica is rated beyond this.
MAX_LATENCY_RATIO = 8.0
TIMING_INTERVAL = 10.0
STALL_TIMEOUT = 30.0

# What all workers together keep on one engine. A larger batch adds little throughput, and slows
# every sequence in it.
TARGET_BATCH_SIZE = 256
# For an address with no metrics, which may be a router in front of several engines.
DEFAULT_CONCURRENCY = 512
# A gateway's engines are counted only with this many calls open, and only up to this many.
MIN_CALLS_TO_COUNT_ENGINES = 32
MAX_GATEWAY_ENGINES = 16


class LoadEstimator:
    def __init__(self) -> None:
        self.snapshot: MetricsSnapshot | None = None
        # The requests there that are not this worker's.
        self.other_request_count = 0.0
        # This worker's part of what the replica should hold.
        self.slots: float = DEFAULT_CONCURRENCY
        # Seconds for a token on an all but idle engine. None until it has been measured.
        self.token_latency: float | None = None
        self._latency_samples: deque[float] = deque(maxlen=3)
        self._measured_at = -math.inf
        # Sums over the intervals in which the replica was busy, with the work in units of steps.
        self._total_work = self._prefill_work = 0.0
        # The latest timing call's result, and the factor that removes speculation's gain from it.
        self._timed_latency = math.inf
        self._timing_factor = 1.0
        self._read_at = 0.0
        self._stalled_since: float | None = None
        # How many engines there are for each that /metrics reports on, and the latest estimate.
        self._gateway_factor = self._gateway_estimate = 1

    @property
    def engines(self) -> int:
        return self.snapshot.engines if self.snapshot else 1

    def estimate_step_cost(self, own_count: int) -> float:
        """In units of `token_latency`, with `own_count` calls of this worker's."""
        return 1 + (own_count + self.other_request_count) / (DOUBLING_BATCH * self.engines)

    def record_metrics(
        self, snapshot: MetricsSnapshot | None, own_count: int, now: float, settled: int = 0
    ) -> None:
        """Records the replica's metrics, from a moment when `own_count` of its requests were ours.

        `settled` of those had been open for long enough to show in the metrics.
        """
        snapshot = snapshot and self._scale_for_gateway(snapshot, settled)
        before, seconds = self.snapshot, now - self._read_at
        self.snapshot, self._read_at = snapshot, now
        self.other_request_count = max(snapshot.requests - own_count, 0) if snapshot else 0
        if not (before and before.work and snapshot and snapshot.work):
            self._stalled_since = None
        elif snapshot.work == before.work and (own_count or snapshot.requests):
            if self._stalled_since is None:
                self._stalled_since = now
            elif own_count:  # a whole interval with work and no step
                self._add_latency_sample(seconds, now)
            if not own_count:  # SGLang's gauges outlast its work. Timing the replica will tell.
                self.other_request_count = 0
        else:
            self._stalled_since = None
            delta = EngineCounters(
                *(new - old for new, old in zip(snapshot.work, before.work, strict=True))
            )
            busy = min(before.running, snapshot.running) >= MIN_BUSY_REQUESTS * snapshot.engines
            is_direct = self._gateway_factor == 1
            if busy and is_direct and delta.steps > 0 and min(delta) >= 0:  # a restart resets them
                batch_size = max(before.running, snapshot.running) / snapshot.engines
                self._record_busy_interval(delta, batch_size, seconds * snapshot.engines, now)
        self.slots = (
            _compute_worker_share(
                _estimate_capacity(before, snapshot), own_count, self.other_request_count
            )
            if snapshot
            else DEFAULT_CONCURRENCY
        )

    def _record_busy_interval(
        self, delta: EngineCounters, batch_size: float, engine_seconds: float, now: float
    ) -> None:
        if delta.drafts:
            tokens_per_step = 1 + delta.accepted / delta.drafts
        else:  # SGLang has no such counters
            tokens_per_step = max(delta.generated / (delta.steps * batch_size), 1)
        prefill_work = delta.prefilled / DOUBLING_PREFILL
        work = delta.steps + delta.generated / tokens_per_step / DOUBLING_BATCH + prefill_work
        self._total_work += work
        self._prefill_work += prefill_work
        step_latency = engine_seconds / work
        if delta.drafts and self._prefill_work > self._total_work / 2:
            self._timing_factor = min(max(step_latency / self._timed_latency, 1), tokens_per_step)
            self._add_latency_sample(step_latency, now)
        else:
            self._timing_factor = 1
            self._add_latency_sample(step_latency / tokens_per_step, now)

    def _scale_for_gateway(self, snapshot: MetricsSnapshot, settled: int) -> MetricsSnapshot:
        """A gateway may forward /metrics to one engine, which then shows only part of our calls.

        The factor is set by two readings that agree, and later only falls. Otherwise a proxy that
        queues calls would look larger the more it was sent.
        """
        if settled >= MIN_CALLS_TO_COUNT_ENGINES and snapshot.requests:
            estimate = min(max(round(settled / snapshot.requests), 1), MAX_GATEWAY_ENGINES)
            estimates, self._gateway_estimate = (self._gateway_estimate, estimate), estimate
            if self._gateway_factor == 1:
                self._gateway_factor = min(estimates)
            else:
                self._gateway_factor = min(self._gateway_factor, max(estimates))
        factor = self._gateway_factor
        return MetricsSnapshot(
            snapshot.running * factor,
            snapshot.waiting * factor,
            snapshot.engines * factor,
            snapshot.work,
        )

    def record_drain(self) -> None:
        """Our last call there has ended. The other workers' share of the step ends with ours."""
        self.other_request_count = 0

    def is_stalled(self) -> bool:
        """Whether the snapshots show an engine that has had work for long, and taken no step."""
        since = self._stalled_since
        return since is not None and self._read_at - since >= STALL_TIMEOUT

    def needs_timing(self, own_count: int, now: float) -> bool:
        if own_count + self.other_request_count >= MIN_BUSY_REQUESTS * self.engines:
            return False
        settled = len(self._latency_samples) > 1 and self._latency_samples[
            -1
        ] < LATENCY_TOLERANCE * min(self._latency_samples)
        return not settled or now - self._measured_at >= TIMING_INTERVAL

    def record_latency(self, token_latency: float, now: float) -> None:
        """Records the result of a timing call."""
        self._timed_latency = token_latency
        self._add_latency_sample(token_latency * self._timing_factor, now)

    def _add_latency_sample(self, token_latency: float, now: float) -> None:
        # A pause or a late reply only ever makes a replica look slower, so the minimum is used.
        self._latency_samples.append(token_latency)
        self.token_latency, self._measured_at = min(self._latency_samples), now


def compute_latency_ratios(latencies: list[float | None]) -> list[float]:
    """Each latency as a multiple of the typical one. Those near it, or not known, count as 1."""
    known = sorted(token_latency for token_latency in latencies if token_latency)
    typical = known[(len(known) - 1) // 2] if known else 1
    ratios = [(token_latency or typical) / typical for token_latency in latencies]
    ratios = [min(max(ratio, 1 / MAX_LATENCY_RATIO), MAX_LATENCY_RATIO) for ratio in ratios]
    return [1 if 1 / LATENCY_TOLERANCE < ratio < LATENCY_TOLERANCE else ratio for ratio in ratios]


def _estimate_capacity(before: MetricsSnapshot | None, now: MetricsSnapshot) -> float:
    """What the replica should hold in all. One that keeps a queue is as full as it gets."""
    full = TARGET_BATCH_SIZE * now.engines
    if before and before.waiting and now.waiting:
        running = max(before.running, now.running)
        return min(running + max(running / 4, 32), full)  # so that the next call is always there
    return full


def _compute_worker_share(capacity: float, own_count: int, other_count: float) -> float:
    """What the others leave free, or else a part in proportion to what each has now.

    The reserve pulls workers towards equal parts, and lets a newcomer in. It costs an excess of
    that much for each worker. Every worker sees the same free room, so none takes it all at once.
    """
    reserve = capacity / 16
    share = capacity * (own_count + reserve) / (own_count + other_count + reserve)
    return min(max(capacity - other_count, share), own_count + capacity / 2)
