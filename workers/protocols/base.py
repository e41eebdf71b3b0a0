"""The base class of generators and judges."""

import abc
from collections.abc import AsyncIterator
from typing import ClassVar

from rubricd.errors import StartupError
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.items import POINTS
from rubricd.runtime.findings import Finding
from rubricd.runtime.settings import BackendConfig
from rubricd.sandbox import Sandbox
from rubricd.workers.inference.replica import Replica
from rubricd.workers.inference.request_fields import TOKEN_LIMIT_FIELDS, check_request_fields
from rubricd.workers.inference.session import Session
from rubricd.workers.protocols.replica_checks import CheckResult

MAX_TRIES = 3
LAST_TRY = MAX_TRIES - 1


class ModelProtocol(abc.ABC):
    # From `rubrics.items`: the rubric kinds that it judges, TYPED and POINTS, or else GENERATOR.
    roles: ClassVar[tuple[str, ...]]
    # An input that overflows a smaller context than this is the server's fault, not the response's.
    min_context_tokens: ClassVar[int]
    # Whether a second sample would repeat the first. Ranking then judges each response once.
    is_deterministic: ClassVar[bool] = False
    # Whether `sandbox` must be given. The worker refuses to start if it cannot confine programs.
    needs_sandbox: ClassVar[bool] = False
    # Whether it shortens a long answer by itself, so that no answer is refused for its length.
    truncates_answer: ClassVar[bool] = False
    # Whether `prompt_file` can replace its prompt.
    takes_prompt_file: ClassVar[bool] = False
    # The request fields that it depends on, and that the user's `request` therefore must not set.
    protocol_fields: ClassVar[frozenset[str]] = frozenset(
        {*TOKEN_LIMIT_FIELDS, "response_format", "chat_template_kwargs", "return_token_ids"}
    )

    # All the prompt text that it uses. Its hash is part of the judge's identity.
    prompt: str

    def __init__(self, config: BackendConfig, sandbox: Sandbox | None) -> None:
        """Validates `config`. A subclass also loads `prompt`. Raises `StartupError`."""
        if config.prompt is not None and not self.takes_prompt_file:
            raise StartupError(
                f"{config.name} has a prompt_file, but the {config.protocol} protocol takes none"
            )
        try:
            check_request_fields(config.request, self.protocol_fields)
        except StartupError as error:
            raise StartupError(f"the `request` of {config.name} {error}") from None

    @abc.abstractmethod
    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        """A generator sets the outcome's `rubric`. A judge sets `scores`, one for each item.

        Raises `ModelOutputError` to be tried again, up to MAX_TRIES times in all, and `StatusError`
        to end the job. If it constrains the output only on LAST_TRY, it sets `forced_verdict`.
        Control requests come through here too, with the task of `build_control_task`.
        """

    @classmethod
    def check_settings(cls, config: BackendConfig) -> list[Finding]:
        """For `rubricd doctor`: checks what `__init__` loads."""
        return []

    @classmethod
    async def check_replica(cls, replica: Replica) -> AsyncIterator[CheckResult]:
        """For `rubricd doctor`: checks the server's features that the control task does not."""
        return
        yield

    def build_control_task(self, role: str) -> queue.Task:
        return build_control_task(role)


def build_control_task(role: str) -> queue.Task:
    """A job for which every working model gives valid output."""
    item = api.RubricItem(criterion="The response names Paris.", kind=api.KIND_HARD_RULE)
    if role == POINTS:
        item.kind, item.points = api.KIND_POINTS, 1
    return queue.Task(
        messages=[api.Message(role="user", content="Name the capital of France.")],
        rubric=[item],
        answer="The capital of France is Paris.",
    )
