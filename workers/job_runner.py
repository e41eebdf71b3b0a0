"""Run one role's jobs: the tries of its protocol, on the replicas of its pool."""

import hashlib
import json
from collections.abc import Callable

import structlog

from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import ModelOutputError, StatusError, UnavailableError, UnscorableError
from rubricd.rubrics.items import GENERATOR
from rubricd.rubrics.roles import parse_role
from rubricd.runtime import metrics
from rubricd.runtime.settings import BackendConfig
from rubricd.workers.inference.errors import MisconfiguredBackendError
from rubricd.workers.inference.pool import Pool
from rubricd.workers.inference.session import Session
from rubricd.workers.protocols.base import LAST_TRY, MAX_TRIES, ModelProtocol
from rubricd.workers.protocols.control import ControlRunner

log = structlog.get_logger()


class JobRunner:
    def __init__(
        self, role: str, backend: BackendConfig, protocol: ModelProtocol, pool: Pool
    ) -> None:
        self.pool = pool
        self._role = role
        self._backend = backend
        self._protocol = protocol
        # Request fields, such as the temperature, change the verdicts as the prompt does.
        request = json.dumps(backend.request, sort_keys=True) if backend.request else ""
        self._prompt_hash = hashlib.sha256((protocol.prompt + request).encode()).hexdigest()[:16]
        self._session_config = ControlRunner(protocol, parse_role(role)[1], pool).session_config

    def build_offer(self) -> queue.Offer:
        offer = queue.Offer(
            role=self._role,
            model=self._describe_model(self.pool.model),
            slots=self.pool.slots,
            warnings=self.pool.list_warnings(),
        )
        required = self._protocol.min_context_tokens
        if 0 < (context_length := self.pool.context_length) < required:
            offer.warnings.append(
                f"{self.pool.model[0]} has a context of {context_length:,} tokens, so long texts "
                f"will fail: serve it with --max-model-len {required}"
            )
        if not offer.slots:
            problem = self.pool.problem
            offer.problem = str(problem)
            offer.misconfigured = isinstance(problem, MisconfiguredBackendError)
        return offer

    async def run_job(
        self, job: queue.Assignment, on_tool_call: Callable[[api.ToolCall], None]
    ) -> queue.Outcome:
        """Always returns an outcome, so that a fault in one job reaches no other."""
        session = Session(self._session_config, job.request_id, on_tool_call, len(job.task))
        try:
            outcome = await self._run_tries(job, session)
            outcome.status = api.STATUS_OK
            outcome.is_deterministic = self._protocol.is_deterministic
        except StatusError as failure:
            outcome = queue.Outcome(status=failure.status, error=failure.error)
            log.info("job failed", request_id=job.request_id, code=failure.error.code)
        except Exception as error:
            log.exception("job crashed", request_id=job.request_id)
            fault = UnavailableError(
                "internal", f"worker raised {type(error).__name__}; see its log"
            )
            outcome = queue.Outcome(status=fault.status, error=fault.error)
        outcome.model.CopyFrom(self._describe_model(session.model))
        outcome.usage.CopyFrom(session.usage)
        return outcome

    def _describe_model(self, identity: tuple[str, str]) -> queue.Model:
        name, root = identity
        return queue.Model(
            protocol=self._backend.protocol,
            name=name,
            root=root,
            prompt=self._prompt_hash,
            judge_name="" if self._backend.is_generator else self._backend.name,
        )

    async def _run_tries(self, job: queue.Assignment, session: Session) -> queue.Outcome:
        """A try is spent only if its replica is shown to work. Otherwise the job goes elsewhere."""
        task = queue.Task.FromString(job.task)
        if not self._protocol.truncates_answer:
            session.check_length(len(task.answer) + sum(len(step.content) for step in task.steps))
        spent_count = 0
        for _ in range(2 * MAX_TRIES + len(self.pool.replicas)):
            try:
                outcome = await self._protocol.run_try(task, session, spent_count)
            except ModelOutputError as error:
                reason = str(error)
                spent_count += await session.verify_replicas(is_final=spent_count == LAST_TRY)
            else:
                if not outcome.forced_verdict:
                    session.record_valid_output()
                    return outcome
                if await session.verify_replicas(is_final=True):  # any output would look valid
                    return outcome
                reason = "the verdict is valid only under a constraint"
            metrics.RESAMPLES.labels(self._role).inc()
            log.debug("malformed output", request_id=job.request_id, reason=reason)
            if spent_count == MAX_TRIES:
                if self._role == GENERATOR:
                    message = f"no valid rubric in {MAX_TRIES} tries: {reason}"
                    raise UnavailableError("no_valid_rubric", message)
                raise UnscorableError(
                    "no_valid_verdict", f"no valid verdict in {MAX_TRIES} tries: {reason}"
                )
            session.start_next_try()
        message = f"{self.pool.model[0]} writes malformed output for control requests too: {reason}"
        raise UnavailableError("backend_down", message)
