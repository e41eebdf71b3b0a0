"""Whether a failure is the replica's or the response's, and whether the replica gets calls.

Malformed output counts against a response only if the replica produces valid output at the same
time. The evidence is a valid try that started no earlier than the malformed one, or else a control
request: a small fixed job that every working model answers. A replica that fails its control
requests, or several calls in a row, is ejected until it passes one. A hosted API bills for
control requests, so while it is ejected it gets them only when jobs wait for it.
"""

import asyncio
import enum
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

import structlog

from rubricd.backoff import iterate_delays
from rubricd.runtime import metrics

log = structlog.get_logger()

EJECTION_THRESHOLD = 3
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 8.0
# A replica that failed more than this share of its recent control requests is no evidence against a
# response. It may be a gateway with one faulty engine, or faulty only some of the time.
MAX_CONTROL_FAILURE_SHARE = 0.05
CONTROL_HISTORY_SECONDS = 30.0


class ControlResult(enum.Enum):
    VALID = enum.auto()
    MALFORMED = enum.auto()
    NO_REPLY = enum.auto()


class HealthState(enum.IntEnum):
    """Calls go to the replicas in the lowest state, and never to one that is MALFORMED."""

    HEALTHY = 0
    # It wrote malformed output, and its control request is running.
    UNVERIFIED = 1
    # Ejected for failed calls. Those cost no reward, so it is still used if it is the only choice.
    FAILING = 2
    # Ejected for malformed output.
    MALFORMED = 3


ControlRequest = Callable[[], Awaitable[ControlResult]]


class ReplicaHealth:
    def __init__(self, name: str, address: str) -> None:
        self.is_billed = False
        # Whether its next control request waits for `record_demand`.
        self.awaits_demand = False
        # Why the latest malformed output for a control request was malformed.
        self.control_error = ""
        self._demand = asyncio.Event()
        self._name = name
        self._address = address
        self._ejection: HealthState | None = None
        self._is_closed = False
        self._failure_count = 0
        # When the latest try with valid output started.
        self._valid_try_started_at = -math.inf
        # When each recent control request ended, and whether its output was malformed.
        self._control_history: deque[tuple[float, bool]] = deque(maxlen=200)
        self._verification: asyncio.Task[bool] | None = None
        self._readmission: asyncio.Task[None] | None = None

    @property
    def state(self) -> HealthState:
        is_verifying = self._verification and not self._verification.done()
        return self._ejection or (HealthState.UNVERIFIED if is_verifying else HealthState.HEALTHY)

    @property
    def is_ejected(self) -> bool:
        return self._ejection is not None

    def describe_ejection(self) -> str:
        """Empty unless the replica is ejected."""
        return f"{self._name} is ejected: {self._describe_reason()}" if self._ejection else ""

    def record_demand(self) -> None:
        """A job needs a replica of this pool."""
        self._demand.set()

    def record_reply(self) -> None:
        self._failure_count = 0

    def record_valid_output(self, try_started_at: float) -> None:
        self._valid_try_started_at = max(self._valid_try_started_at, try_started_at)

    def record_failure(self, control: ControlRequest, is_permanent: bool = False) -> None:
        self._failure_count += 1
        if is_permanent or self._failure_count >= EJECTION_THRESHOLD:
            self._eject(HealthState.FAILING, control)

    async def verify_output(self, try_started_at: float, control: ControlRequest) -> bool:
        """Whether the replica has produced valid output since a malformed try started.

        Concurrent callers share one control request.
        """
        while self._ejection is not HealthState.MALFORMED:
            if self._valid_try_started_at >= try_started_at:
                return True
            if not self._verification or self._verification.done():
                self._verification = asyncio.create_task(self._verify(control))
            if not await asyncio.shield(self._verification):
                break
        return False

    async def confirm_output(self, control: ControlRequest) -> bool:
        """The stricter check before an unscorable result or a forced verdict: a new control."""
        if self._ejection is HealthState.MALFORMED:
            return False
        is_valid = await self._run_control(control) is ControlResult.VALID
        since = time.monotonic() - CONTROL_HISTORY_SECONDS
        recent = [is_malformed for at, is_malformed in self._control_history if at >= since]
        return is_valid and sum(recent) <= MAX_CONTROL_FAILURE_SHARE * len(recent)

    def close(self) -> None:
        """Jobs may be waiting for the verification, so that is left to end by itself."""
        self._is_closed = True
        if self._readmission:
            self._readmission.cancel()

    def _describe_reason(self) -> str:
        if self._ejection is HealthState.FAILING:
            return "its calls fail"
        detail = self.control_error and f" ({self.control_error})"
        return f"its output is malformed even for a control request{detail}"

    async def _verify(self, control: ControlRequest) -> bool:
        for _ in range(2):  # a working model that samples can break its format once
            result = await self._run_control(control)
            if result is not ControlResult.MALFORMED:
                return result is ControlResult.VALID
        self._eject(HealthState.MALFORMED, control)
        return False

    async def _run_control(self, control: ControlRequest) -> ControlResult:
        started_at = time.monotonic()
        result = await control()
        if result is ControlResult.VALID:
            self.record_valid_output(started_at)
        self._control_history.append((time.monotonic(), result is ControlResult.MALFORMED))
        return result

    def _eject(self, state: HealthState, control: ControlRequest) -> None:
        if self._is_closed or (self._ejection and self._ejection >= state):
            return
        if self._readmission:
            self._readmission.cancel()
        self._ejection = state
        self._readmission = asyncio.create_task(self._readmit(control))
        metrics.EJECTIONS.labels(self._address).inc()
        log.warning("replica is ejected", replica=self._name, reason=self._describe_reason())

    async def _readmit(self, control: ControlRequest) -> None:
        for delay in iterate_delays(MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS):
            self._demand.clear()
            await asyncio.sleep(delay)
            if self.is_billed:
                self.awaits_demand = True
                try:
                    await self._demand.wait()
                finally:
                    self.awaits_demand = False
            if await self._run_control(control) is ControlResult.VALID:
                break
        self._ejection, self._failure_count = None, 0
        log.info("replica is readmitted", replica=self._name)
