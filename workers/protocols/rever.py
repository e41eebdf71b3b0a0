"""ReVeR's rubric generator and its agentic judge, as the model card describes them."""

import asyncio
import dataclasses
import functools
import json
import re
from collections.abc import AsyncIterator
from typing import Any

import structlog

from rubricd.errors import StartupError
from rubricd.prompts.rever import BUILTIN_TOOLS, PromptsError, ReverPrompts, load_rever_prompts
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import ModelOutputError, StatusError, UnavailableError
from rubricd.rubrics.escaping import (
    dump_escaped_json,
    escape_assistant_text,
    escape_control_markers,
    has_control_markers,
)
from rubricd.rubrics.items import GENERATOR, TYPED, format_labelled_item
from rubricd.rubrics.parse_rubric import parse_rubric
from rubricd.rubrics.thinking import END_THINK
from rubricd.rubrics.transcripts import format_instruction
from rubricd.rubrics.verdicts import Verdict, parse_verdict
from rubricd.runtime import metrics
from rubricd.runtime.findings import FAIL, OK, Finding
from rubricd.runtime.settings import BackendConfig
from rubricd.sandbox import Reply, Sandbox, SandboxUnavailableError
from rubricd.workers.inference.replica import Replica
from rubricd.workers.inference.session import Session
from rubricd.workers.protocols import replica_checks
from rubricd.workers.protocols.base import LAST_TRY, ModelProtocol
from rubricd.workers.protocols.qwen_output_parser import Call, Turn, read_turn
from rubricd.workers.protocols.replica_checks import CheckResult
from rubricd.workers.protocols.rever_forced_verdict import force_verdict

MAX_TOKENS = 8192
# A field that is left out takes the checkpoint's default, so all are sent.
SAMPLING = {
    "temperature": 1.0,
    "top_p": 0.95,
    "top_k": 20,
    "presence_penalty": 1.5,
    "max_tokens": MAX_TOKENS,
    "chat_template_kwargs": {"enable_thinking": True},
    "return_token_ids": True,  # for `read_turn`
}
MAX_TOOL_CALLS = 3


log = structlog.get_logger()


@functools.cache
def _load_prompts(source: str) -> ReverPrompts:
    try:
        prompts = load_rever_prompts(source)
    except PromptsError as error:
        raise StartupError(str(error)) from error
    log.info("prompts loaded", source=source, tool_definition=_describe_tool_source(prompts))
    return prompts


def _describe_tool_source(prompts: ReverPrompts) -> str:
    return "our wording" if prompts.tools is BUILTIN_TOOLS else "the wording in rever.py"


class _ReverProtocol(ModelProtocol):
    min_context_tokens = 32_768

    @classmethod
    def check_settings(cls, config: BackendConfig) -> list[Finding]:
        try:
            tool_source = _describe_tool_source(_load_prompts(config.rever_prompts))
        except StartupError as error:
            text, _, fix = str(error).partition("\n")
            return [Finding(FAIL, "prompts", text, fix)]
        return [Finding(OK, "prompts", f"from {config.rever_prompts}; the tool has {tool_source}")]

    @classmethod
    async def check_replica(cls, replica: Replica) -> AsyncIterator[CheckResult]:
        yield await replica_checks.check_vllm_version(replica)
        question = "What is 2 + 2? Answer in one word."
        reply = await replica_checks.ask_question(replica, question, SAMPLING)
        yield replica_checks.check_reasoning_parser(reply)
        yield await replica_checks.check_raw_tokens(replica, reply)


class ReverGenerator(_ReverProtocol):
    roles = (GENERATOR,)

    def __init__(self, config: BackendConfig, sandbox: Sandbox | None) -> None:
        super().__init__(config, sandbox)
        self.prompt = _load_prompts(config.rever_prompts).generator

    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        async with session.throttle_text_work():
            instruction = format_instruction(task.messages)
            content = self.prompt.format(
                instruction=escape_control_markers(instruction), context=""
            )
            saw_markers = has_control_markers(instruction)
        reply = await session.chat({"messages": [{"role": "user", "content": content}], **SAMPLING})
        turn = await read_turn(reply, session, "</rubric>", saw_markers)
        return queue.Outcome(rubric=parse_rubric(turn.content))


@dataclasses.dataclass
class _JudgmentState:
    # The variables of the judge's programs.
    texts: dict[str, str]
    # All of the users' text, in which a verdict is a quote.
    shown: str
    saw_markers: bool
    messages: list[dict[str, Any]]
    tool_calls: list[api.ToolCall] = dataclasses.field(default_factory=list)
    # Of the latest reply.
    thinking: str = ""


class ReverJudge(_ReverProtocol):
    roles = (TYPED,)
    needs_sandbox = True

    def __init__(self, config: BackendConfig, sandbox: Sandbox | None) -> None:
        super().__init__(config, sandbox)
        assert sandbox
        self._sandbox = sandbox
        self._prompts = _load_prompts(config.rever_prompts)
        self.prompt = self._prompts.judge + json.dumps(self._prompts.tools)

    @classmethod
    async def check_replica(cls, replica: Replica) -> AsyncIterator[CheckResult]:
        async for result in super().check_replica(replica):
            yield result
        yield await replica_checks.check_tool_parser(replica, SAMPLING)

    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        async with session.throttle_text_work():
            judgment = self._start_judgment(task)
        try:
            verdict = await self._request_verdict(task, judgment, session)
            is_forced = False
        except ModelOutputError:
            if try_index < LAST_TRY:
                raise
            answer = await force_verdict(session, judgment.messages, judgment.thinking, task.rubric)
            async with session.throttle_text_work():
                verdict = parse_verdict(answer, task.rubric, judgment.shown)
            is_forced = True
        return queue.Outcome(
            scores=verdict.scores,
            explanations=verdict.explanations,
            tool_calls=judgment.tool_calls,
            forced_verdict=is_forced,
        )

    def _start_judgment(self, task: queue.Task) -> _JudgmentState:
        instruction = format_instruction(task.messages, task.steps)
        texts = {"instruction": instruction, "response": task.answer}
        rubrics = [
            {"rubric_id": i, "criterion": format_labelled_item(item)}
            for i, item in enumerate(task.rubric, 1)
        ]
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": self._prompts.judge},
            {"role": "user", "content": dump_escaped_json({**texts, "rubrics": rubrics})},
        ]
        shown = "\n".join([*texts.values(), *(item.criterion for item in task.rubric)])
        return _JudgmentState(texts, shown, has_control_markers(shown), messages)

    async def _request_verdict(
        self, task: queue.Task, judgment: _JudgmentState, session: Session
    ) -> Verdict:
        """Every turn but the last spends a tool call, so there are at most four model calls."""
        input_leaves_room = False
        while True:
            remaining_calls = MAX_TOOL_CALLS - len(judgment.tool_calls)
            tools = {"tools": self._prompts.tools} if remaining_calls else {}
            try:
                reply = await session.chat({"messages": judgment.messages, **tools, **SAMPLING})
            except StatusError as failure:
                if failure.error.code == "too_long" and input_leaves_room:
                    raise ModelOutputError("the judge's own turns filled the context") from None
                raise
            input_leaves_room = input_leaves_room or session.leaves_room(reply, MAX_TOKENS)
            judgment.thinking = reply.reasoning or reply.content.partition(END_THINK)[0]
            if reply.tool_calls and len(reply.token_ids) >= MAX_TOKENS:
                raise ModelOutputError(
                    "the output was cut off"
                )  # which vLLM 0.18 reports as a call
            turn = await read_turn(reply, session, "</judge>", judgment.saw_markers)
            if not turn.calls:
                break
            if not remaining_calls:
                raise ModelOutputError("the judge called a tool after its last allowed call")
            runs = (
                self._run_tool_call(call, judgment.texts) for call in turn.calls[:remaining_calls]
            )
            replies = await asyncio.gather(*runs)
            for call, result in zip(turn.calls, replies, strict=False):
                tool_call = api.ToolCall(code=call.code or "", **dataclasses.asdict(result))
                judgment.tool_calls.append(tool_call)
                session.on_tool_call(tool_call)
            judgment.messages += _build_history(turn, replies, first_id=len(judgment.messages))
        async with session.throttle_text_work():
            return parse_verdict(turn.content, task.rubric, judgment.shown, turn.is_lossy)

    async def _run_tool_call(self, call: Call, texts: dict[str, str]) -> Reply:
        if call.name != "python" or call.code is None:
            metrics.TOOL_CALLS.labels("rejected").inc()
            return _build_error_result(
                "The only tool is `python`, and it takes the string argument `code`."
            )
        try:
            reply = await self._sandbox.run(call.code, texts)
        except SandboxUnavailableError as error:
            raise UnavailableError("sandbox_down", str(error)) from error
        metrics.TOOL_CALLS.labels("ok" if reply.ok else "failed").inc()
        return reply


def _build_error_result(reason: str) -> Reply:
    return Reply(ok=False, stdout="", result=None, error=reason)


def _build_history(turn: Turn, replies: list[Reply], first_id: int) -> list[dict[str, Any]]:
    """The judge's turn, then a reply to every call in it, run or not."""
    calls, answers = [], []
    for i, call in enumerate(turn.calls):
        call_id = call.id or f"call_{first_id + i}"
        # The template writes both into the prompt as they are, and vLLM 0.18 refuses broken JSON.
        name = re.sub(r"[^\w.-]", "_", call.name) or "unnamed"
        arguments = json.dumps(
            {} if call.code is None else {"code": escape_assistant_text(call.code)}
        )
        function = {"name": name, "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        reply = replies[i] if i < len(replies) else _build_error_result("No tool calls are left.")
        content = dump_escaped_json(dataclasses.asdict(reply))
        answers.append({"role": "tool", "tool_call_id": call_id, "content": content})
    thinking = escape_assistant_text(turn.thinking)
    assistant = {
        "role": "assistant",
        "content": escape_assistant_text(turn.content),
        "reasoning": thinking,  # vLLM
        "reasoning_content": thinking,  # SGLang, and vLLM before 0.11
        "tool_calls": calls,
    }
    return [assistant, *answers]
