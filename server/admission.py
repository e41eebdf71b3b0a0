"""Admission control for calls that have no flow-control window: unary gRPC and HTTP."""

from typing import Self

from rubricd.errors import RubricdError
from rubricd.rubrics import limits

MAX_CALL_COUNT = 4096


class AdmissionError(RubricdError):
    """The frontend is full. The same call may succeed later."""


class AdmissionController:
    """Limits open calls to MAX_CALL_COUNT, and their total cost to twice `queue_mib`."""

    def __init__(self, queue_mib: int) -> None:
        self._max_mib = 2 * queue_mib
        self._costs: dict[Reservation, int] = {}
        self._total_cost = 0

    def admit_call(self, cost: int) -> Reservation:
        """`cost` is in bytes. Raises `AdmissionError`."""
        if len(self._costs) >= MAX_CALL_COUNT:
            raise _make_admission_error(f"{MAX_CALL_COUNT:,} calls")
        reservation = Reservation(self)
        self.set_cost(reservation, cost)
        return reservation

    def set_cost(self, reservation: Reservation, cost: int) -> None:
        """Raises `AdmissionError`. The only open call is admitted at any cost."""
        other_cost = self._total_cost - self._costs.get(reservation, 0)
        if other_cost and other_cost + cost > self._max_mib * limits.MIB:
            raise _make_admission_error(f"{self._max_mib:,} MiB (twice --queue-mib)")
        self._costs[reservation] = cost
        self._total_cost = other_cost + cost

    def release_call(self, reservation: Reservation) -> None:
        self._total_cost -= self._costs.pop(reservation, 0)


class Reservation:
    """One admitted call. As a context manager, it is released when the block ends."""

    def __init__(self, controller: AdmissionController) -> None:
        self._controller = controller

    def release(self) -> None:
        self._controller.release_call(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def _make_admission_error(limit: str) -> AdmissionError:
    return AdmissionError(
        f"open Score, GetRubric and HTTP calls are limited to {limit}; "
        "retry later, or use ScoreStream"
    )
