"""HuatuoGPT-3-Grader: every item of a points rubric in one generation."""

from collections.abc import AsyncIterator

from rubricd import prompts
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import ModelOutputError
from rubricd.rubrics.escaping import escape_control_markers
from rubricd.rubrics.items import POINTS
from rubricd.rubrics.thinking import (
    ONEPO_ANSWER_CHARACTERS,
    apply_onepo_markers,
    list_visible_turns,
)
from rubricd.rubrics.transcripts import format_transcript
from rubricd.rubrics.verdicts import parse_booleans
from rubricd.runtime.settings import BackendConfig
from rubricd.sandbox import Sandbox
from rubricd.workers.inference.replica import Replica
from rubricd.workers.inference.session import Session
from rubricd.workers.protocols import replica_checks
from rubricd.workers.protocols.base import LAST_TRY, ModelProtocol
from rubricd.workers.protocols.replica_checks import CheckResult

TEMPERATURES = (0.0, 0.2, 0.4)


class HuatuoGrader(ModelProtocol):
    """Shows the grader the whole answer."""

    roles = (POINTS,)
    is_deterministic = True
    min_context_tokens = 32_768  # Qwen3-8B's own

    def __init__(self, config: BackendConfig, sandbox: Sandbox | None) -> None:
        super().__init__(config, sandbox)
        self.prompt = prompts.read_prompt("huatuo_grading")

    @classmethod
    async def check_replica(cls, replica: Replica) -> AsyncIterator[CheckResult]:
        yield await replica_checks.check_regex_support(replica)

    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        rubrics = "\n".join(
            f"{i}. ({item.points:+g}pts) {item.criterion}" for i, item in enumerate(task.rubric, 1)
        )
        async with session.throttle_text_work():
            conversation, is_truncated = self._format_conversation(task)
            content = self.prompt.format(
                conversation=escape_control_markers(conversation),
                rubrics=escape_control_markers(rubrics),
            )
        count = len(task.rubric)
        # A constraint would hide a replica that writes nonsense, so only the last try has one.
        is_forced = try_index == LAST_TRY
        reply = await session.chat(
            {
                "messages": [{"role": "user", "content": content}],
                "max_tokens": max(256, 64 + 4 * count),
                "temperature": TEMPERATURES[try_index],
                "chat_template_kwargs": {"enable_thinking": False},
            },
            regex=rf"\[(true|false)(, (true|false)){{{count - 1}}}\]" if is_forced else None,
        )
        if reply.is_truncated:
            raise ModelOutputError("the output was cut off")
        async with session.throttle_text_work():
            met = parse_booleans(reply.content, count, shown=conversation)
        return queue.Outcome(scores=map(int, met), truncated=is_truncated, forced_verdict=is_forced)

    def _format_conversation(self, task: queue.Task) -> tuple[str, bool]:
        """Returns the text of the `{conversation}` slot, and whether the answer is truncated."""
        turns = [*list_visible_turns(task.messages, task.steps), ("assistant", task.answer.strip())]
        return format_transcript(turns, "\n"), False


class OnepoGrader(HuatuoGrader):
    """Prepares the answer as OnePO's trainer does, which lets a policy hide text."""

    min_context_tokens = 16_384
    truncates_answer = True

    def _format_conversation(self, task: queue.Task) -> tuple[str, bool]:
        answer = apply_onepo_markers(task.answer)
        turns = [f"{turn.role}: {turn.content}" for turn in (*task.messages, *task.steps)]
        conversation = "\n".join([*turns, f"assistant: {answer[:ONEPO_ANSWER_CHARACTERS]}"])
        return conversation, len(answer) > ONEPO_ANSWER_CHARACTERS
