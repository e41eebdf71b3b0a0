"""Protocols for any chat model: the `all_items` and `per_item` judges, and a rubric generator.

They send only fields of OpenAI's Chat Completions API, and require only `model` and `messages`.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from rubricd import prompts
from rubricd.errors import StartupError
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import ModelOutputError, UnavailableError
from rubricd.rubrics.items import GENERATOR, LABELS, POINTS, TYPED, Items
from rubricd.rubrics.parse_rubric import parse_rubric
from rubricd.rubrics.thinking import list_visible_turns, strip_thinking
from rubricd.rubrics.transcripts import format_transcript
from rubricd.rubrics.verdicts import (
    QuoteDetector,
    Verdict,
    build_verdict_schema,
    parse_json_verdict,
)
from rubricd.runtime.findings import OK, Finding
from rubricd.runtime.settings import BackendConfig
from rubricd.sandbox import Sandbox
from rubricd.workers.inference.completions import Body, Reply
from rubricd.workers.inference.session import Session
from rubricd.workers.protocols.base import LAST_TRY, ModelProtocol, build_control_task
from rubricd.workers.protocols.prompt_template import PromptTemplate

# The output limit of a call is THINKING_TOKENS, plus ITEM_TOKENS for each item after the first.
THINKING_TOKENS = 8192
ITEM_TOKENS = 128
NO_REFERENCE = "(none)"
# It is part of the item, so that a prompt that knows only `criteria_met` can grade a principle.
PRINCIPLE_NOTE = (
    '(For this item, give "score" in place of "criteria_met": an integer from 0, not met at all, '
    "to 100, could not be met better.)"
)


class _GeneralProtocol(ModelProtocol):
    min_context_tokens = 16_384
    takes_prompt_file = True
    protocol_fields = frozenset[str]()
    required_slots: ClassVar[tuple[str, ...]]
    optional_slots: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: BackendConfig, sandbox: Sandbox | None) -> None:
        super().__init__(config, sandbox)
        text = self._read_default_prompt() if config.prompt is None else config.prompt
        try:
            self._template = PromptTemplate(text, self.required_slots, self.optional_slots)
        except StartupError as error:
            raise StartupError(f"the prompt_file of {config.name} {error}") from None
        self.prompt = self._template.text

    def _read_default_prompt(self) -> str:
        raise NotImplementedError


def _extract_answer(reply: Reply) -> str:
    """Returns the reply without its thinking, whether or not the server has parsed that."""
    if reply.refusal:
        raise ModelOutputError("the model refused to answer")
    if reply.is_truncated:
        raise ModelOutputError("the output was cut off at its token limit")
    # An explanation may mention the closing tag.
    is_answer = reply.content.lstrip().startswith(("{", "```"))
    answer = reply.content if is_answer else strip_thinking(reply.content)
    if answer is None or (reply.reasoning and not answer.strip()):
        raise ModelOutputError("the reply has thinking but no answer")
    return answer


class GeneralGenerator(_GeneralProtocol):
    roles = (GENERATOR,)
    required_slots = ("conversation",)

    def _read_default_prompt(self) -> str:
        template = prompts.read_prompt("builtin_rubric")
        return template.format(instruction="{conversation}", context="")

    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        async with session.throttle_text_work():
            transcript = format_transcript(list_visible_turns(task.messages), "\n\n")
            content = self._template.render(conversation=self._template.escape(transcript))
        reply = await session.chat(
            {"messages": [{"role": "user", "content": content}]},
            optional={"max_completion_tokens": THINKING_TOKENS},
        )
        return queue.Outcome(rubric=parse_rubric(_extract_answer(reply)))


@dataclasses.dataclass(frozen=True)
class _JudgeInput:
    """What all calls of one try share."""

    # The escaped texts of the {conversation} and {reference} slots.
    slot_texts: dict[str, str]
    quotes: QuoteDetector
    is_last_try: bool


class _GeneralJudge(_GeneralProtocol):
    roles = (TYPED, POINTS)
    optional_slots = ("reference",)
    # Whether a call has all items, and its answer has a key for each item's number.
    is_numbered: ClassVar[bool]

    def __init__(self, config: BackendConfig, sandbox: Sandbox | None) -> None:
        super().__init__(config, sandbox)
        self.prompt += PRINCIPLE_NOTE

    @classmethod
    def check_settings(cls, config: BackendConfig) -> list[Finding]:
        if config.prompt is None or "{reference}" in config.prompt:
            return []
        text = "its prompt_file has no {reference} slot, so it sees no record's reference"
        return [Finding(OK, f"judge {config.name}", text)]

    def build_control_task(self, role: str) -> queue.Task:
        """A model that cannot write `score` must fail the control, and not the responses."""
        task = build_control_task(role)
        if role == TYPED:
            task.rubric.add(criterion="The response is easy to read.", kind=api.KIND_PRINCIPLE)
        return task

    async def _prepare_input(
        self, task: queue.Task, session: Session, try_index: int
    ) -> _JudgeInput:
        async with session.throttle_text_work():
            turns = [*list_visible_turns(task.messages, task.steps), ("assistant", task.answer)]
            texts = {
                "conversation": format_transcript(turns, "\n\n"),
                "reference": task.reference or NO_REFERENCE,
            }
            shown = "\n".join([*texts.values(), *(item.criterion for item in task.rubric)])
            slot_texts = {name: self._template.escape(text) for name, text in texts.items()}
        return _JudgeInput(slot_texts, QuoteDetector(shown), try_index == LAST_TRY)

    def _format_item(self, item: api.RubricItem) -> str:
        """An item with points has HealthBench's layout."""
        label = LABELS.get(item.kind) or f"[{item.points:.15g}]"
        note = f" {PRINCIPLE_NOTE}" if item.kind == api.KIND_PRINCIPLE else ""
        return f"{label} {self._template.escape(item.criterion)}{note}"

    async def _request_verdict(
        self, content: str, items: Items, judge_input: _JudgeInput, session: Session
    ) -> queue.Outcome:
        """If the last try is malformed too, asks for the verdict alone, without thinking."""

        async def request_reply(is_forced: bool) -> Reply:
            schema = build_verdict_schema(items, self.is_numbered, has_explanations=not is_forced)
            optional: Body = {
                "max_completion_tokens": THINKING_TOKENS + ITEM_TOKENS * (len(items) - 1),
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "verdict", "strict": True, "schema": schema},
                },
            }
            if is_forced:
                optional["reasoning_effort"] = "none"
            messages = [{"role": "user", "content": content}]
            return await session.chat({"messages": messages}, optional=optional)

        async def parse_reply(reply: Reply) -> Verdict:
            async with session.throttle_text_work():
                answer = _extract_answer(reply)
                return parse_json_verdict(answer, items, self.is_numbered, judge_input.quotes)

        try:
            verdict, is_forced = await parse_reply(await request_reply(is_forced=False)), False
        except ModelOutputError:
            if not judge_input.is_last_try:
                raise
            reply = await request_reply(is_forced=True)
            if reply.is_truncated and not session.fills_context(reply):
                raise UnavailableError(
                    "backend_misconfigured",
                    f"the judge's last try was cut off after {reply.completion_tokens:,} tokens: "
                    "in its `request`, raise max_completion_tokens or lower reasoning_effort",
                ) from None
            verdict, is_forced = await parse_reply(reply), True
        return queue.Outcome(
            scores=verdict.scores, explanations=verdict.explanations, forced_verdict=is_forced
        )


class AllItemsJudge(_GeneralJudge):
    required_slots = ("conversation", "items")
    is_numbered = True

    def _read_default_prompt(self) -> str:
        return prompts.read_prompt("all_items")

    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        judge_input = await self._prepare_input(task, session, try_index)
        # Further lines of a criterion are indented, so that they do not read as items.
        items = "\n".join(
            f"{number}. {self._format_item(item)}".replace("\n", "\n    ")
            for number, item in enumerate(task.rubric, 1)
        )
        content = self._template.render(items=items, **judge_input.slot_texts)
        return await self._request_verdict(content, task.rubric, judge_input, session)


class PerItemJudge(_GeneralJudge):
    required_slots = ("conversation", "item")
    is_numbered = False

    def _read_default_prompt(self) -> str:
        return prompts.read_prompt("per_item")

    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        """A later try repeats only the malformed items.

        It keeps only the verdicts of a try that was spent, because `try_index` advances only if
        that try's replicas were shown to work.
        """
        judge_input = await self._prepare_input(task, session, try_index)
        outcomes = dict(session.partial_outcomes.get(try_index - 1, {}))
        session.partial_outcomes[try_index] = outcomes
        errors: list[str] = []

        async def judge_item(index: int, branch: Session) -> None:
            item = task.rubric[index]
            content = self._template.render(item=self._format_item(item), **judge_input.slot_texts)
            try:
                outcomes[index] = await self._request_verdict(content, [item], judge_input, branch)
            except ModelOutputError as error:
                errors.append(f"item {index + 1}: {error}")

        pending = [index for index in range(len(task.rubric)) if index not in outcomes]
        await session.fan_out(judge_item, pending)
        if errors:
            raise ModelOutputError(errors[0])
        return _merge_outcomes([outcomes[index] for index in sorted(outcomes)])


def _merge_outcomes(outcomes: Sequence[queue.Outcome]) -> queue.Outcome:
    merged = queue.Outcome()
    for outcome in outcomes:
        merged.MergeFrom(outcome)
    return merged
