"""The `checklist` judge: one yes/no question for each item, read from the first token's logprobs.

It judges both kinds of rubric on any instruct model, and has no format for a small one to break.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from rubricd import prompts
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2 as queue
from rubricd.rubrics.errors import ModelOutputError, UnavailableError
from rubricd.rubrics.escaping import escape_all_markers
from rubricd.rubrics.items import POINTS, TYPED
from rubricd.rubrics.thinking import THINK, list_visible_turns
from rubricd.rubrics.transcripts import format_transcript
from rubricd.runtime.settings import BackendConfig
from rubricd.sandbox import Sandbox
from rubricd.workers.inference.completions import Body, Reply
from rubricd.workers.inference.session import Session
from rubricd.workers.protocols.base import LAST_TRY, ModelProtocol

LOGPROBS = {"logprobs": True, "top_logprobs": 20}  # the limit of OpenAI, and vLLM's default one
OPTIONAL_FIELDS: Body = {"max_tokens": 1, "temperature": 0.0}
# Not a field of OpenAI's API, so it goes only to engines, and to models that were seen to think.
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# With less than this on the two words together, their ratio is noise: the model meant another.
MIN_YES_NO_PROBABILITY = 0.05
# What may stand around the word in one token, with the two tokenizer signs for a space.
_PADDING = " \t\n*\"'.\u2581\u0120"


class ChecklistJudge(ModelProtocol):
    roles = (TYPED, POINTS)
    is_deterministic = True
    min_context_tokens = 8192
    protocol_fields = ModelProtocol.protocol_fields - NO_THINKING.keys() | {"logprobs"}

    def __init__(self, config: BackendConfig, sandbox: Sandbox | None) -> None:
        super().__init__(config, sandbox)
        texts = [
            prompts.read_prompt(f"checklist_{name}") for name in ("system", "criterion", "fault")
        ]
        self.prompt = "".join(texts)
        self._system, self._criterion, self._fault = map(str.strip, texts)
        self._is_thinking_model = False

    async def run_try(self, task: queue.Task, session: Session, try_index: int) -> queue.Outcome:
        async with session.throttle_text_work():
            conversation = escape_all_markers(_format_conversation(task))
        outcome = queue.Outcome()
        # One at a time: the conversation is then in the server's prefix cache for all but the
        # first, and a job never has more than one call open.
        for item in task.rubric:
            template = self._fault if item.points < 0 else self._criterion
            question = template.format(
                conversation=conversation, criterion=escape_all_markers(item.criterion)
            )
            messages = [
                {"role": "system", "content": self._system},
                {"role": "user", "content": question},
            ]
            body = {"messages": messages, **LOGPROBS}
            try:
                probability = _read_probability(await self._request_token(body, session))
            except ModelOutputError:
                if try_index < LAST_TRY or not session.uses_engines:
                    raise
                reply = await self._request_token(body, session, regex="Yes|No")
                probability, outcome.forced_verdict = _read_forced_answer(reply), True
            is_principle = item.kind == api.KIND_PRINCIPLE
            outcome.scores.append(
                round(100 * probability) if is_principle else int(probability >= 0.5)
            )
            outcome.explanations.append(f"P(yes) = {probability:.3f}")
        return outcome

    async def _request_token(self, body: Body, session: Session, regex: str | None = None) -> Reply:
        if not (session.uses_engines or self._is_thinking_model):
            reply = await session.chat(body, optional=OPTIONAL_FIELDS)
            if not (reply.reasoning or reply.content.startswith(THINK)):
                return reply
            self._is_thinking_model = True
        return await session.chat(body, regex, OPTIONAL_FIELDS | NO_THINKING)


def _read_probability(reply: Reply) -> float:
    if reply.top_logprobs and reply.top_logprobs[0]:
        return compute_yes_probability(reply.top_logprobs[0])
    if not reply.content:
        raise ModelOutputError("the reply is empty")
    raise UnavailableError(
        "backend_misconfigured",
        "the judge's server sent no logprobs, which the checklist judge needs",
    )


def _read_forced_answer(reply: Reply) -> float:
    """Logprobs ignore a constraint, so the token, perhaps part of a word, is the verdict."""
    token = reply.content
    if token not in ("Y", "Ye", "Yes", "N", "No"):
        raise ModelOutputError("the answer is neither yes nor no")
    return float(token.startswith("Y"))


def compute_yes_probability(alternatives: Iterable[Mapping[str, Any]]) -> float:
    """The share of "yes" in "yes" and "no" together, each in all its spellings."""
    probabilities = {"yes": 0.0, "no": 0.0}
    for alternative in alternatives:
        word = alternative["token"].strip(_PADDING).lower()
        if word in probabilities:
            probabilities[word] += math.exp(alternative["logprob"])
    total = probabilities["yes"] + probabilities["no"]
    if not total >= MIN_YES_NO_PROBABILITY:
        raise ModelOutputError("neither yes nor no is among the judge's likely answers")
    return probabilities["yes"] / total


def _format_conversation(task: queue.Task) -> str:
    turns = list_visible_turns(task.messages, task.steps)
    return format_transcript([*turns, ("assistant", task.answer)], "\n\n")
