"""The `plain` generator: a typed rubric from a small model that does not think.

Such a model writes no valid rubric by itself, so it gets one example, and a regex holds it to two
hard rules and one principle.
"""

from collections.abc import AsyncIterator

from rubricd import prompts
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import ModelOutputError
from rubricd.rubrics.escaping import escape_all_markers
from rubricd.rubrics.items import GENERATOR
from rubricd.rubrics.parse_rubric import parse_rubric
from rubricd.rubrics.transcripts import format_instruction
from rubricd.runtime.settings import BackendConfig
from rubricd.sandbox import Sandbox
from rubricd.workers.inference.replica import Replica
from rubricd.workers.inference.session import Session
from rubricd.workers.protocols import replica_checks
from rubricd.workers.protocols.base import ModelProtocol
from rubricd.workers.protocols.replica_checks import CheckResult

# The first try is greedy, so the same prompt gets the same rubric.
TEMPERATURES = (0.0, 0.4, 0.8)

_WORDS = r"[^\n\[\]<>]{8,140}"  # no new item, label or tag can start in them
RUBRIC = (
    r"<rubric>\n"
    rf"1\. The response must {_WORDS} \[Hard Rule\]\n"
    rf"2\. The response must {_WORDS} \[Hard Rule\]\n"
    rf"3\. The response {_WORDS} \[Principle\]\n"
    r"</rubric>"
)


class PlainGenerator(ModelProtocol):
    roles = (GENERATOR,)
    min_context_tokens = 8192

    def __init__(self, config: BackendConfig, sandbox: Sandbox | None) -> None:
        super().__init__(config, sandbox)
        names = "system", "request", "example_request", "example_rubric"
        texts = [prompts.read_prompt(f"plain_{name}") for name in names]
        self.prompt = "".join(texts) + RUBRIC
        system, self._request, example_request, example_rubric = map(str.strip, texts)
        self._example_messages = [
            {"role": "system", "content": system},
            {"role": "user", "content": self._request.format(instruction=example_request)},
            {"role": "assistant", "content": example_rubric},
        ]

    @classmethod
    async def check_replica(cls, replica: Replica) -> AsyncIterator[CheckResult]:
        yield await replica_checks.check_regex_support(replica)

    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        async with session.throttle_text_work():
            instruction = escape_all_markers(format_instruction(task.messages))
        request = self._request.format(instruction=instruction)
        reply = await session.chat(
            {
                "messages": [*self._example_messages, {"role": "user", "content": request}],
                "max_tokens": 512,
                "temperature": TEMPERATURES[try_index],
                "chat_template_kwargs": {"enable_thinking": False},
            },
            regex=RUBRIC,
        )
        if reply.is_truncated:
            raise ModelOutputError("the output was cut off")
        return queue.Outcome(rubric=parse_rubric(reply.content))
