"""Control requests: a fixed job that shows whether a replica can follow a protocol."""

import asyncio
from collections.abc import AsyncIterator

import structlog

from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import ModelOutputError, StatusError
from rubricd.rubrics.items import GENERATOR
from rubricd.runtime.findings import FAIL, OK, WARN
from rubricd.workers.inference.pool import Pool
from rubricd.workers.inference.replica import Replica
from rubricd.workers.inference.replica_health import ControlResult
from rubricd.workers.inference.session import ControlSession, SessionConfig
from rubricd.workers.protocols.base import ModelProtocol
from rubricd.workers.protocols.replica_checks import CHECK_TIMEOUT, CheckResult

log = structlog.get_logger()


class ControlRunner:
    """Runs the control task of `protocol` for `role`, which is GENERATOR or a rubric kind."""

    def __init__(self, protocol: ModelProtocol, role: str, pool: Pool) -> None:
        self.session_config = SessionConfig(pool, protocol.min_context_tokens, self.run_control)
        self._protocol = protocol
        self._role = role

    async def run_control(self, replica: Replica, routing_key: str) -> ControlResult:
        try:
            await self._run_task(replica, routing_key)
        except ModelOutputError as error:
            replica.health.control_error = str(error)
            return ControlResult.MALFORMED
        except StatusError:
            return ControlResult.NO_REPLY
        except Exception:  # the task that readmits a replica must survive any reply
            log.exception("control request crashed", replica=replica.name)
            return ControlResult.NO_REPLY
        return ControlResult.VALID

    async def check_replica(self, replica: Replica) -> CheckResult:
        """Fails where a worker would eject `replica`. Raises `TimeoutError`."""
        subject = "control task" if self._role == GENERATOR else f"{self._role} control task"
        try:
            async with asyncio.timeout(CHECK_TIMEOUT):
                try:
                    outcome = await self._run_task(replica, "")
                except ModelOutputError:  # a working model that samples can break its format once
                    outcome = await self._run_task(replica, "")
        except ModelOutputError as error:
            fix = "check the protocol, the model, its prompt_file and its server's parsers"
            return CheckResult(FAIL, f"malformed output for the {subject}: {error}", fix)
        except StatusError as error:
            return CheckResult(FAIL, f"no answer to the {subject}: {error}")
        if outcome.scores and not outcome.scores[0]:
            text = f"a wrong verdict on the {subject}: it missed that a response names Paris"
            return CheckResult(WARN, text, "use a stronger model, or check its prompt")
        return CheckResult(OK, f"passes the {subject}")

    async def _run_task(self, replica: Replica, routing_key: str) -> queue.Outcome:
        session = ControlSession(self.session_config, replica, routing_key)
        return await self._protocol.run_try(
            self._protocol.build_control_task(self._role), session, 0
        )


async def check_control_tasks(
    protocol: ModelProtocol, pool: Pool, replica: Replica
) -> AsyncIterator[CheckResult]:
    """For `rubricd doctor`: runs the control task of each role. Raises `TimeoutError`."""
    for role in protocol.roles:
        result = await ControlRunner(protocol, role, pool).check_replica(replica)
        yield result
        if result.level == FAIL:
            return
    if rejected := sorted(replica.rejected_fields):
        yield CheckResult(OK, f"rejects {', '.join(rejected)}, which calls therefore leave out")
