"""The workers connected to a frontend, and their offers for each role."""

from collections import Counter
from dataclasses import dataclass, field

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import InvalidError, StatusError, UnavailableError
from rubricd.rubrics.items import GENERATOR, POINTS, TYPED
from rubricd.rubrics.roles import parse_role
from rubricd.server.scheduler.jobs import Job

_NO_BACKEND_MESSAGES = {
    GENERATOR: "no worker has a rubric generator: set --rubric-url, or send a rubric",
    TYPED: "no worker has a judge for typed rubrics: set --judge-url",
    POINTS: "no worker has a judge for points rubrics: set --grader-url or --judge checklist",
}


@dataclass(eq=False)
class WorkerState:
    identity: bytes
    presence: queue.Presence
    connected_at: float
    last_seen_at: float
    # The slots of its accepted offers, by role.
    slots: Counter[str] = field(default_factory=Counter)
    running_counts: Counter[str] = field(default_factory=Counter)
    jobs: dict[Job, None] = field(default_factory=dict)
    # Its quarantined jobs, counted by `Quarantine.max_colocated_jobs`.
    colocation_limits: Counter[float] = field(default_factory=Counter)
    # Why an offer is rejected, and the last such reason sent to the worker.
    refusal: str = ""
    last_sent_refusal: str = ""

    def count_free_slots(self, role: str) -> int:
        return self.slots[role] - self.running_counts[role]


class WorkerRegistry:
    def __init__(self, has_uniform_workers: bool = True) -> None:
        """With `has_uniform_workers`, no worker can connect later with further judges."""
        self._has_uniform_workers = has_uniform_workers
        # The default roles, and every other that a worker has offered. Callers cannot add one.
        self.roles = dict.fromkeys((GENERATOR, TYPED, POINTS))
        self.workers: dict[bytes, WorkerState] = {}
        # The active model of each role that has ever had a slot. It changes only when no worker
        # serves it any more, so that two models never judge concurrently.
        self.models: dict[str, queue.Model] = {}

    def count_slots(self, role: str) -> int:
        return sum(worker.slots[role] for worker in self.workers.values())

    def list_serving_workers(self, role: str) -> list[WorkerState]:
        """Returns the workers with slots for `role`, longest-connected first."""
        return [worker for worker in self.workers.values() if worker.slots[role]]

    def list_offers(self, role: str) -> list[tuple[WorkerState, queue.Offer]]:
        return [
            (worker, offer)
            for worker in self.workers.values()
            for offer in worker.presence.offers
            if offer.role == role
        ]

    def describe_backends(self) -> list[api.Backend]:
        """Returns the generator, and each judge once for each kind of rubric, defaults first."""
        backends: dict[tuple[str, str], api.Backend] = {}
        for role in self.roles:
            if offers := self.list_offers(role):
                model, slots = self.models.get(role, offers[0][1].model), self.count_slots(role)
                kind = parse_role(role)[1]
                backend = api.Backend(
                    role=kind,
                    name=model.protocol,
                    model=model.name,
                    slots=slots,
                    problem="" if slots else self.get_unavailable_reason(role).error.message,
                    root=model.root,
                    prompt=model.prompt,
                    warnings=sorted({text for _, offer in offers for text in offer.warnings}),
                    judge_name=model.judge_name,
                    is_default=role in (TYPED, POINTS),
                )
                backends.setdefault((model.judge_name, kind), backend)
        return list(backends.values())

    def update_slots(self) -> None:
        """Selects each role's model, and gives slots only to the workers that offer it."""
        for worker in self.workers.values():
            worker.slots.clear()
            worker.refusal = ""
            self.roles |= dict.fromkeys(offer.role for offer in worker.presence.offers)
        for role in self.roles:
            offers = self.list_offers(role)
            ready_offers = [
                (worker, offer)
                for worker, offer in offers
                if offer.slots and not worker.presence.draining
            ]
            is_model_in_use = any(
                offer.model == self.models.get(role)
                and (worker.running_counts[role] or not worker.presence.draining)
                for worker, offer in offers
            )
            if ready_offers and not is_model_in_use:
                self.models[role] = ready_offers[0][1].model
            for worker, offer in ready_offers:
                if offer.model == self.models[role]:
                    worker.slots[role] = offer.slots
                else:
                    worker.refusal = (
                        f"the {role} role is served by {describe_model(self.models[role])} until "
                        f"its workers disconnect; not using {describe_model(offer.model)}"
                    )

    def is_changing_model(self, role: str) -> bool:
        """Whether a new model for `role` is waiting for the previous model's jobs to drain."""
        offers = self.list_offers(role)
        is_draining = any(
            worker.presence.draining and worker.running_counts[role] for worker, _ in offers
        )
        return is_draining and any(
            offer.slots and not worker.presence.draining for worker, offer in offers
        )

    def is_role_misconfigured(self, role: str) -> bool:
        """Whether `role`, which has no slots, lacks them because of a configuration error."""
        if role not in self.models:
            return bool(self.workers)
        offers = self.list_offers(role)
        return bool(offers) and all(offer.misconfigured for _, offer in offers)

    def get_unavailable_reason(self, role: str) -> StatusError:
        """Returns the error that explains why `role` has no slots."""
        for _, offer in self.list_offers(role):
            if offer.problem:
                code = "backend_misconfigured" if offer.misconfigured else "backend_down"
                return UnavailableError(code, offer.problem)
        if self.workers and role not in self.models:
            return self._describe_missing_backend(role)
        return UnavailableError("no_worker", f"no worker for the {role} role is connected")

    def _describe_missing_backend(self, role: str) -> StatusError:
        judge_name, kind = parse_role(role)
        known_names = ", ".join(
            name for name, other_kind in map(parse_role, self.roles) if name and other_kind == kind
        )
        if not judge_name and not known_names:
            return UnavailableError("no_backend", _NO_BACKEND_MESSAGES[role])
        problem = (
            f"{judge_name!r} is not a judge for {kind} rubrics"
            if judge_name
            else f"is missing, and no judge has {kind!r} in default_for"
        ) + f"; the judges for {kind} rubrics are: {known_names or '(none)'}"
        if self._has_uniform_workers:
            return InvalidError("judge", problem)
        return UnavailableError("no_backend", f"judge {problem}")


def describe_model(model: queue.Model) -> str:
    return f"{model.name} ({model.protocol}, root {model.root or 'unknown'}, prompt {model.prompt})"
